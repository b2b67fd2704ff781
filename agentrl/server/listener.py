"""A socket, and uvicorn on it, as one task among the others of an event loop or on a thread."""

import asyncio
import contextlib
import ipaddress
import logging
import socket
import threading
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, Self

import uvicorn
from starlette.types import ASGIApp

from agentrl.errors import ConfigError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


_IS_OURS = ContextVar("is_ours", default=False)
"""Set where our own uvicorn runs, so that one of the user's logs as it did."""


def _is_news(record: logging.LogRecord) -> bool:
    """Codex tries a WebSocket in each episode. uvicorn would warn of that twice, with advice that does not help."""
    return not (_IS_OURS.get() and str(record.msg).startswith(("Unsupported upgrade", "No supported WebSocket")))


class _Server(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,  # paths hold session ids
            lifespan="off",
            ws="none",
            proxy_headers=False,
            timeout_keep_alive=120,  # longer than clients keep theirs, or they reuse a connection as it closes
            timeout_graceful_shutdown=2,
        )
        super().__init__(config)

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        _IS_OURS.set(True)
        logging.getLogger("uvicorn.error").addFilter(_is_news)
        await super().serve(sockets)

    def capture_signals(self) -> Any:
        """Leave signals to the run, which has more to save."""
        return contextlib.nullcontext()


class Listener:
    """Its address is known at once. Clients that connect before it has started wait in the socket's backlog."""

    def __init__(self, bound: socket.socket) -> None:
        self._socket = bound
        self._server: _Server | None = None
        self._wait_for_exit: Callable[[], Awaitable[None]]
        host, port = bound.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    @classmethod
    def bind(cls, host: str, port: int) -> Self:
        try:
            bound = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except (OSError, OverflowError) as error:
            raise ConfigError(f"cannot listen on {host}, port {port}: {error}") from error
        # Connections inherit this. asyncio does not set it on such a socket, and each reply would wait 40 ms.
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        bound.listen(2048)
        return cls(bound)

    @classmethod
    def bind_guarded(cls, host: str, port: int, api_key: str | None) -> Self:
        """Bind an address that the user chose. Any but a loopback address needs an API key."""
        if api_key is not None and not api_key.strip():
            raise ConfigError("the API key is empty")
        if api_key is None and not is_loopback(host):
            raise ConfigError(f"{host!r} is not a loopback address, so it needs an API key: set AGENTRL_API_KEY")
        return cls.bind(host, port)

    def start(self, app: ASGIApp) -> None:
        self._server = _Server(app)
        task = asyncio.create_task(self._server.serve([self._socket]))
        self._wait_for_exit = lambda: task

    def start_on_thread(self, app: ASGIApp) -> None:
        self._server = _Server(app)
        serving = self._server.serve([self._socket])
        thread = threading.Thread(target=asyncio.run, args=[serving], name="agentrl-listener", daemon=True)
        thread.start()
        self._wait_for_exit = lambda: asyncio.to_thread(thread.join)

    async def aclose(self) -> None:
        with contextlib.closing(self._socket):
            if self._server:
                self._server.should_exit = True
                await self._wait_for_exit()
