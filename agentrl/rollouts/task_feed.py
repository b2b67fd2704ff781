"""The endless feed of training: it launches a group for each free slot, and hands groups over as they are ready."""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from agentrl.concurrency import cancel_all
from agentrl.errors import ConfigError, TaskError
from agentrl.rollouts.failure_watch import FailureWatch
from agentrl.rollouts.group import Group, GroupRunner
from agentrl.rollouts.outcomes import Outcome
from agentrl.rollouts.schedule import Feed, Meanwhile, Plan, by_group
from agentrl.rollouts.summary import Summary
from agentrl.rollouts.task_rests import TaskRests

logger = logging.getLogger(__name__)

MOST_FAILURES_AHEAD = 8
"""Failures are quick. Taken as they come, they would look like many in a row, and stop the run."""
MOST_PASSED = 1000
"""Resting tasks in a row. Each has to be read, and a large set in which all rest would hold up the run."""


@dataclass(frozen=True, kw_only=True)
class Overtaking:
    """How far quick groups may pass a slow one."""

    max_staleness: int
    groups_per_step: int
    version: Callable[[], int]
    """Of the weights that are live."""

    def must_take_oldest(self, versions: Sequence[int]) -> bool:
        """Whether later steps alone could not train all these groups in time. `versions` is in launch order."""
        steps_left = [version + self.max_staleness - self.version() for version in versions]
        return any(count > steps * self.groups_per_step for count, steps in enumerate(steps_left, 1))


@dataclass(frozen=True, eq=False)
class _Launch:
    position: int
    version: int
    """The oldest weights that it can have sampled with."""
    group: asyncio.Task[Group]

    @property
    def finished(self) -> Group | None:
        """Its group, unless that is still running or has raised."""
        return self.group.result() if self.group.done() and not self.group.exception() else None

    @property
    def has_succeeded(self) -> bool:
        group = self.finished
        return bool(group and group.rewards and group.has_run)


class TaskFeed(Feed):
    """Without `overtaking`, groups come in launch order. No slow group is dropped: that would favour short episodes."""

    def __init__(
        self,
        plan: Plan,
        runner: GroupRunner,
        stored: Mapping[str, Summary],
        *,
        cursor: int = 0,
        overtaken: Sequence[int] = (),
        overtaking: Overtaking | None = None,
        rests: TaskRests | None = None,
        logged: Mapping[str, int] | None = None,
    ) -> None:
        """`logged` has the oldest weights in each group's unfinished episodes, which will be resumed."""
        self.cursor = cursor
        self._plan = plan
        self._runner = runner
        self._stored = by_group(stored)
        self._overtaking = overtaking
        self._rests = rests
        self._logged = dict(logged or {})
        self._resumed = deque(overtaken)
        self._next = cursor
        self._launched: list[_Launch] = []
        self._watch = FailureWatch(has_run=cursor > 0)
        self.episodes: Counter[str] = Counter()
        """Once no group is running, launched = finished + failed + cancelled."""

    @property
    def overtaken(self) -> list[int]:
        return [*(each.position for each in self._launched if each.position < self.cursor), *self._resumed]

    @property
    def task_rests(self) -> dict[str, Sequence[int]]:
        return dict(self._rests.counts) if self._rests else {}

    def open(self, slots: int) -> None:
        for _ in range(slots):
            position = self._resumed.popleft() if self._resumed else self._next_awake()
            self._next = max(self._next, position + 1)
            stored = self._stored.pop(self._plan.group_name(position), {})
            versions = [each["version"] for each in stored.values() if each["version"] is not None]
            live = self._overtaking.version() if self._overtaking else 0
            versions.append(self._logged.pop(self._plan.group_name(position), live))
            group = asyncio.create_task(self._run(position, stored))
            self._launched.append(_Launch(position, min([live, *versions]), group))

    async def take(self, count: int, meanwhile: Meanwhile | None = None) -> list[Group]:
        """`count` groups that have rewards, along with any that were met on the way and have none.

        A run's first step takes more if every episode has raised, until one shows that the recipe is not broken.
        """
        groups: list[Group] = []
        failures = 0
        while count:
            while not (launch := self._next_ready(failures)):
                if meanwhile:
                    meanwhile([*groups, *(each.finished for each in self._launched if each.finished)])
                running = [each.group for each in self._launched if not each.group.done()]
                await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            group = launch.group.result()
            self._watch.see(group)
            if self._rests and group.rewards:
                self._rests.see(self._task_at(launch.position), group)
            groups.append(group)
            self._launched.remove(launch)
            self.cursor = max(self.cursor, launch.position + 1)
            failures = 0 if group.rewards else failures + 1
            if group.rewards and (count > 1 or self._watch.has_run):
                count -= 1
            else:
                self.open(1)
        return groups

    async def aclose(self) -> None:
        await cancel_all([each.group for each in self._launched])
        if self.episodes["cancelled"]:
            counts = ", ".join(f"{self.episodes[name]} {name}" for name in ("finished", "failed", "cancelled"))
            logger.warning("stopping with %d episodes launched: %s", self.episodes["launched"], counts)

    def _next_awake(self) -> int:
        """The next position whose task is not resting. One that was begun before a crash is always finished."""
        position = self._next
        if self._rests and self._rests.counts:
            with suppress(TaskError, ConfigError):  # a bad row is reported when its group is taken
                while (
                    position < self._next + MOST_PASSED
                    and self._plan.group_name(position) not in self._stored
                    and self._plan.group_name(position) not in self._logged
                    and self._rests.sits_out(self._task_at(position))
                ):
                    position += 1
        return position

    def _task_at(self, position: int) -> str:
        """A name for a task. Two sources may have the same row, and a source may be renamed before a run resumes."""
        tasks = self._plan.tasks
        draw = tasks.draw(position)
        return f"{[source.name for source in tasks.sources].index(draw.source)}/{draw.id}"

    def _next_ready(self, failures: int) -> _Launch | None:
        """The oldest group that has ended and may be taken now."""
        oldest, *younger = self._launched
        if oldest.group.done():
            return oldest
        if not self._overtaking or self._overtaking.must_take_oldest([each.version for each in self._launched]):
            return None
        if not self._watch.has_run or failures >= MOST_FAILURES_AHEAD:
            return next((each for each in younger if each.has_succeeded), None)
        return next((each for each in younger if each.group.done()), None)

    async def _run(self, position: int, stored: Mapping[str, Summary]) -> Group:
        try:
            draw = self._plan.tasks.draw(position)
        except TaskError as error:
            return Group(skipped=str(error))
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
