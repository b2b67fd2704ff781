"""One session with an MCP server, over stdio or HTTP. It needs the `mcp` extra."""

import asyncio
import functools
import os
import sys
import time
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Any

import httpx2
import mcp
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp.types import INTERNAL_ERROR, CallToolResult

from agentrl.calling import DeadlineExceeded
from agentrl.errors import OutageError
from agentrl.outages import pauses
from agentrl.tools.definition import Slots, ToolError

_Strings = Mapping[str, str] | None

CONNECT_TIMEOUT = 60.0
_CLOSE_TIMEOUT = 10.0
_RETRIES_OF_500 = 2
_STARTING = Slots(os.cpu_count() or 1)
"""Hundreds of server processes that start together would all miss their deadline."""
_ssl_context = functools.cache(httpx2.create_ssl_context)  # slow to make, and each session has its own HTTP client


class Busy(httpx2.RequestError):
    """The server was still answering 429 or 5xx when the time for retries ran out."""


class MCPConnection:
    """One session, which starts to connect when it is made.

    Args:
        words: A URL, or a command.
        timeout: Seconds for one call, and for which a request that the server turns away is sent again.
        was_up: Whether the server has answered before. If not, an address that cannot be reached fails at once.
    """

    def __init__(self, words: list[str], env: _Strings, headers: _Strings, *, timeout: float, was_up: bool) -> None:
        self._target, *self._arguments = words
        self._env = dict(env or {})
        self._timeout = timeout
        is_url = self._target.startswith(("http://", "https://"))
        self._http = _RetryingClient(headers, timeout, was_up) if is_url else None
        self._client: Any = None
        self._failure: BaseException = ConnectionError("closed")
        self._settled = asyncio.Event()
        self._closing = asyncio.Event()
        self._calls_begun = 0
        self._calls_in_flight = 0
        self._holder = asyncio.create_task(self._hold())

    @property
    def ended(self) -> bool:
        return self._closing.is_set()

    @property
    def was_turned_away(self) -> bool:
        """Whether the server has answered 429 or 5xx."""
        return self._http is not None and self._http.last_refusal > 0

    async def ready(self) -> None:
        """Wait for the session. Raises OutageError, from the cause, if there is none."""
        await self._settled.wait()
        if self._client is None:
            raise self._outage(self._failure) from self._failure

    async def aclose(self) -> None:
        self._closing.set()
        if self._client is not None:
            await asyncio.wait([self._holder], timeout=_CLOSE_TIMEOUT)
        self._holder.cancel()
        await asyncio.wait([self._holder])

    async def list_tools(self) -> list[Any]:
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                page = await self._client.list_tools()
                tools = list(page.tools)
                while page.next_cursor:
                    page = await self._client.list_tools(cursor=page.next_cursor)
                    tools += page.tools
        except (MCPError, TimeoutError) as error:
            raise self._outage(error) from error
        return tools

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> CallToolResult:
        """Raises ToolError or DeadlineExceeded if the call is at fault, and OutageError if the server is."""
        await self.ready()
        started = time.monotonic()
        others_before = self._calls_in_flight
        self._calls_begun += 1
        number = self._calls_begun
        self._calls_in_flight += 1
        try:
            async with asyncio.timeout(self._timeout):  # on cancellation, the client tells the server to stop the call
                return await self._client.call_tool(name, arguments)
        except TimeoutError as error:
            if self._http and self._http.last_refusal > started:
                raise self._outage(Busy("it turned requests away, and the call ran out of time")) from error
            raise DeadlineExceeded.after(self._timeout) from None
        except MCPError as error:
            was_alone = others_before == 0 and number == self._calls_begun
            raise await self._blame(error, was_alone) from error
        finally:
            self._calls_in_flight -= 1

    async def _blame(self, error: MCPError, was_alone: bool) -> Exception:
        """Decide whether the call or the server is at fault. Where either may be, a ping shows the server's state."""
        if isinstance(error.__cause__, Busy | httpx2.ConnectError | httpx2.ConnectTimeout):  # the call never ran
            return self._outage(error)
        if isinstance(error, SessionNotFoundError):
            self._closing.set()
            return self._outage(error)
        was_cut_off = isinstance(error, ConnectionClosedError)
        if not was_cut_off and error.code != INTERNAL_ERROR:
            return ToolError(error.message)
        try:
            async with asyncio.timeout(self._timeout):
                await self._client.session.send_ping()
        except (MCPError, TimeoutError) as silence:
            self._closing.set()
            crashed = self._http is None or isinstance(silence, SessionNotFoundError)
            if crashed and was_alone:
                return ToolError("the connection to the tool's server was lost: it crashed, and its state is gone")
            return self._outage(error)
        return self._outage(error) if was_cut_off else ToolError(error.message)

    def _outage(self, error: BaseException) -> OutageError:
        return OutageError(f"the MCP server cannot be used: {self._target}: {(error.__cause__ or error)!r}")

    async def _hold(self) -> None:
        """Keep the client open until `aclose`. The library needs one and the same task to open it and close it."""
        try:
            async with AsyncExitStack() as stack:
                turn = Slots(None) if self._http else _STARTING
                async with turn.take(), asyncio.timeout(CONNECT_TIMEOUT):
                    self._client = await self._open(stack)
                self._settled.set()
                await self._closing.wait()
        except Exception as error:
            self._failure = error
            while isinstance(self._failure, BaseExceptionGroup):
                self._failure = self._failure.exceptions[0]
        finally:
            self._closing.set()
            self._settled.set()

    async def _open(self, stack: AsyncExitStack) -> mcp.Client:
        if self._http:
            await stack.enter_async_context(self._http)
            transport = streamable_http_client(
                self._target, http_client=self._http, max_sse_event_size=None, keep_open_on_network_error=True
            )
        else:
            server = mcp.StdioServerParameters(command=self._target, args=self._arguments, env=self._env)
            transport = mcp.stdio_client(server, errlog=sys.__stderr__ or sys.stderr)
        # Only the protocol's handshake opens a session. Without one, a server could not tell episodes apart.
        client = mcp.Client(transport, mode="legacy", cache=None, validate_tool_results=False)
        return await stack.enter_async_context(client)


class _RetryingClient(httpx2.AsyncClient):
    """Sends a message again, with back-off, if the server answers 429 or 5xx or takes no connection."""

    def __init__(self, headers: _Strings, patience: float, was_up: bool) -> None:
        super().__init__(
            headers=headers,
            verify=_ssl_context(),
            timeout=httpx2.Timeout(10, read=None),
            limits=httpx2.Limits(max_connections=None),  # a pool would let hung calls starve the others
        )
        self._patience = patience
        self._was_up = was_up
        self.last_refusal = 0.0
        """Until when the latest refusal holds up a request."""

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        if request.method != "POST":  # the stream of notices, or the end of the session: no call waits for those
            return await super().send(request, **options)
        deadline = time.monotonic() + self._patience
        failure: Exception
        for retries, wait in enumerate(pauses(sys.maxsize, scale=0.2)):
            try:
                response = await super().send(request, **options)
            except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
                if not self._was_up:
                    raise
                failure = error
            else:
                status = response.status_code
                # A 500 that keeps coming may be the call's own doing, which the caller finds out.
                if (status != 429 and status < 500) or (status == 500 and retries >= _RETRIES_OF_500):
                    return response
                await response.aclose()
                failure = Busy(f"it answered {status}")
                asked = response.headers.get("retry-after", "")
                wait += int(asked) if asked.isdecimal() else 0
            self.last_refusal = time.monotonic() + wait
            if self.last_refusal > deadline:
                break
            await asyncio.sleep(wait)
        raise failure
