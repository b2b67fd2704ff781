"""Which sessions may make their first call. The rest wait for newer weights, so that no backlog grows stale."""

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple


class GroupName(NamedTuple):
    """What the sessions that are compared with each other share."""

    group: str | None
    role: str | None


class Gate:
    """Gives each group one of the places that the trainer has opened. Sessions of a group that has one never wait."""

    def __init__(self, group_size: int) -> None:
        self.places = 0
        """Opened by the trainer, and not yet used by a step."""
        self.complete_groups = 0
        self.is_overbooking = False
        """Let groups in without a place, until enough are complete."""
        self._size = group_size
        self._members: defaultdict[str | None, Counter[str | None]] = defaultdict(Counter)
        """By group and role, the sessions that have begun and are not in a complete group."""
        self._groups_under_way = 0
        self._waiting: dict[asyncio.Future[None], tuple[GroupName, Callable[[], None]]] = {}

    @property
    def is_holding_back(self) -> bool:
        """Whether sessions wait although the trainer still lacks groups."""
        return bool(self._waiting) and self.complete_groups < self.places

    async def wait(self, name: GroupName, on_entry: Callable[[], None]) -> None:
        """Wait until a session may begin. `on_entry` runs at that very moment, before a step can come between."""
        if self._has_room_for(name):
            return on_entry()
        turn = asyncio.get_running_loop().create_future()
        self._waiting[turn] = (name, on_entry)
        try:
            await turn
        finally:
            self._waiting.pop(turn, None)

    def let_in(self) -> None:
        """Start the waiting sessions that have room now, in the order that they came."""
        for turn, (name, on_entry) in list(self._waiting.items()):
            if not turn.done() and self._has_room_for(name):
                del self._waiting[turn]
                on_entry()
                turn.set_result(None)

    def count(self, name: GroupName, change: int) -> None:
        """Note that sessions have joined a group that is under way, or have left it."""
        roles = self._members[name.group]
        self._groups_under_way -= self._groups(roles[name.role])
        roles[name.role] += change
        self._groups_under_way += self._groups(roles[name.role])
        if not roles.total():
            del self._members[name.group]

    def _has_room_for(self, name: GroupName) -> bool:
        if self.places <= 0:  # The weights are about to change, and nothing older may be trained on.
            return False
        # The seats of a game wait for each other, so every role may follow the one that is furthest.
        roles = self._members.get(name.group, Counter())
        if roles[name.role] < self._size * self._groups(max(roles.values(), default=0)):
            return True
        return self.complete_groups + (0 if self.is_overbooking else self._groups_under_way) < self.places

    def _groups(self, sessions: int) -> int:
        return math.ceil(sessions / self._size)
