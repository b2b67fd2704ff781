"""The hash of user code that release 0.1.0 recorded. Its runs can be compared by nothing else, so keep it as it is."""

import ast
import contextlib
import functools
import inspect
import re
import textwrap
from collections.abc import Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any

from agentrl.identity.function_reader import blocks_of
from agentrl.sampling import derive_seed


def source_hash(value: Any) -> int:
    return derive_seed(_outline(value))


@functools.singledispatch
def _outline(value: Any) -> Any:
    """The user's own code, without comments or layout, and the arguments given to agentrl's classes.

    The state of the user's objects is left out: it may change as a run goes, and must not prevent resuming.
    """
    if value is None or isinstance(value, str | int | float):
        return value
    is_code = isinstance(value, FunctionType | MethodType | BuiltinFunctionType | type)
    code = value if is_code else type(value)
    if not (code.__module__ or "").startswith("agentrl."):
        return _source(code)
    # Our own source is left out too, so that an upgrade does not lock a run out.
    arguments = [] if is_code else list(inspect.signature(code).parameters.values())
    given = {a.name: getattr(value, a.name, a.default) for a in arguments if not any(s in a.name for s in _INCIDENTAL)}
    return code.__name__, _outline(
        {a.name: given[a.name] for a in arguments if given.get(a.name, a.default) != a.default}
    )


_INCIDENTAL = ("timeout", "concurrency", "slots", "url", "key", "headers")
"""Arguments that say where and how fast, not what."""
_TOOL = re.compile(r"(agentrl\.)?tool\b")


@_outline.register(list | tuple)
def _(value: list[Any] | tuple[Any, ...]) -> Any:
    return [_outline(item) for item in value]


@_outline.register(Mapping)
def _(value: Mapping[Any, Any]) -> Any:
    return sorted((str(key), _outline(item)) for key, item in value.items())


@_outline.register(functools.partial)
def _(value: functools.partial) -> Any:
    return _outline([value.func, value.args, value.keywords])


def _source(code: Any) -> list[str]:
    """With the functions and classes of the same module that it names, and that those name."""
    found = [inspect.unwrap(getattr(code, "__func__", code))]
    for each in found:
        for used in _named_by(each):
            if isinstance(used, FunctionType | type) and used.__module__ == each.__module__ and used not in found:
                found.append(used)
    return [_text(each) for each in found]


def _named_by(code: Any) -> list[Any]:
    if isinstance(code, type):
        methods = [member for member in vars(code).values() if isinstance(member, FunctionType)]
        return [*code.__bases__, *methods]
    if not isinstance(code, FunctionType):
        return []
    named = [code.__globals__.get(name) for block in blocks_of(code.__code__) for name in block.co_names]
    with contextlib.suppress(ValueError):  # a variable that has no value yet
        named += [cell.cell_contents for cell in code.__closure__ or ()]
    return named


def _text(code: Any) -> str:
    # The lines of a lambda hold whatever stands beside it, such as `steps=`.
    if code.__name__ != "<lambda>":
        with contextlib.suppress(OSError, TypeError, SyntaxError, AttributeError):  # typed at a prompt, or compiled
            definition: Any = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
            # What `@tool(...)` was given is outlined with the Tool, less its timeout.
            definition.decorator_list = [d for d in definition.decorator_list if not _TOOL.match(ast.unparse(d))]
            return ast.unparse(definition)
    if not isinstance(code, FunctionType):
        return code.__qualname__
    # Sets are left out, since their order differs from one process to the next.
    blocks = blocks_of(code.__code__)
    constants = [each for block in blocks for each in block.co_consts if not isinstance(each, CodeType | frozenset)]
    return repr([[(block.co_code, block.co_names) for block in blocks], constants])
