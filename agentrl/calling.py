"""Call a user's function, sync or async, from the event loop, with a deadline that holds whatever the function does."""

import asyncio
import contextlib
import contextvars
import ctypes
import inspect
import math
import os
import queue
import threading
import time
import traceback
import weakref
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

_IDLE_SECONDS = 60.0
_PACKAGE = f"{Path(__file__).parent}/"


class DeadlineExceeded(TimeoutError):
    """The deadline passed. A TimeoutError that the function itself raises is never one of these."""


class RemoteFailure(Exception):
    """Something failed in a worker process. The message is already a full description."""


class _Interrupt(BaseException):
    """Raised inside a thread whose call is overdue. `except Exception` does not stop it."""


class Clock:
    """The time that a call has left. The function that was called finds its own with `Clock.current()`."""

    def __init__(self, timeout: float | None) -> None:
        self.timeout = timeout
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._stopped_at: float | None = None

    @staticmethod
    def current() -> "Clock":
        return _clock.get(None) or Clock(None)

    @property
    def seconds_left(self) -> float:
        return self._deadline - (self._stopped_at or time.monotonic())

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """Time in this block does not count, as when the call queues behind others."""
        self._stopped_at = stopped_at = time.monotonic()
        try:
            yield
        finally:
            self._deadline += time.monotonic() - stopped_at
            self._stopped_at = None


_clock: contextvars.ContextVar[Clock] = contextvars.ContextVar("clock")


def is_async(fn: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def describe(error: BaseException) -> str:
    """The type, the message, and the first and last lines of the user's code that it passed through."""
    if isinstance(error, RemoteFailure):
        return str(error)
    text = f"{type(error).__name__}: {error!s:.1000}"
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, DeadlineExceeded) or not frames:
        return text
    frames_shown = [frame for frame in frames if not frame.filename.startswith(_PACKAGE)] or frames[-1:]
    places = (f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in (frames_shown[-1], frames_shown[0]))
    return f"{text} (at {', from '.join(dict.fromkeys(places))})"


def traceback_of(error: BaseException) -> str:
    """The end of the traceback that Python would print."""
    return "".join(traceback.format_exception(error))[-6000:]


class OwnThread:
    """Sync calls given the same one run in turn on one thread, as a sqlite connection or a browser needs.

    The thread starts with the first call and ends when this object is dropped. If a call outstays its deadline, the
    calls after it get a new thread, so that they still run.
    """

    def __init__(self) -> None:
        self._inbox: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._started = False
        weakref.finalize(self, self._inbox.put, None)

    def submit(self, job: "_Job") -> None:
        if not self._started:
            self.restart()
        self._inbox.put(job)

    def restart(self) -> None:
        self._started = True
        _start_thread(_serve_in_turn, self._inbox)


async def call(
    fn: Callable[..., Any], *args: Any, timeout: float | None = None, thread: OwnThread | None = None
) -> Any:
    """Return `fn(*args)`, or raise what it raised, or raise DeadlineExceeded after `timeout` seconds.

    An async function runs on this loop and is cancelled at the deadline. A sync one runs on a daemon thread, so it
    holds up neither the loop, nor other calls, nor the process's exit. At the deadline it is interrupted as Ctrl-C
    would, as soon as it next runs Python code. Pass keyword arguments with `functools.partial`.
    """
    clock, context = Clock(timeout), contextvars.copy_context()
    context.run(_clock.set, clock)
    result = fn(*args) if is_async(fn) else await _Job(fn, args, thread, context.copy()).start(clock)
    if not inspect.isawaitable(result):
        return result
    # In a task of its own, so that a function which swallows its cancellation cannot outstay the deadline.
    task = asyncio.create_task(_contain(result), context=context)
    try:
        await asyncio.wait([task], timeout=None if timeout is None else clock.seconds_left)
        while not task.done() and clock.seconds_left > 0:  # the clock was stopped for a while
            await asyncio.wait([task], timeout=clock.seconds_left)
    finally:
        overdue = task.cancel()
    if overdue:
        raise _overdue(timeout)
    if task.cancelled():
        raise RuntimeError("the function raised CancelledError")
    return task.result()


async def _contain(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except SystemExit as error:
        raise _ordinary(error) from error


def _overdue(timeout: float | None) -> DeadlineExceeded:
    return DeadlineExceeded(f"no result after {timeout:g} s")


def _ordinary(error: BaseException) -> Exception:
    """SystemExit would stop the event loop, and a future cannot carry StopIteration."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    wrapped = RuntimeError(f"the function raised {error!r}").with_traceback(error.__traceback__)
    wrapped.__cause__ = error
    return wrapped


class _Job:
    """One sync call. If its caller is cancelled it runs on, up to its deadline, so its state is not left half made."""

    def __init__(
        self, fn: Callable[..., Any], args: tuple[Any, ...], own: OwnThread | None, context: contextvars.Context
    ) -> None:
        self._fn, self._args, self._own, self._context = fn, args, own, context
        self._loop = asyncio.get_running_loop()
        self._outcome: asyncio.Future[Any] = self._loop.create_future()
        self._timer: asyncio.TimerHandle | None = None
        # Held while an interrupt is sent, so that the thread cannot end and its id be reused meanwhile.
        self._lock = threading.Lock()
        self._ended = False  # set by whichever comes first: the result or the deadline
        self._thread: int | None = None

    def start(self, clock: Clock) -> "asyncio.Future[Any]":
        if self._own is not None:
            self._own.submit(self)
        else:
            try:
                inbox = _idle.pop()
            except IndexError:
                inbox = queue.SimpleQueue()
                _start_thread(_serve_anyone, inbox)
            inbox.put(self)
        if clock.timeout is not None:
            self._timer = self._loop.call_later(clock.seconds_left, self._expire, clock)
        return self._outcome

    def run(self, on_free: Callable[[], None] = lambda: None) -> bool:
        """False if the call was interrupted. The interrupt may still be on its way, so the thread cannot be reused."""
        with self._lock:
            if self._ended:
                on_free()
                return True
            self._thread = threading.get_ident()
        result, error = None, None
        try:
            result = self._context.run(self._fn, *self._args)
        except BaseException as raised:
            error = _ordinary(raised)
        with self._lock:
            if self._ended:
                return False
            self._ended = True
        on_free()
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._settle, result, error)
        return True

    def _expire(self, clock: Clock) -> None:
        if clock.seconds_left > 0:  # the clock was stopped for a while
            self._timer = self._loop.call_later(clock.seconds_left, self._expire, clock)
            return
        with self._lock:
            if self._ended:
                return
            self._ended = True
            if self._thread is not None:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread), ctypes.py_object(_Interrupt))
                if self._own is not None:
                    self._own.restart()
        self._settle(None, _overdue(clock.timeout))

    def _settle(self, result: Any, error: Exception | None) -> None:
        self._own = None
        if self._timer is not None:
            self._timer.cancel()
        if self._outcome.done():
            return
        if error is None:
            self._outcome.set_result(result)
        else:
            self._outcome.set_exception(error)


_idle: list["queue.SimpleQueue[_Job]"] = []
"""The inboxes of waiting threads. Whoever takes one out of the list owns that thread."""
os.register_at_fork(after_in_child=_idle.clear)


def _start_thread(serve: Callable[[Any], None], inbox: Any) -> None:
    def main() -> None:
        with contextlib.suppress(_Interrupt):
            serve(inbox)

    threading.Thread(target=main, name="agentrl-call", daemon=True).start()


def _serve_anyone(inbox: "queue.SimpleQueue[_Job]") -> None:
    while True:
        try:
            if not inbox.get(timeout=_IDLE_SECONDS).run(lambda: _idle.append(inbox)):
                return
        except queue.Empty:
            with contextlib.suppress(ValueError):  # a caller has just taken this thread
                _idle.remove(inbox)
                return


def _serve_in_turn(inbox: "queue.SimpleQueue[_Job | None]") -> None:
    while (job := inbox.get()) is not None and job.run():
        del job  # its function may hold the OwnThread, which would then never be dropped
