"""Which groups run when: the endless feed of training, and one pass over a set of tasks."""

import asyncio
import logging
import math
from collections import Counter, defaultdict, deque
from collections.abc import AsyncGenerator, Callable, Collection, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace

from agentrl.concurrency import cancel_all
from agentrl.errors import TaskError
from agentrl.rollouts.failure_watch import FailureWatch
from agentrl.rollouts.group import Group, GroupRunner, Job
from agentrl.rollouts.outcomes import Outcome
from agentrl.rollouts.summary import Summary
from agentrl.rollouts.window import as_finished
from agentrl.sampling import Sampling, derive_seed
from agentrl.tasks import Draw, TaskSet

logger = logging.getLogger(__name__)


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
    """What a feed needs to go on after the groups that `take` has returned."""

    def open(self, slots: int) -> None:
        """Allow this many more groups to be sampled."""

    async def take(self, count: int) -> list[Group]:
        """`count` groups that have rewards, and any that were passed over on the way."""
        return []

    async def aclose(self) -> None:
        """Stop sampling."""


class TaskFeed(Feed):
    """Launches a group for each free slot, and hands groups over in launch order.

    The trainer opens slots only once new weights are live, which bounds staleness without dropping slow episodes.
    Dropping them would bias training towards short ones.
    """

    def __init__(self, plan: Plan, runner: GroupRunner, cursor: int, stored: Mapping[str, Summary]) -> None:
        self.cursor = cursor
        """The position of the first task that `take` has not returned."""
        self._plan = plan
        self._runner = runner
        self._stored = by_group(stored)
        self._next = cursor
        self._launched: deque[asyncio.Task[Group]] = deque()
        self._watch = FailureWatch(has_run=cursor > 0)
        self.episodes: Counter[str] = Counter()
        """Once no group is running, launched = finished + failed + cancelled."""

    def open(self, slots: int) -> None:
        for _ in range(slots):
            self._launched.append(asyncio.create_task(self._run(self._next)))
            self._next += 1

    async def take(self, count: int) -> list[Group]:
        """`count` groups that have rewards, along with those between them that have none.

        A run's first step takes more if every episode has raised, until one shows that the recipe is not broken.
        """
        groups: list[Group] = []
        while count:
            group = await self._launched[0]
            self._launched.popleft()
            self._watch.see(group)
            groups.append(group)
            if group.rewards and (count > 1 or self._watch.has_run):
                count -= 1
            else:
                self.open(1)
        self.cursor += len(groups)
        return groups

    async def aclose(self) -> None:
        await cancel_all(self._launched)
        if self.episodes["cancelled"]:
            counts = ", ".join(f"{self.episodes[name]} {name}" for name in ("finished", "failed", "cancelled"))
            logger.warning("stopping with %d episodes launched: %s", self.episodes["launched"], counts)

    async def _run(self, position: int) -> Group:
        try:
            draw = self._plan.tasks.draw(position)
        except TaskError as error:
            return Group(skipped=str(error))
        stored = self._stored.pop(self._plan.group_name(position), {})
        job = self._plan.job(position, draw, stored)
        self.episodes["launched"] += job.size
        try:
            group = await self._runner.run_group(job)
        except BaseException:
            self.episodes["cancelled"] += job.size
            raise
        finished = group.size - group.count(Outcome.FAILED, Outcome.LEFT_OUT)
        self.episodes.update(finished=finished, failed=job.size - finished)
        return group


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
