"""What must stay the same for a command to resume a run."""

import ast
import contextlib
import functools
import inspect
import re
import textwrap
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any

from agentrl.recipe import Recipe
from agentrl.sampling import derive_seed
from agentrl.settings import Settings
from agentrl.tasks import TaskSet

_TRAINING_FUNCTIONS = ("advantage", "loss", "keep_group", "replay_sampler", "backend")


def identity(command: str, recipe: Recipe, tasks: TaskSet | None, data: TaskSet | None = None) -> dict[str, Any]:
    folder, sources = Path(recipe.model), tasks.sources if tasks else []
    chat = [recipe.chat_template, recipe.template_kwargs, recipe.response_format, recipe.processor_kwargs]
    return {
        "command": command,
        "model": str(folder.resolve()) if folder.is_dir() else recipe.model,
        **{spec.name: getattr(recipe, spec.name) for spec in fields(Settings) if not spec.metadata["free"]},
        "tasks": {"hash": tasks and tasks.fingerprint()},
        "agent": {"hash": derive_seed(_outline([source.agent or recipe.agent for source in sources]))},
        "reward": {"hash": derive_seed(_outline([source.reward or recipe.reward for source in sources]))},
        "data": {"hash": data and data.fingerprint()},
        **{name: {"hash": derive_seed(_outline(getattr(recipe, name)))} for name in _TRAINING_FUNCTIONS},
        "chat format": {"hash": derive_seed(_outline(chat))},
    }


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
    named = [code.__globals__.get(name) for block in _blocks(code.__code__) for name in block.co_names]
    with contextlib.suppress(ValueError):  # a variable that has no value yet
        named += [cell.cell_contents for cell in code.__closure__ or ()]
    return named


def _blocks(code: CodeType) -> list[CodeType]:
    return [code, *(block for inner in code.co_consts if isinstance(inner, CodeType) for block in _blocks(inner))]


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
    blocks = _blocks(code.__code__)
    constants = [each for block in blocks for each in block.co_consts if not isinstance(each, CodeType | frozenset)]
    return repr([[(block.co_code, block.co_names) for block in blocks], constants])
