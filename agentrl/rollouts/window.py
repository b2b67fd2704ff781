"""Running many tasks, a fixed number at a time."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from itertools import islice
from typing import TypeVar

from agentrl.concurrency import cancel_all

T = TypeVar("T")


async def as_finished(launches: Iterator[asyncio.Task[T]], width: int) -> AsyncGenerator[set[asyncio.Task[T]], None]:
    """Keep `width` tasks running, drawn from a lazy iterator, and yield those that end. Closing cancels the rest."""
    running: set[asyncio.Task[T]] = set()
    try:
        while running := running.union(islice(launches, width - len(running))):
            done, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            yield done
    finally:
        await cancel_all(running)
