"""The few ways in which a run starts, waits for and stops its coroutines."""

import asyncio
import concurrent.futures
import signal
import threading
from collections.abc import Awaitable, Collection, Coroutine, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


async def cancel_all(tasks: Collection[asyncio.Future[Any]]) -> None:
    for task in tasks:
        if not (isinstance(task, asyncio.Task) and task.cancelling()):  # a second time would cut its cleanup short
            task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def gather_or_cancel(work: Iterable[Awaitable[T]]) -> list[T]:
    """Like a TaskGroup, but the first error comes out as itself."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        await cancel_all(tasks)
        raise


async def uninterrupted(work: Awaitable[T]) -> T:
    """A cancellation takes effect once `work` is over."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await task
        raise


class Terminated(KeyboardInterrupt):
    """SIGTERM, which stops a run as Ctrl-C does."""


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` on a loop of its own, so that it does not matter whether the caller, such as a notebook, has one.

    Ctrl-C or SIGTERM cancels it and waits while it saves. A second one stops the waiting.
    """
    started: concurrent.futures.Future[asyncio.Task[T]] = concurrent.futures.Future()
    ended = threading.Event()

    async def main() -> None:
        task = asyncio.create_task(work)
        started.set_result(task)
        await asyncio.wait([task])

    def serve() -> None:
        try:
            asyncio.run(main())
        finally:
            ended.set()

    def terminate(*_: object) -> None:
        raise Terminated

    on_main = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGTERM, terminate) if on_main else None
    threading.Thread(target=serve, name="agentrl", daemon=True).start()
    task = started.result()
    try:
        ended.wait()
    except KeyboardInterrupt:
        if not task.done():
            task.get_loop().call_soon_threadsafe(task.cancel)
        ended.wait()
        if not task.cancelled():
            task.result()  # a failure to save matters more than the interrupt
        raise
    finally:
        if previous is not None:
            signal.signal(signal.SIGTERM, previous)
    return task.result()
