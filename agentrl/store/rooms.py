"""A large put with one copy: a shard reserves a room in its log, and a client on its machine writes the bytes there.

The put that follows is a record that points at those bytes. Until then the room changes no row, so the client may die
at any moment.
"""

import asyncio
import mmap
import os
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from agentrl.store.cells import Cells, OpenFile, StoreError, view
from agentrl.store.log import Room, checksum_of, write_at


class RoomLost(StoreError):
    """The log was rewritten, or its shard restarted, after the room was reserved."""


async def fill(room: Room, rows: list[Cells]) -> Room:
    """Write the cells into the room, back to back. Returns it with their checksum."""
    parts = [view(cell) for cells in rows for cell in cells.values()]
    _, checksum = await asyncio.gather(asyncio.to_thread(_write, room, parts), asyncio.to_thread(checksum_of, parts))
    return room._replace(checksum=checksum)


def _write(room: Room, parts: list[memoryview]) -> None:
    with OpenFile(room.path, "r+") as file:
        if os.pread(file.fileno(), len(room.label), room.start - len(room.label)) != room.label:
            raise RoomLost
        write_at(file, parts, room.start)


class FilledRoom:
    """What a shard's cells point to after such a put. The bytes are loaded when they are first read."""

    def __init__(self, file: OpenFile, room: Room, hold: Callable[[Any], Any]) -> None:
        self._file = file
        self._room = room
        self._hold = hold

    @cached_property
    def loaded(self) -> Any:
        skipped = self._room.start % mmap.ALLOCATIONGRANULARITY
        offset = self._room.start - skipped
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        mapped = mmap.mmap(self._file.fileno(), self._room.end - offset, flags, mmap.PROT_READ, offset=offset)
        held = self._hold(np.frombuffer(mapped, np.uint8, offset=skipped))
        del self._file  # the log may be replaced, and its disk space must then be freed
        return held
