"""Worker processes for scorers that need a main thread, or that only a kill can stop."""

import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Self

import cloudpickle

from agentrl.calling import DeadlineExceeded, RemoteFailure, call, describe
from agentrl.errors import ConfigError, OutageError, TaskError
from agentrl.outages import is_outage

_MAX_WORKERS = min(os.cpu_count() or 1, 8)
_START_SECONDS = 120.0
_KEPT_ERRORS = (ConfigError, OutageError, TaskError)
"""These say whose fault a failure is, so they reach the caller with their types."""
# Not multiprocessing: forking a process that has threads is unsafe, and spawning runs the user's script again.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; from agentrl.rewards.processes import serve; serve(int(sys.argv[1]))"
)


class ProcessPool:
    """Runs the function that `start` returns in each worker. Workers start when needed; any thread may call."""

    def __init__(self, start: Callable[[], Callable[..., Any]]) -> None:
        self._start = start
        self._slots = threading.Semaphore(_MAX_WORKERS)
        self._idle: list[_Worker] = []

    @classmethod
    def of(cls, fn: Callable[..., Any]) -> Self:
        return cls(lambda: fn)

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return ProcessPool, (self._start,)

    def run(self, *args: Any, timeout: float | None) -> Any:
        """Call the function in a worker. The deadline counts from when a worker is ready."""
        with self._slots:
            worker = self._take_idle() or self._start_worker()
            failure, result = worker.ask(args, timeout)
            self._idle.append(worker)
        if failure:
            raise failure
        return result

    def _start_worker(self) -> "_Worker":
        try:
            worker = _Worker()
            failure, _ = worker.ask(self._start, _START_SECONDS)
        except (OSError, RemoteFailure) as error:  # it could not be made, was killed, or took too long
            raise OutageError(f"a reward's worker process did not start: {error}") from error
        if failure:
            worker.kill()
            raise failure
        return worker

    async def aclose(self) -> None:
        """Kill the idle workers. A busy one may serve another run, and ends by its deadline or with this process."""
        while worker := self._take_idle():
            await call(worker.kill)

    def _take_idle(self) -> "_Worker | None":
        """A waiting worker. One that died while it waited is passed over, or the next answer would be blamed."""
        with contextlib.suppress(IndexError):
            while not (worker := self._idle.pop()).is_alive():
                worker.kill()
            return worker
        return None


class _Worker:
    def __init__(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            command = [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *map(str, sys.path)]
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
            )
        self.kill = weakref.finalize(self, _kill, self._process, self._connection)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: Any, timeout: float | None) -> tuple[Exception | None, Any]:
        """What the function raised, and what it returned. A worker that gives no reply is killed."""
        try:
            self._connection.send_bytes(cloudpickle.dumps((request, timeout)))
            if not self._connection.poll(timeout):
                raise DeadlineExceeded.after(timeout)
            return pickle.loads(self._connection.recv_bytes())
        except BaseException as error:
            self.kill()
            if isinstance(error, EOFError | ConnectionError):
                raise RemoteFailure(f"its worker process ended with status {self._process.returncode}") from None
            raise


def _kill(process: subprocess.Popen[bytes], connection: Connection) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    connection.close()


def serve(descriptor: int) -> None:
    """A worker's main loop. The first request gives the function; the others give its arguments."""
    fn = None
    with Connection(descriptor) as connection, contextlib.suppress(EOFError, OSError):
        while True:
            payload = connection.recv_bytes()
            try:
                request, timeout = pickle.loads(payload)
                if timeout is not None:  # if the parent is killed, nobody else would end an endless call
                    faulthandler.dump_traceback_later(timeout + 2, exit=True)
                if fn is None:
                    fn = request()
                    result = None
                else:
                    result = fn(*request)
                reply = cloudpickle.dumps((None, result))
            except BaseException as error:
                reply = pickle.dumps((_portable(error), None))
            faulthandler.cancel_dump_traceback_later()
            sys.stdout.flush()
            connection.send_bytes(reply)


def _portable(error: BaseException) -> Exception:
    """A copy of an error that the parent can always unpickle."""
    for kind in _KEPT_ERRORS:
        if isinstance(error, kind):
            return kind(str(error))
    return OutageError(describe(error)) if is_outage(error) else RemoteFailure(describe(error))
