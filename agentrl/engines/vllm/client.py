"""HTTP to one vLLM server. What may pass by itself is `EngineUnavailable`; a refusal is `Refused`."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from agentrl.engines.protocol import EngineUnavailable
from agentrl.errors import ConfigError, EngineError, import_extra

httpx = import_extra("httpx", "vllm-client")

CONNECT_SECONDS = 5
SILENCE_SECONDS = 900
"""A request may wait long in a server's queue, and a large model loads slowly."""


class Refused(EngineError):
    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Client:
    url: str
    key: str | None = field(default=None, repr=False)
    socket: str | None = None
    """A Unix socket to connect to, in place of the URL's host."""
    pass_seconds: float = SILENCE_SECONDS
    """How long the server may need for one forward pass, during which it shows no progress."""

    def __post_init__(self) -> None:
        try:
            url = httpx.URL(self.url)
        except httpx.InvalidURL as error:
            raise ConfigError(f"{self.url!r:.200} is not a URL: {error}") from error
        if url.userinfo:
            raise ConfigError("a vLLM URL takes no password, since messages show it: set AGENTRL_VLLM_KEY")
        if not url.host or not 0 < (url.port or 80) < 2**16:
            raise ConfigError(f"{self.url!r:.200} needs a host and a valid port")

    async def get(self, path: str) -> Any:
        return await self._call("GET", path, None)

    async def text(self, path: str) -> str:
        async with self._open("GET", path, None) as response:
            await response.aread()
        return response.text

    async def post(self, path: str, body: Any = None) -> Any:
        return await self._call("POST", path, body)

    async def events(self, path: str, body: Any) -> AsyncGenerator[dict[str, Any], None]:
        """Closing this closes the connection, which is what makes vLLM abort the request."""
        async with self._open("POST", path, body) as response:
            async for line in response.aiter_lines():
                if line.startswith("data: {"):
                    event = self._parse(path, line.removeprefix("data: "))
                    if "error" in event:
                        raise self._failure(path, event["error"].get("code") or 500, event["error"].get("message"))
                    yield event

    async def _call(self, method: str, path: str, body: Any) -> Any:
        async with self._open(method, path, body) as response:
            await response.aread()
        return self._parse(path, response.text) if "json" in response.headers.get("content-type", "") else None

    @asynccontextmanager
    async def _open(self, method: str, path: str, body: Any) -> AsyncIterator[Any]:
        """A connection for each request: httpx's pool slows down with the square of its size."""
        headers = {"Connection": "close"} | ({"Authorization": f"Bearer {self.key}"} if self.key else {})
        timeout = httpx.Timeout(SILENCE_SECONDS, connect=CONNECT_SECONDS)
        transport = httpx.AsyncHTTPTransport(verify=_certificates(), uds=self.socket)
        try:
            async with (
                httpx.AsyncClient(transport=transport, trust_env=False, timeout=timeout) as http,
                http.stream(method, self.url + path, json=body, headers=headers) as response,
            ):
                if not response.is_success:
                    await response.aread()
                    raise self._failure(path, response.status_code, response.text)
                yield response
        except httpx.RequestError as error:
            raise EngineUnavailable(f"vLLM at {self.url} did not answer {path}: {error!r}") from error

    def _parse(self, path: str, text: str) -> Any:
        try:
            return json.loads(text)
        except ValueError as error:
            raise self._failure(path, 502, f"broken JSON: {text}") from error

    def _failure(self, path: str, status: int, text: object) -> EngineError:
        message = f"vLLM at {self.url} answered {path} with {status}: {text!s:.500}"
        return EngineUnavailable(message) if status >= 500 or status in (408, 429) else Refused(message, status)


@cache
def _certificates() -> Any:
    """Loading them takes longer than a request."""
    return httpx.create_ssl_context()
