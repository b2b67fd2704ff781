"""Which groups run when: how tasks become jobs, what the trainer takes them from, and one pass over a set."""

import asyncio
import math
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable, Collection, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

from agentrl.errors import TaskError
from agentrl.rollouts.failure_watch import FailureWatch
from agentrl.rollouts.group import Group, GroupRunner, Job
from agentrl.rollouts.summary import Summary
from agentrl.rollouts.window import as_finished
from agentrl.sampling import Sampling, derive_seed
from agentrl.tasks import Draw, TaskSet

Meanwhile = Callable[[list[Group]], None]
"""Gets finished groups whenever a feed has to wait for more. Without a lag, the step is sure to take them all."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How the tasks of one set become jobs. A group's name and seed follow from its position alone."""

    name: str
    tasks: TaskSet
    size: int
    sampling: Sampling
    episodes_at_once: int
    """In one pass over the tasks."""

    def group_name(self, position: int) -> str:
        return f"{self.name}-{position}"

    def program(self, source: str) -> str:
        return f"{self.name}/{source}"

    def job(self, position: int, draw: Draw, stored: Mapping[str, Summary]) -> Job:
        return Job(
            group=self.group_name(position),
            task=draw.task,
            task_id=draw.id,
            source=draw.source,
            program=self.program(draw.source),
            size=self.size,
            sampling=replace(self.sampling, seed=derive_seed(self.sampling.seed, self.name, position)),
            trained=self.name == "train",
            stored=stored,
        )


def launch_order(key: str) -> tuple[int, int, list[str]]:
    """Sorts the keys of one plan by position, then by episode, then by role."""
    group, index, *role = key.split("/")
    return int(group.rpartition("-")[2]), int(index), role


def by_group(summaries: Mapping[str, Summary]) -> dict[str, dict[str, Summary]]:
    groups: dict[str, dict[str, Summary]] = defaultdict(dict)
    for key, episode in summaries.items():
        groups[episode["group"]][key] = episode
    return groups


class Feed:
    """Where the trainer gets its groups. This one has none, for an algorithm that samples nothing."""

    cursor = 0
    """The position after the last task that `take` has returned."""

    @property
    def overtaken(self) -> list[int]:
        """The positions before `cursor` that it has not returned."""
        return []

    @property
    def task_rests(self) -> dict[str, Sequence[int]]:
        """A copy of the counts of its `TaskRests`."""
        return {}

    def open(self, slots: int) -> None:
        """Allow this many more groups to be sampled."""

    async def take(self, count: int, meanwhile: Meanwhile | None = None) -> list[Group]:
        """`count` groups that have rewards, and any that were passed over on the way."""
        return []

    async def aclose(self) -> None:
        """Stop sampling."""


async def one_pass(
    plan: Plan,
    runner: GroupRunner,
    stored: Mapping[str, Summary] | None = None,
    done: Collection[str] = (),
    *,
    has_run: bool = False,
) -> AsyncGenerator[Group, None]:
    """Every task once, except the groups named in `done`. Groups come as they finish.

    `has_run` says that the recipe is known to work.
    """
    stored_groups = by_group(stored or {})
    watch = FailureWatch(has_run=has_run)
    waiting = (each for each in enumerate(plan.tasks.readers()) if plan.group_name(each[0]) not in done)

    async def run(position: int, read: Callable[[], Draw]) -> Group:
        try:
            draw = read()
        except TaskError as error:
            return Group(skipped=str(error))
        return await runner.run_group(plan.job(position, draw, stored_groups.get(plan.group_name(position), {})))

    unwatched: deque[asyncio.Task[Group]] = deque()

    def launch(following: tuple[int, Callable[[], Draw]]) -> asyncio.Task[Group]:
        unwatched.append(asyncio.create_task(run(*following)))
        return unwatched[-1]

    given: set[asyncio.Task[Group]] = set()
    async with aclosing(as_finished(map(launch, waiting), math.ceil(plan.episodes_at_once / plan.size))) as batches:
        async for finished in batches:
            for task in finished:
                yield task.result()
            given |= finished
            # In launch order, since failures finish together, and would look like many in a row.
            while unwatched and unwatched[0] in given:
                given.remove(unwatched[0])
                watch.see(unwatched.popleft().result())
