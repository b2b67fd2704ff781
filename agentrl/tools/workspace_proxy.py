"""The one way out of a workspace: a port on its loopback that passes on the requests under one base URL.

Forwarding bytes would not do, since the same server may have routes that reward or finish an episode.
"""

import contextlib
import http.client
import re
import socket
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import urlsplit

from agentrl.errors import ConfigError

MAX_CONNECTIONS = 32
MAX_BODY_BYTES = 32 * 2**20
_CHUNK_BYTES = 2**16
_HOP_HEADERS = ("connection", "content-length", "expect", "host", "keep-alive", "transfer-encoding", "upgrade")


class BaseUrlProxy:
    def __init__(self, base_url: str) -> None:
        self.target = urlsplit(base_url.rstrip("/"))
        if self.target.scheme != "http" or not self.target.hostname:
            raise ConfigError(f"base_url must be an http:// URL such as session.base_url, not {base_url!r:.80}")
        self.port = self.target.port or 80
        self.inner_url = f"http://127.0.0.1:{self.port}{self.target.path}"
        self._slots = threading.BoundedSemaphore(MAX_CONNECTIONS)
        self._open: set[socket.socket] = set()

    def allows(self, path: str) -> bool:
        """Only plain names may follow the base, so that no `..` or escape leads out of it."""
        return bool(re.fullmatch(re.escape(self.target.path) + r"(/[\w-]+)+(\?[\w=&.-]*)?", path, re.ASCII))

    @contextlib.contextmanager
    def serving(self, listener: socket.socket) -> Iterator[None]:
        """Serve within the block. Afterwards, requests that are under way are cut off, which cancels them."""
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()
        try:
            yield
        finally:
            for each in (listener, *self._open.copy()):
                with contextlib.suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)

    @contextlib.contextmanager
    def tracking(self, connection: socket.socket) -> Iterator[None]:
        self._open.add(connection)
        try:
            yield
        finally:
            self._open.discard(connection)

    def _accept(self, listener: socket.socket) -> None:
        with listener, contextlib.suppress(OSError):
            while self._slots.acquire():
                threading.Thread(target=self._serve, args=listener.accept(), daemon=True).start()

    def _serve(self, client: socket.socket, address: Any) -> None:
        try:
            with client, self.tracking(client), contextlib.suppress(OSError, ValueError, http.client.HTTPException):
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                _Forwarder(client, address, self)  # type: ignore[arg-type]
        finally:
            self._slots.release()


class _Forwarder(BaseHTTPRequestHandler):
    """Answers one request, and closes the connection."""

    server: Any

    def forward(self) -> None:
        proxy: BaseUrlProxy = self.server
        size = int(self.headers.get("content-length", 0))
        if not proxy.allows(self.path):
            return self.send_error(403, "a workspace reaches only its own base URL")
        if "transfer-encoding" in self.headers:
            return self.send_error(411)
        if not 0 <= size <= MAX_BODY_BYTES:
            return self.send_error(413)
        body = self.rfile.read(size)
        headers = {name: value for name, value in self.headers.items() if name.lower() not in _HOP_HEADERS}
        with contextlib.closing(http.client.HTTPConnection(proxy.target.netloc)) as upstream:
            upstream.connect()
            with proxy.tracking(upstream.sock):
                upstream.request(self.command, self.path, body, headers)
                self._relay(upstream.getresponse())

    do_GET = do_POST = forward

    def _relay(self, response: http.client.HTTPResponse) -> None:
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            if name.lower() not in _HOP_HEADERS:
                self.send_header(name, value)
        self.end_headers()
        while chunk := response.read1(_CHUNK_BYTES):
            self.wfile.write(chunk)

    def log_message(self, *_: Any) -> None:
        """Paths hold session ids."""
