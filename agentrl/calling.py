"""Call a user's function, sync or async, from the event loop, with a deadline that holds whatever the function does."""

import asyncio
import contextlib
import contextvars
import ctypes
import functools
import inspect
import math
import os
import queue
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

_IDLE_SECONDS = 60.0
_PACKAGE = f"{Path(__file__).parent}/"


class DeadlineExceeded(TimeoutError):
    """The deadline passed. A TimeoutError that the function itself raises is never one of these."""

    @classmethod
    def after(cls, seconds: float | None) -> "DeadlineExceeded":
        return cls(f"no result after {seconds:g} s")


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

    def give_back(self, seconds: float) -> None:
        """So much of the time that has passed does not count."""
        self._deadline += seconds

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """Time in this block does not count, as when the call queues behind others."""
        self._stopped_at = stopped_at = time.monotonic()
        try:
            yield
        finally:
            self.give_back(time.monotonic() - stopped_at)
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
    """A daemon thread that runs sync calls in turn, as a sqlite connection or a browser needs.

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
        threading.Thread(
            target=self._serve, args=[self._inbox, weakref.ref(self)], name="agentrl-call", daemon=True
        ).start()

    @staticmethod
    def _serve(inbox: "queue.SimpleQueue[_Job | None]", owner: Callable[[], Any]) -> None:
        with contextlib.suppress(_Interrupt):
            while True:
                try:
                    job = inbox.get(timeout=_IDLE_SECONDS)
                except queue.Empty:
                    with contextlib.suppress(ValueError):
                        _idle.remove(owner())  # a lent thread that nobody needs is dropped, and so ends
                    continue
                if job is None or not job.run():
                    return
                del job  # it holds the OwnThread, which would then never be dropped


_idle = deque[OwnThread](maxlen=1024)
"""Threads to lend to calls that bring none. A call that finds none here starts another, so no call has to wait."""
os.register_at_fork(after_in_child=_idle.clear)


async def call(
    fn: Callable[..., Any], *args: Any, timeout: float | None = None, thread: OwnThread | None = None
) -> Any:
    """Return `fn(*args)`, or raise what it raised, or raise DeadlineExceeded after `timeout` seconds.

    An async function runs on this loop and is cancelled at the deadline. A sync one runs on a daemon thread, so it
    holds up neither the loop, nor other calls, nor the process's exit. At the deadline it is interrupted as Ctrl-C
    would, as soon as it next runs Python code. Pass keyword arguments with `functools.partial`.
    """
    clock = Clock(timeout)
    context = contextvars.copy_context()
    context.run(_clock.set, clock)
    if is_async(fn):
        result = fn(*args)
    else:
        result = await _Job(functools.partial(context.copy().run, fn, *args), clock, thread).outcome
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
        raise DeadlineExceeded.after(timeout)
    if task.cancelled():
        raise RuntimeError("the function raised CancelledError")
    return task.result()


async def _contain(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except SystemExit as error:
        raise _ordinary(error) from error


def _ordinary(error: BaseException) -> Exception:
    """Wrap an error that asyncio cannot pass on: SystemExit stops the loop, and a future refuses StopIteration."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    wrapped = RuntimeError(f"the function raised {error!r}").with_traceback(error.__traceback__)
    wrapped.__cause__ = error
    return wrapped


class _Job:
    """Starts one sync call. If its caller is cancelled it runs on to its deadline, to leave no work half done."""

    def __init__(self, fn: Callable[[], Any], clock: Clock, thread: OwnThread | None) -> None:
        self._fn = fn
        self._clock = clock
        self._loop = asyncio.get_running_loop()
        self.outcome: asyncio.Future[Any] = self._loop.create_future()
        # Held while an interrupt is sent, so that the thread cannot end and its id be reused meanwhile.
        self._lock = threading.Lock()
        self._ended = False  # set by whichever comes first: the result or the deadline
        self._thread_id: int | None = None
        self._is_thread_lent = thread is None
        try:
            self._thread = thread or _idle.pop()
        except IndexError:
            self._thread = OwnThread()
        self._thread.submit(self)
        self._timer = None if clock.timeout is None else self._loop.call_later(clock.seconds_left, self._expire)

    def run(self) -> bool:
        """Call the function. False if it was interrupted: the interrupt may yet arrive, so the thread must end."""
        with self._lock:
            if self._ended:
                return True
            self._thread_id = threading.get_ident()
        result = error = None
        try:
            result = self._fn()
        except BaseException as raised:
            error = _ordinary(raised)
        with self._lock:
            if self._ended:
                return False
            self._ended = True
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._settle, result, error)
        return True

    def _expire(self) -> None:
        if self._clock.seconds_left > 0:  # the clock was stopped for a while
            self._timer = self._loop.call_later(self._clock.seconds_left, self._expire)
            return
        with self._lock:
            if self._ended:
                return
            self._ended = True
            if self._thread_id is not None:
                thread_id = ctypes.c_ulong(self._thread_id)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(_Interrupt))
                self._thread.restart()
        self._settle(None, DeadlineExceeded.after(self._clock.timeout))

    def _settle(self, result: Any, error: Exception | None) -> None:
        if self._is_thread_lent:
            _idle.append(self._thread)
        del self._thread  # an error's traceback holds this job, and must not keep the thread alive
        if self._timer is not None:
            self._timer.cancel()
        if self.outcome.done():
            return
        if error is None:
            self.outcome.set_result(result)
        else:
            self.outcome.set_exception(error)
