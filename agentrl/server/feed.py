"""Training on the sessions that outside programs finish."""

import asyncio
import logging
import time
from collections.abc import Collection

from agentrl.rollouts.group import Group
from agentrl.rollouts.outcomes import Outcome
from agentrl.rollouts.schedule import Feed
from agentrl.rollouts.summary import Summary, stored_outcome

logger = logging.getLogger(__name__)


class SessionFeed(Feed):
    """Collects sessions by group id, and hands groups to the trainer in the order in which they became complete.

    Clients cannot be told what to sample, but they can be kept waiting. Once the trainer has all the groups that it
    has opened slots for, new sessions wait for its next weights. So no backlog of stale groups builds up, and no slow
    session is dropped.
    """

    cursor = 0
    """The store itself says which sessions are still to be trained on."""

    def __init__(self, group_size: int, *, compares: bool = True) -> None:
        """Unless the algorithm `compares` episodes, sessions need no group: those without one fill groups together."""
        self.compares = compares
        self.closed = False
        self.passed_over: list[str] = []
        """The sessions of groups that had nothing to compare, for the owner to archive."""
        self._size = group_size
        self._slots = 0
        self._partial: dict[str | None, dict[str, Summary]] = {}
        self._touched: dict[str | None, float] = {}
        self._complete = asyncio.Queue[Group]()
        self._wanted = asyncio.Event()

    def add(self, key: str, summary: Summary) -> None:
        name = None if summary["group"] == key else summary["group"]
        self._partial.setdefault(name, {})[key] = summary
        self._touched[name] = time.monotonic()
        if len(self._partial[name]) == self._size:
            self._close_group(name)

    def close_idle_groups(self, seconds: float, still_open: Collection[str | None]) -> None:
        for name, touched in list(self._touched.items()):
            if time.monotonic() - touched > seconds and name not in still_open:
                self._close_group(name)

    async def ready(self) -> None:
        await self._wanted.wait()

    def open(self, slots: int) -> None:
        self._slots += slots
        if self._slots > 0 or self.closed:
            self._wanted.set()
        else:
            self._wanted.clear()

    async def take(self, count: int) -> list[Group]:
        return [await self._complete.get() for _ in range(count)]

    async def aclose(self) -> None:
        self.closed = True
        self._wanted.set()

    def _close_group(self, name: str | None) -> None:
        episodes = self._partial.pop(name)
        if name is not None and any(summary["reward"] is not None for summary in episodes.values()):
            episodes = {key: _failed_if_unrewarded(summary) for key, summary in episodes.items()}
        group = Group(episodes=episodes).counted()
        del self._touched[name]
        if len(group.rewards) < (2 if self.compares else 1):
            logger.warning("group %r is not trained on: too few of its sessions have a reward", name)
            self.passed_over += group.episodes
        else:
            self._complete.put_nowait(group)
            self.open(-1)


def _failed_if_unrewarded(summary: Summary) -> Summary:
    """A session that its client finished with no reward, beside others that have one, is like a reward that raised."""
    if summary["reward"] is None and stored_outcome(summary) != Outcome.LEFT_OUT:
        return summary | {"outcome": Outcome.FAILED.value}
    return summary
