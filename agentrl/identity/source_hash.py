"""The hash of user code that release 0.1.0 recorded. Its runs can be compared by nothing else, so keep it as it is."""

import ast
import contextlib
import functools
import inspect
import re
from collections.abc import Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any

from agentrl.identity.function_reader import blocks_of, parsed
from agentrl.sampling import derive_seed

_INCIDENTAL = re.compile("timeout|concurrency|slots|url|key|headers")
"""Arguments that say where and how fast to work, not what to do."""
_TOOL = re.compile(r"(agentrl\.)?tool\b")


def source_hash(value: Any) -> int:
    return derive_seed(_outline(value))


def _outline(value: Any) -> Any:
    """The user's own code, without comments or layout, and the arguments given to agentrl's classes.

    The state of the user's objects is left out: it may change as a run goes, and must not prevent resuming.
    """
    match value:
        case list() | tuple():
            return [_outline(item) for item in value]
        case Mapping():
            return sorted((str(key), _outline(item)) for key, item in value.items())
        case functools.partial():
            return _outline([value.func, value.args, value.keywords])
        case None | str() | int() | float():
            return value
    is_code = isinstance(value, FunctionType | MethodType | BuiltinFunctionType | type)
    code = value if is_code else type(value)
    if not (code.__module__ or "").startswith("agentrl."):
        return _source(code)
    # Our own source is left out too, so that an upgrade does not lock a run out.
    arguments = {}
    for name, parameter in () if is_code else inspect.signature(code).parameters.items():
        if not _INCIDENTAL.search(name) and (given := getattr(value, name, parameter.default)) != parameter.default:
            arguments[name] = given
    return code.__name__, _outline(arguments)


def _source(code: Any) -> list[str]:
    """The text of a function or class, and of those in the same module that it names, directly or not."""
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
    if code.__name__ != "<lambda>" and (tree := parsed(code)):
        definition = tree.body[0]
        if isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            # What `@tool(...)` was given is outlined with the Tool, less its timeout.
            definition.decorator_list = [d for d in definition.decorator_list if not _TOOL.match(ast.unparse(d))]
            return ast.unparse(definition)
    if not isinstance(code, FunctionType):
        return code.__qualname__
    # Sets are left out, since their order differs from one process to the next.
    blocks = blocks_of(code.__code__)
    constants = [each for block in blocks for each in block.co_consts if not isinstance(each, CodeType | frozenset)]
    return repr([[(block.co_code, block.co_names) for block in blocks], constants])
