"""Training on the sessions that outside programs finish, none of them more than `max_staleness` steps stale."""

import asyncio
import logging
import math
import sys
import time
from bisect import insort
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from agentrl.rollouts.group import Group
from agentrl.rollouts.outcomes import Outcome
from agentrl.rollouts.schedule import Feed, Meanwhile
from agentrl.rollouts.summary import Summary, stored_outcome
from agentrl.server.conversation import Conversation
from agentrl.server.gate import Gate, GroupName
from agentrl.server.limits import Limits

logger = logging.getLogger(__name__)

STUCK_SECONDS = 1.0
"""How long sessions wait for a place while no session that has one is open."""
CATCH_UP_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class _Running:
    conversation: Conversation
    name: GroupName
    version: int
    """Of the weights when it began."""


class SessionFeed(Feed):
    """Collects sessions by group id, and hands the trainer the oldest complete groups.

    Clients cannot be told what to sample, but they can be kept waiting, and so can a step. A session is *due* if it
    would be too stale for the step after the coming one. The coming step waits for all that are due, since dropping
    them would bias training towards short episodes. It gives up only on a session that has fallen silent.
    """

    cursor = 0
    """The store itself says which sessions are still to be trained on."""

    def __init__(
        self, group_size: int, *, max_staleness: int, version: Callable[[], int], limits: Limits, compares: bool = True
    ) -> None:
        """Unless the algorithm `compares` episodes, sessions need no group: those without one fill groups together."""
        self.compares = compares
        self.closed = False
        self.passed_over: list[str] = []
        """The sessions that will not be trained on after all, for the owner to archive."""
        self.late: set[str] = set()
        """The open sessions that a step has gone on without."""
        self._size = group_size
        self._max_staleness = max_staleness
        self._version = version
        self._limits = limits
        self._gate = Gate(group_size)
        self._running: dict[str, _Running] = {}
        self._partial: dict[GroupName, dict[str, Summary]] = {}
        self._touched: dict[GroupName, float] = {}
        self._complete: list[Group] = []
        """The oldest first."""
        self._changed = asyncio.Event()
        self._last_added = time.monotonic()
        self._has_overbooked = False
        self._step_waits = False
        """Whether the trainer is waiting for sessions."""
        self._newest_version = 0
        """Of the weights that any session began with. After a kill, it may be ahead of the trainer's."""

    async def admit(self, conversation: Conversation, name: GroupName) -> None:
        """Wait until a session may make a call. Only its first has to wait, or its first after a restart."""

        def enter() -> None:
            if conversation.id not in self._running and not conversation.closed:
                self._running[conversation.id] = _Running(conversation, name, self._version())
                self._gate.count(name, 1)

        await self._catch_up()
        if running := self._running.get(conversation.id):
            self._running[conversation.id] = replace(running, version=min(running.version, self._version()))
        elif conversation.id not in self.late:
            await self._gate.wait(name, enter)

    def readmit(self, conversation: Conversation, name: GroupName, version: int) -> None:
        """Take back a session that an earlier server had let in. `version` is of its oldest weights."""
        self._running[conversation.id] = _Running(conversation, name, version)
        self._newest_version = max(self._newest_version, version)
        self._gate.count(name, 1)

    def add(self, key: str, summary: Summary) -> None:
        """Take a session that has ended and is stored."""
        if key in self.late or (
            not self.closed and _version_of({key: summary}) < self._version() - self._max_staleness
        ):
            logger.warning("session %s is not trained on: its weights are too old", key)
            self.late.discard(key)
            if running := self._running.pop(key, None):
                self._gate.count(running.name, -1)
            self.passed_over.append(key)
            return
        self._newest_version = max(self._newest_version, summary["version"] or 0)
        name = GroupName(None if summary["group"] == key else summary["group"], summary.get("role"))
        if not self._running.pop(key, None):
            self._gate.count(name, 1)
        self._partial.setdefault(name, {})[key] = summary
        self._touched[name] = self._last_added = time.monotonic()
        if len(self._partial[name]) == self._size:
            self._close_group(name)
        self._changed.set()

    def tidy(self, open_sessions: Mapping[Conversation, str | None]) -> None:
        """Act on the time that has passed. `open_sessions` gives the group of each."""
        least_idle: defaultdict[str | None, float] = defaultdict(lambda: math.inf)
        for conversation, group in open_sessions.items():
            if conversation.trained and conversation.id not in self.late:
                least_idle[group] = min(least_idle[group], conversation.idle_seconds)
        for name, touched in list(self._touched.items()):
            patience = self._limits.straggler_timeout if self._is_due(_version_of(self._partial[name])) else math.inf
            if time.monotonic() - touched > self._limits.group_timeout and least_idle[name.group] >= patience:
                self._close_group(name)
        if self._gate.is_holding_back and self._is_stuck():
            self._overbook()
        self._changed.set()

    def open(self, slots: int) -> None:
        self._gate.places += slots
        self._gate.let_in()

    async def take(self, count: int, meanwhile: Meanwhile | None = None) -> list[Group]:
        """At least `count` groups: more if more are due."""
        while len(self._complete) < count or self._awaits_due_sessions() or self._would_crowd_a_step(count):
            if meanwhile:
                meanwhile(self._due_groups())
            self._step_waits = True
            self._changed.clear()
            await self._changed.wait()
        self._step_waits = False
        for key in [key for key, running in self._running.items() if self._is_due(running.version)]:
            self._give_up(key)
        taken = self._complete[: max(count, len(self._due_groups()))]
        del self._complete[: len(taken)]
        self._gate.complete_groups = len(self._complete)
        self._gate.is_overbooking = False
        self.open(-count)
        return taken

    async def aclose(self) -> None:
        left = sum(map(len, self._partial.values())) + sum(len(group.episodes) for group in self._complete)
        if left and not self.closed:
            logger.warning("%d finished sessions are not trained on yet; they are kept for when the run resumes", left)
        self.closed = True
        self.open(sys.maxsize)  # There will be no newer weights to wait for.

    async def _catch_up(self) -> None:
        """After a kill, the steps since the last checkpoint are trained again, and every call waits for that.

        Older weights would make a session too stale. Calls do go on if a step cannot be taken without them.
        """
        while self._version() < self._newest_version and not (self._step_waits or self.closed):
            await asyncio.sleep(CATCH_UP_POLL_SECONDS)

    def _is_due(self, version: float) -> bool:
        return version + self._max_staleness <= self._version()

    def _due_groups(self) -> list[Group]:
        return [group for group in self._complete if self._is_due(_version_of(group.episodes))]

    def _active(self) -> list[_Running]:
        timeout = self._limits.straggler_timeout
        return [running for running in self._running.values() if running.conversation.idle_seconds < timeout]

    def _awaits_due_sessions(self) -> bool:
        versions = [*(running.version for running in self._active()), *map(_version_of, self._partial.values())]
        return any(map(self._is_due, versions))

    def _would_crowd_a_step(self, count: int) -> bool:
        """Whether taking young groups now, ahead of slow old ones, would leave more due than later steps take."""
        oldest: dict[GroupName, float] = {}
        for running in self._active():
            oldest.setdefault(running.name, min(running.version, _version_of(self._partial.get(running.name, {}))))
        complete = [_version_of(group.episodes) for group in self._complete]
        if min(oldest.values(), default=math.inf) >= complete[count - 1]:
            return False
        left = sorted([*oldest.values(), *complete[count:]])
        return any(
            self._is_due(version - at // count) for at, version in enumerate(left) if version < complete[count - 1]
        )

    def _give_up(self, key: str) -> None:
        running = self._running.pop(key)
        self._gate.count(running.name, -1)
        self.late.add(key)
        logger.warning(
            "a step goes on without session %s of group %r, which has made no call for %g seconds. It will be stored, "
            "and not trained on. If its tools are that slow, raise straggler_timeout",
            key,
            running.name.group,
            self._limits.straggler_timeout,
        )

    def _is_stuck(self) -> bool:
        """Whether the client seems unable to complete the groups that have a place until it has begun others."""
        quiet = time.monotonic() - self._last_added
        if not self._running:
            return quiet > STUCK_SECONDS
        return (
            min(quiet, *(run.conversation.idle_seconds for run in self._running.values())) > self._limits.group_timeout
        )

    def _overbook(self) -> None:
        if not self._has_overbooked:
            logger.warning(
                "the groups that have begun make no progress while others wait, so more are let in, and a step may "
                "take more than groups_per_step. To avoid that, run the sessions of a group together"
            )
        self._has_overbooked = True
        self._gate.is_overbooking = True
        self._gate.let_in()

    def _close_group(self, name: GroupName) -> None:
        episodes = self._partial.pop(name)
        if name.group is not None and any(summary["reward"] is not None for summary in episodes.values()):
            episodes = {key: _failed_if_unrewarded(summary) for key, summary in episodes.items()}
        group = Group(episodes=episodes).counted()
        del self._touched[name]
        if len(group.rewards) < (2 if self.compares else 1):
            logger.warning("group %r is not trained on: too few of its sessions have a reward", name.group)
            self.passed_over += group.episodes
        else:
            insort(self._complete, group, key=lambda each: _version_of(each.episodes))
        self._gate.count(name, -len(episodes))
        self._gate.complete_groups = len(self._complete)
        self._gate.let_in()


def _version_of(episodes: Mapping[str, Summary]) -> float:
    """The oldest weights that sampled any of them."""
    return min((each["version"] for each in episodes.values() if each["version"] is not None), default=math.inf)


def _failed_if_unrewarded(summary: Summary) -> Summary:
    """A session that its client finished with no reward, beside others that have one, is like a reward that raised."""
    if summary["reward"] is None and stored_outcome(summary) != Outcome.LEFT_OUT:
        return summary | {"outcome": Outcome.FAILED.value}
    return summary
