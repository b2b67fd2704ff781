"""The few ways in which a run starts, waits for and stops its coroutines."""

import asyncio
import concurrent.futures
import signal
import threading
import time
from collections.abc import Awaitable, Collection, Coroutine, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol, TypeVar, runtime_checkable

T = TypeVar("T")

ECHO_SECONDS = 1.0
"""A Ctrl-C this soon after the first signal is the same one again: `timeout` signals the process, then its group."""


@runtime_checkable
class Closable(Protocol):
    """A reward or an agent that holds processes or connections, which it gives up at the end of a run."""

    async def aclose(self) -> None: ...


async def cancel_all(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Cancel the tasks, and wait until they have ended."""
    for task in tasks:
        if not (isinstance(task, asyncio.Task) and task.cancelling()):  # a second time would cut its cleanup short
            task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def gather_or_cancel(work: Iterable[Awaitable[T]]) -> list[T]:
    """Gather results. The first error cancels the other work, and is raised as itself, not in an ExceptionGroup."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        await cancel_all(tasks)
        raise


async def uninterrupted(work: Awaitable[T]) -> T:
    """Await `work` to its end. If the caller is cancelled meanwhile, that takes effect afterwards."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await task
        raise


class Terminated(KeyboardInterrupt):
    """SIGTERM, which stops a run as Ctrl-C does."""


class Abandoned(KeyboardInterrupt):
    """A second Ctrl-C, which stopped the waiting. The work is still running on its thread."""


@contextmanager
def _stop_signals() -> Iterator[None]:
    """Within the block, the first SIGINT or SIGTERM raises. After it, only a deliberate second Ctrl-C does."""
    first: float | None = None

    def handle(number: int, _: object) -> None:
        nonlocal first
        if first is None:
            first = time.monotonic()
            raise Terminated if number == signal.SIGTERM else KeyboardInterrupt
        if number == signal.SIGINT and time.monotonic() - first > ECHO_SECONDS:
            raise Abandoned

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, handle) or signal.SIG_DFL)
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a program's own handler stays
                stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, handle))
        yield


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` on a loop of its own, so that it does not matter whether the caller, such as a notebook, has one.

    Ctrl-C or SIGTERM cancels it and waits while it saves. A later Ctrl-C stops the waiting.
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

    threading.Thread(target=serve, name="agentrl", daemon=True).start()
    with _stop_signals():
        try:
            ended.wait()
        except KeyboardInterrupt:
            task = started.result()
            if not task.done():
                task.get_loop().call_soon_threadsafe(task.cancel)
            ended.wait()
            if not task.cancelled():
                task.result()  # a failure to save matters more than the interrupt
            raise
    return started.result().result()
