"""The tools of an MCP server."""

import asyncio
import base64
import functools
import io
import shlex
import sys
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any

import PIL.Image

from agentrl.errors import ConfigError, import_extra
from agentrl.tools.definition import MAX_OUTPUT, TIMEOUT, Slots, Tool, ToolError
from agentrl.tools.signature import compact

CONNECT_TIMEOUT = 60.0


class MCPServer:
    """A worker's episodes share one connection, made on first use and again if it breaks.

    Args:
        target: The URL of a streamable HTTP server, or the command of a stdio server.
        only: The names of the tools to offer; all by default.
        env: Variables for a stdio server, which inherits only basics such as PATH and HOME.
        headers: For an HTTP server.
        concurrency: Calls at once, over all of this server's tools.
    """

    def __init__(
        self,
        target: str | Sequence[str],
        *,
        only: Sequence[str] | None = None,
        env: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = TIMEOUT,
        max_output: int = MAX_OUTPUT,
        concurrency: int | None = None,
    ) -> None:
        self._words = shlex.split(target) if isinstance(target, str) else [str(word) for word in target]
        if not self._words:
            raise ConfigError("an MCP server needs a URL or a command")
        self.only, self.max_output, self._env, self._headers = only, max_output, env, headers
        self._limits: dict[str, Any] = {"timeout": timeout, "max_output": max_output, "slots": Slots(concurrency)}
        self._tools: list[Tool] | None = None
        self._links: dict[asyncio.AbstractEventLoop, tuple[asyncio.Task[None], asyncio.Future[Any]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_links": {}, "_tools": None}

    async def list_tools(self) -> list[Tool]:
        await self._connect()  # here, so that starting the server does not count against a call's deadline
        assert self._tools is not None
        return self._tools

    async def aclose(self) -> None:
        if link := self._links.pop(asyncio.get_running_loop(), None):
            link[0].cancel()
            await asyncio.wait([link[0]])

    async def _connect(self) -> tuple[asyncio.Task[None], Any]:
        loop = asyncio.get_running_loop()
        if loop not in self._links or self._links[loop][0].done() or self._links[loop][0].cancelling():
            self._links = {other: link for other, link in self._links.items() if not other.is_closed()}
            ready = loop.create_future()
            self._links[loop] = loop.create_task(self._hold(ready)), ready
        holder, ready = self._links[loop]
        return holder, await asyncio.shield(ready)

    async def _hold(self, ready: asyncio.Future[Any]) -> None:
        """The client must be opened and closed by one task, and outlive the episode that first needed it."""
        cause: BaseException = ConnectionError("closed")
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT) as deadline, AsyncExitStack() as stack:
                session = await self._open(stack)
                self._tools = self._tools or await self._discover(session)
                deadline.reschedule(None)
                ready.set_result(session)
                await asyncio.Event().wait()
        except Exception as error:
            cause = error
        finally:
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            if not ready.done():
                ready.set_exception(ConfigError(f"the MCP server cannot be used: {self._words[0]}: {cause!r}"))

    async def _open(self, stack: AsyncExitStack) -> Any:
        mcp = import_extra("mcp", "mcp")
        first, *rest = self._words
        if first.startswith(("http://", "https://")):
            httpx = import_extra("httpx", "mcp")
            limits = httpx.Limits(max_connections=None)  # a pool would let hung calls starve the others
            client = await stack.enter_async_context(
                httpx.AsyncClient(headers=self._headers, timeout=httpx.Timeout(10, read=None), limits=limits)
            )
            transport = import_extra("mcp.client.streamable_http", "mcp").streamable_http_client(
                first, http_client=client
            )
        else:
            server = mcp.StdioServerParameters(command=first, args=rest, env=self._env)
            transport = mcp.stdio_client(server, errlog=sys.__stderr__)
        read, write, *_ = await stack.enter_async_context(transport)
        session = await stack.enter_async_context(mcp.ClientSession(read, write))
        await session.initialize()
        return session

    async def _discover(self, session: Any) -> list[Tool]:
        from mcp.types import PaginatedRequestParams

        page = await session.list_tools()
        offered = list(page.tools)
        while page.nextCursor:
            page = await session.list_tools(params=PaginatedRequestParams(cursor=page.nextCursor))
            offered += page.tools
        named = {each.name: each for each in offered}
        if missing := set(self.only or ()) - set(named):
            raise LookupError(f"it has no tool {sorted(missing)}, only {list(named)}")
        tools = []
        for name in named if self.only is None else self.only:
            about, parameters = (named[name].description or "").strip(), compact(named[name].inputSchema)
            schema = {"type": "function", "function": {"name": name, "description": about, "parameters": parameters}}
            tools.append(Tool(function=functools.partial(self._call, name), schema=schema, **self._limits))
        return tools

    async def _call(self, name: str, /, **arguments: Any) -> Any:
        import anyio
        import mcp

        holder, session = await self._connect()
        request = asyncio.ensure_future(session.call_tool(name, arguments))
        try:
            await asyncio.wait([request, holder], return_when=asyncio.FIRST_COMPLETED)
            if not request.done():
                raise anyio.BrokenResourceError
            result = request.result()
        except (mcp.McpError, anyio.BrokenResourceError, anyio.ClosedResourceError) as error:
            # The client reports an HTTP session that the server has forgotten with the code 32600.
            if isinstance(error, mcp.McpError) and error.error.code not in (mcp.types.CONNECTION_CLOSED, 32600):
                raise ToolError(error.error.message) from error
            if not holder.cancelling():
                holder.cancel()
            raise ToolError("the connection to the tool's server was lost") from error
        finally:
            request.cancel()
        parts = [_part(block) for block in result.content]
        text = "\n".join(part for part in parts if isinstance(part, str))
        if result.isError:
            raise ToolError(text)
        if not parts:
            return result.structuredContent or ""
        return text if all(isinstance(part, str) for part in parts) else parts


def _part(block: Any) -> str | PIL.Image.Image:
    if block.type == "image":
        return PIL.Image.open(io.BytesIO(base64.b64decode(block.data)))
    if block.type == "resource_link":
        return str(block.uri)
    return getattr(getattr(block, "resource", block), "text", f"[{block.type} content is not supported]")
