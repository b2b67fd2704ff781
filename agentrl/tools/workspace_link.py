"""Our end of a keeper process. Requests run in turn on one thread, so both sync and async code can wait for them."""

import asyncio
import contextlib
import itertools
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from agentrl.errors import ConfigError, OutageError
from agentrl.tools.keeper import wire

T = TypeVar("T")

_PROGRAM = "import sys; sys.path.append(sys.argv[1]); from keeper.main import main; main(int(sys.argv[2]))"


class KeeperLink:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="agentrl-workspace")
        self._socket, self._theirs = socket.socketpair()
        self._sending = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._closing: Future[None] | None = None
        self._tickets = itertools.count()
        self._running = 0
        self._interrupted_below = 0

    @property
    def is_closed(self) -> bool:
        return self._closing is not None

    def submit(self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        """Queue a function that may call `launch` and `ask`."""
        if self._closing:
            raise ConfigError("this workspace is closed")
        ticket = next(self._tickets)

        def take_turn() -> T:
            self._running = ticket
            return work(*arguments)

        return self._thread.submit(take_turn)

    def wait(self, future: Future[T]) -> T:
        """A submitted function's result. If the caller is interrupted, so is its command."""
        try:
            return future.result()
        finally:
            self._abandon(future)

    async def await_result(self, future: Future[T]) -> T:
        try:
            return await asyncio.wrap_future(future)
        finally:
            self._abandon(future)

    def launch(self) -> None:
        with self._theirs:
            python = [sys.executable, "-I", "-S", "-X", "utf8"]
            command = [*python, "-c", _PROGRAM, str(Path(__file__).parent), str(os.getpid())]
            # In a session of its own, so that Ctrl-C leaves it to end its shells in order.
            self._process = subprocess.Popen(command, stdin=self._theirs.fileno(), cwd="/", start_new_session=True)

    def ask(self, name: str, *arguments: Any) -> Any:
        """Call a method of the keeper. It raises OSError as if it had run here."""
        self._send(name, *arguments)
        if self._running < self._interrupted_below:  # the interrupt may have come before this request
            self._send("interrupt")
        return self._receive()

    def ask_for_listener(self, port: int) -> socket.socket:
        self._send("listen", port)
        descriptors = socket.recv_fds(self._socket, 1, 1, socket.MSG_CMSG_CLOEXEC)[1]
        self._receive()
        return socket.socket(fileno=descriptors[0])

    def interrupt(self) -> None:
        """End the commands that are running or waiting, with their shells."""
        self._interrupted_below = next(self._tickets)
        self._send("interrupt")

    def close(self) -> Future[None]:
        """Hang up. The future is done when the keeper and all of its processes have gone."""
        with self._sending:
            if self._closing is None:
                self._socket.shutdown(socket.SHUT_RDWR)
                self._closing = self._thread.submit(self._reap)
                self._thread.shutdown(wait=False)
        return self._closing

    def _reap(self) -> None:
        if self._process:
            self._process.wait()
        self._socket.close()
        self._theirs.close()

    def _abandon(self, future: Future[Any]) -> None:
        if not future.cancel() and not future.done():
            self.interrupt()

    def _send(self, *message: Any) -> None:
        with self._sending, contextlib.suppress(OSError):  # waiting for the answer reports a keeper that has gone
            self._socket.sendall(wire.encode(message), socket.MSG_NOSIGNAL)

    def _receive(self) -> Any:
        try:
            result, error = wire.receive(self._socket.fileno())
        except (EOFError, ConnectionError) as cause:
            raise OutageError("the workspace was closed, or its keeper process was killed") from cause
        if error:
            raise OSError(*error)
        return result
