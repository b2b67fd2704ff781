"""Large rows with one copy each way: a client on a shard's machine writes and reads their bytes in the log itself.

The shard first reserves a room in its log. The put that follows is a record that points at the room. Until then no
row has changed, so the client may die at any moment.
"""

import asyncio
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from agentrl.store.cells import Cells, OpenFile, StoreError, view
from agentrl.store.log import Damage, Room, checksum_of, write_at

# A file takes one write at a time. With more threads than cores, the longest write would have to share its core.
_threads = ThreadPoolExecutor(os.cpu_count(), "agentrl-store")


class RoomLost(StoreError):
    """The room cannot be used from here: its log was rewritten, its shard restarted, or it is on another machine."""


@dataclass
class FilledRoom:
    """What a shard's cells point to after such a put."""

    room: Room
    file: OpenFile | None
    reference: Any = None
    """Once the bytes are in Ray's object store. The file is then let go, since the log may be replaced."""


async def fill(room: Room, rows: list[Cells]) -> Room:
    """Write the cells into the room, back to back. Returns it with their checksum."""
    parts = [view(cell) for cells in rows for cell in cells.values()]

    def write() -> None:
        with _opened([room], "r+") as file:
            write_at(file, parts, room.start)

    run = asyncio.get_running_loop().run_in_executor
    _, checksum = await asyncio.gather(run(_threads, write), run(_threads, checksum_of, parts))
    return room._replace(checksum=checksum)


def read(rooms: list[Room]) -> list[np.ndarray]:
    """The bytes of some rooms of one log, for a client."""
    with _opened(rooms, "r") as file:
        return _mapped(file, rooms)


def checked(file: OpenFile, room: Room) -> np.ndarray:
    """A room's bytes, for the shard. It would give them a new checksum in an archive or a rewritten log."""
    with suppress(RoomLost):
        [data] = _mapped(file, [room])
        if checksum_of([data]) == room.checksum:
            return data
    raise StoreError(str(Damage(file, room.start, room.end)))


def _opened(rooms: list[Room], mode: str) -> OpenFile:
    """The log that has these rooms."""
    file = OpenFile(rooms[0].path, mode)
    if any(os.pread(file.fileno(), len(room.label), room.start - len(room.label)) != room.label for room in rooms):
        raise RoomLost
    return file


def _mapped(file: OpenFile, rooms: list[Room]) -> list[np.ndarray]:
    """No copies, and they stay readable if the log is replaced. They share a mapping, since each holds a descriptor."""
    start = min(room.start for room in rooms)
    start -= start % mmap.ALLOCATIONGRANULARITY
    end = max(room.end for room in rooms)
    if end > os.fstat(file.fileno()).st_size:
        raise RoomLost
    pages = np.frombuffer(mmap.mmap(file.fileno(), end - start, access=mmap.ACCESS_READ, offset=start), np.uint8)
    return [pages[room.start - start : room.end - start] for room in rooms]
