"""Tools: what the model is told about each, how it is run, and its limits."""

import asyncio
import functools
import inspect
import math
import re
import types
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, overload, runtime_checkable

from agentrl.errors import ConfigError
from agentrl.messages import ToolSchema
from agentrl.tools.context import ToolContext
from agentrl.tools.given_schema import GivenSchema
from agentrl.tools.signature import Signature

TIMEOUT = 30.0
MAX_OUTPUT = 8_000


class ToolError(Exception):
    """Raise it in a tool to give the model exactly this message as an error reply."""


class Slots:
    """A limit on calls at once. A semaphore belongs to one event loop, so each loop gets its own while it is in use."""

    def __init__(self, count: int | None) -> None:
        self.count = count
        self._semaphores = weakref.WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore]()

    def __reduce__(self) -> tuple[Any, ...]:
        return Slots, (self.count,)

    def take(self) -> AbstractAsyncContextManager[None]:
        if self.count is None:
            return nullcontext()
        return self._semaphores.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(self.count))


@dataclass(frozen=True, kw_only=True, eq=False)
class Tool:
    """Made by `tool`. Calling it calls the function directly, with no checks or limits."""

    function: Callable[..., Any]
    schema: ToolSchema
    timeout: float = TIMEOUT
    own_timeout: bool = False
    """The function applies `timeout` itself, so that starting a server or a sandbox does not count against it."""
    max_output: int = MAX_OUTPUT
    slots: Slots = field(default_factory=lambda: Slots(None))
    signature: Signature | GivenSchema | None = None
    """What checks a call. With None, the function gets the arguments as they came."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w.-]{1,128}", self.name):
            raise ConfigError(f"{self.name!r} cannot be a tool's name; give it one with tool(function, name=...)")
        if not (isinstance(self.timeout, int | float) and 0 < self.timeout < math.inf):
            raise ConfigError(f"the timeout of tool {self.name!r} must be seconds above 0, not {self.timeout}")
        if self.max_output < 1 or (self.slots.count is not None and self.slots.count < 1):
            raise ConfigError(f"max_output and concurrency of tool {self.name!r} must be at least 1")

    @property
    def name(self) -> str:
        return self.schema["function"]["name"]

    @property
    def takes_context(self) -> bool:
        return bool(self.signature and self.signature.context_names)

    def bind(self, arguments: dict[str, Any], context: ToolContext) -> Callable[[], Any]:
        """The call, ready to run. Raises `pydantic.ValidationError` or `InvalidArguments`."""
        if self.signature:
            arguments = self.signature.bind(arguments, context)
        return functools.partial(self.function, **arguments)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "Tool":
        """`@tool` on a method binds as the method would."""
        if instance is None or "self" not in inspect.signature(self.function).parameters:
            return self
        return replace(self, function=types.MethodType(self.function, instance))


@runtime_checkable
class ToolSource(Protocol):
    """Tools that are known only after connecting, such as an MCP server's."""

    async def list_tools(self) -> list[Tool]: ...

    async def aclose(self) -> None: ...


@overload
def tool(
    function: Callable[..., Any],
    *,
    schema: ToolSchema | None = ...,
    name: str | None = ...,
    timeout: float = ...,
    max_output: int = ...,
    concurrency: int | None = ...,
) -> Tool: ...
@overload
def tool(
    *,
    schema: ToolSchema | None = ...,
    name: str | None = ...,
    timeout: float = ...,
    max_output: int = ...,
    concurrency: int | None = ...,
) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    function: Callable[..., Any] | None = None,
    *,
    schema: ToolSchema | None = None,
    name: str | None = None,
    timeout: float = TIMEOUT,
    max_output: int = MAX_OUTPUT,
    concurrency: int | None = None,
) -> Any:
    """Make a tool of a function, sync or async.

    Args:
        schema: What the model is told, in OpenAI's form. By default it is made from the hints and the docstring.
        timeout: Seconds for one call, not counting the wait for a slot.
        max_output: Characters of a result that the model reads; the middle of a longer one is cut out.
        concurrency: Calls at once, over all the episodes of a worker.
    """
    if function is None:
        return functools.partial(
            tool, schema=schema, name=name, timeout=timeout, max_output=max_output, concurrency=concurrency
        )
    if isinstance(function, Tool):
        if schema is None:
            name = name or function.name
            schema = function.schema if isinstance(function.signature, GivenSchema) else None
        function = function.function
    if isinstance(function, dict):
        raise ConfigError(f"a tool must be a function; give a schema with tool(function, schema=...): {function!r:.80}")
    if not callable(function) or inspect.isclass(function):
        raise ConfigError(f"a tool must be a function with type hints, not {function!r}")
    limits: dict[str, Any] = {"timeout": timeout, "max_output": max_output, "slots": Slots(concurrency)}
    if schema is not None:
        given = GivenSchema.of(function, schema, name)
        return Tool(function=function, schema=given.schema, signature=given, **limits)
    name = name or getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    signature = _signature(function, name)
    described = {"name": name, "description": signature.description, "parameters": signature.parameters}
    if signature.returns:
        described["return"] = signature.returns
    return Tool(function=function, schema={"type": "function", "function": described}, signature=signature, **limits)


def as_tools(items: Iterable[Any]) -> list[Tool]:
    """Plain functions become tools, and names are checked for clashes."""
    tools = [item if isinstance(item, Tool) else tool(item) for item in items]
    names = [each.name for each in tools]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ConfigError(f"two tools are named {twice!r}; rename one with tool(function, name=...)")
    return tools


_signatures = weakref.WeakKeyDictionary[Any, Signature]()


def _signature(function: Callable[..., Any], name: str) -> Signature:
    """The function's signature, cached because every episode binds an env's methods anew."""
    key = getattr(function, "__func__", function)
    try:
        known = _signatures.get(key)
    except TypeError:  # a callable object that has no hash
        return Signature.of(function, name)
    return known or _signatures.setdefault(key, Signature.of(function, name))
