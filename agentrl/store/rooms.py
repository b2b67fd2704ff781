"""Large rows with one copy each way: a client on a shard's machine writes and reads their bytes in the log itself.

The shard first reserves a room in its log. The put that follows is a record that points at the room. Until then no
row has changed, so the client may die at any moment.
"""

import asyncio
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from agentrl.store.cells import Cells, OpenFile, StoreError, view
from agentrl.store.log import Room, checksum_of, write_at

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
        with opened(room, "r+") as file:
            write_at(file, parts, room.start)

    run = asyncio.get_running_loop().run_in_executor
    _, checksum = await asyncio.gather(run(_threads, write), run(_threads, checksum_of, parts))
    return room._replace(checksum=checksum)


def opened(room: Room, mode: str = "r") -> OpenFile:
    """The log that has this room."""
    file = OpenFile(room.path, mode)
    if os.pread(file.fileno(), len(room.label), room.start - len(room.label)) != room.label:
        raise RoomLost
    return file


def mapped(file: OpenFile, room: Room) -> np.ndarray:
    """The room's bytes, without a copy. They stay readable if the log is replaced."""
    skipped = room.start % mmap.ALLOCATIONGRANULARITY
    offset = room.start - skipped
    pages = mmap.mmap(file.fileno(), room.end - offset, access=mmap.ACCESS_READ, offset=offset)
    return np.frombuffer(pages, np.uint8, offset=skipped)
