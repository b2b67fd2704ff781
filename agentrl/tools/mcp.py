"""The tools of an MCP server."""

import asyncio
import functools
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from agentrl.errors import ConfigError, OutageError, import_extra
from agentrl.tools.context import ToolContext
from agentrl.tools.definition import MAX_OUTPUT, TIMEOUT, Slots, Tool, ToolError
from agentrl.tools.signature import compact

if TYPE_CHECKING:
    from agentrl.tools.mcp_connection import MCPConnection


class MCPServer:
    """Each episode gets a session of its own at its first call. For a stdio server, that is a process of its own.

    Args:
        target: The URL of a streamable HTTP server, or the command of a stdio server.
        only: The names of the tools to offer; all by default.
        env: Variables for a stdio server, which inherits only basics such as PATH and HOME.
        headers: For an HTTP server.
        concurrency: Calls at once, over all of this server's tools.
        shared: Give all of a worker's episodes one session. Only for a server that keeps no state.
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
        shared: bool = False,
    ) -> None:
        self._words = shlex.split(target) if isinstance(target, str) else [str(word) for word in target]
        if not self._words:
            raise ConfigError("an MCP server needs a URL or a command")
        self.only = only
        self.max_output = max_output
        self._env = env
        self._headers = headers
        self._timeout = timeout
        self._shared = shared
        self._slots = Slots(concurrency)
        self._listing = Slots(1)
        self._offered: list[dict[str, Any]] | None = None
        self._common: dict[asyncio.AbstractEventLoop, MCPConnection] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_common": {}}

    async def list_tools(self) -> list[Tool]:
        if self._offered is None:
            await self._discover()
        kind = Tool if self._shared else _EpisodeTool
        return [
            kind(
                function=functools.partial(self._call, described["name"]),
                schema={"type": "function", "function": described},
                timeout=self._timeout,
                own_timeout=True,
                max_output=self.max_output,
                slots=self._slots,
            )
            for described in self._offered or ()
        ]

    async def aclose(self) -> None:
        """End the common session. An episode's own session ends with the episode."""
        if connection := self._common.pop(asyncio.get_running_loop(), None):
            await connection.aclose()

    async def _discover(self) -> None:
        """Ask the server for its tools, once, however many episodes are waiting for them."""
        connection = self._connection(None)
        try:
            await connection.ready()
        except OutageError as error:
            if connection.was_turned_away:
                raise
            raise ConfigError(str(error)) from error  # it has never answered, so the target is probably wrong
        async with self._listing.take():
            if self._offered is not None:
                return
            try:
                self._offered = self._chosen(await connection.list_tools())
            finally:
                if not self._shared:
                    await self.aclose()

    def _chosen(self, tools: list[Any]) -> list[dict[str, Any]]:
        named = {each.name: each for each in tools}
        if missing := set(self.only or ()) - set(named):
            raise ConfigError(f"the MCP server {self._words[0]} has no tool {sorted(missing)}, only {list(named)}")
        chosen = tools if self.only is None else [named[name] for name in self.only]
        return [_described(each) for each in chosen]

    def _connection(self, context: ToolContext | None) -> "MCPConnection":
        """The episode's connection, or without a context the common one. One that has ended is replaced."""
        import_extra("mcp", "mcp")
        from agentrl.tools.mcp_connection import MCPConnection

        known: dict[Any, Any] = context.state if context else self._common
        key = self if context else asyncio.get_running_loop()
        if key not in known or known[key].ended:
            was_up = self._offered is not None
            known[key] = MCPConnection(self._words, self._env, self._headers, timeout=self._timeout, was_up=was_up)
            if context:
                context.on_close(known[key].aclose)
        return known[key]

    async def _call(self, name: str, context: ToolContext | None = None, /, **arguments: Any) -> Any:
        result = await self._connection(context).call_tool(name, arguments)
        parts = [_part(block) for block in result.content]
        text = "\n".join(part for part in parts if isinstance(part, str))
        if result.is_error:
            raise ToolError(text)
        if not parts:
            return result.structured_content or ""
        return text if all(isinstance(part, str) for part in parts) else parts


class _EpisodeTool(Tool):
    """A tool that runs in the episode's own session. Its function takes the episode's context first."""

    takes_context = True

    def bind(self, arguments: dict[str, Any], context: ToolContext) -> Callable[[], Any]:
        return functools.partial(self.function, context, **arguments)


def _described(tool: Any) -> dict[str, Any]:
    description = (tool.description or "").strip()
    return {"name": tool.name, "description": description, "parameters": compact(tool.input_schema)}


def _part(block: Any) -> str | dict[str, Any]:
    if block.type == "image":
        return {"type": "image_url", "image_url": {"url": f"data:{block.mime_type};base64,{block.data}"}}
    if block.type == "resource_link":
        return str(block.uri)
    return getattr(getattr(block, "resource", block), "text", f"[{block.type} content is not supported]")
