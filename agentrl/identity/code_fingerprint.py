"""Hashes of the user's code and of the values that it reads, one for each place, so that a change can be named."""

import argparse
import functools
import inspect
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import date, timedelta
from enum import Enum
from numbers import Number
from pathlib import Path
from types import (
    BuiltinMethodType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from agentrl.identity.function_reader import (
    FunctionReader,
    closure_of,
    is_incidental,
    is_installed,
    parsed,
    unrepeatable,
    without_secrets,
)
from agentrl.sampling import derive_seed
from agentrl.settings import Settings

_MOST_NAMED_ITEMS = 32
"""A longer collection gets one hash in all."""
_MAX_DEPTH = 40
_SPECIAL_METHODS = ("__init__", "__post_init__", "__call__", "__getitem__", "__contains__")
_FREE_SETTINGS = {name for name, spec in Settings.__dataclass_fields__.items() if spec.metadata["free"]}

_seen_changing: set[tuple[int, str]] = set()
"""The places that changed during an earlier run of this process, each with the hash of the code that it belongs to."""


def code_fingerprint(name: str, value: Any) -> dict[str, int]:
    """A hash for each place that `value` reaches, such as `reward > PENALTY`. State is left out."""
    walk = _Walk(name, value)
    return {place: found for place, found in walk.hashes.items() if (walk.code_hash, place) not in _seen_changing}


@contextmanager
def noticing_state(name: str, value: Any) -> Iterator[None]:
    """Record what changes within the block as state. Reading the code misses some, such as a list given to a helper."""
    before = _Walk(name, value)
    try:
        yield
    finally:
        with suppress(RuntimeError):  # a thread that the run has abandoned is changing a collection
            changed = before.hashes.items() ^ _Walk(name, value).hashes.items()
            _seen_changing.update((before.code_hash, place) for place, _ in changed)


class _Walk:
    """Hashes every place that can be reached from a value, into `hashes`."""

    def __init__(self, name: str, value: Any) -> None:
        self._readers: dict[FunctionType, FunctionReader] = {}
        self._texts: dict[FunctionType, list[str]] = {}
        self._files: set[str] = set()
        self._words = {"tools"}  # agentrl reads this attribute of an env
        self._state: set[str] = set()
        self._depth = 0
        # Code that is found late may read an attribute, or change a variable, that the walk has passed already.
        functions = -1
        while functions != len(self._readers):
            functions = len(self._readers)
            self.hashes: dict[str, int] = {}
            self._visited: dict[int, tuple[str, Any]] = {}
            self.hashes[name] = derive_seed(self._outline(name, value))
        self.code_hash = derive_seed(*self._texts.values())

    def _follow(self, place: str, slots: Mapping[str, Any]) -> list[str]:
        """Hash each slot that is neither state nor incidental, and name those."""
        followed = []
        for slot, value in slots.items():
            is_state = slot in self._state and not _is_users(value)
            if not (is_state or is_incidental(slot.strip(".[]"), value)):
                inner = place + slot if slot.startswith((".", "[")) else f"{place} > {slot}"
                self.hashes[inner] = derive_seed(self._outline(inner, value))
                followed.append(slot)
        return followed

    def _outline(self, place: str, value: Any) -> Any:
        """What stands for a value in the hash of its place. Its slots get hashes of their own."""
        match value:
            case Enum():
                return value.name, self._outline(place, value.value)
            case Path() | str() if _is_location(value):
                return Path(value).name if Path(value).suffix else ""
            case str():
                return without_secrets(value)
            case float() if 1e9 < value < 1e10 and not value.is_integer():
                return "a time"
            case Path() | None | Number() | np.generic() | bytes() | range() | date() | timedelta():
                return str(value)
            case re.Pattern():
                return value.pattern, value.flags
        if isinstance(value, np.ndarray) or ((torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor)):
            return str(value.shape), self._outline(place, value.reshape(-1)[: 2**16].tolist())
        if id(value) in self._visited:
            return self._visited[id(value)][0]
        if self._depth > _MAX_DEPTH:
            return None
        if not isinstance(value, tuple | frozenset):  # Python may or may not share equal ones
            self._visited[id(value)] = place, value  # holding it keeps its id from being used again
        self._depth += 1
        is_collection = isinstance(value, dict | MappingProxyType | list | tuple | set | frozenset)
        outline = self._collection(place, value) if is_collection else None
        if not is_collection or _is_users(value):
            outline = outline, self._object(place, value)
        self._depth -= 1
        return outline

    def _collection(self, place: str, value: Any) -> Any:
        if isinstance(value, set | frozenset):
            value = sorted(value, key=lambda item: re.sub("0x[0-9a-f]+", "", repr(item)))
        if len(value) <= _MOST_NAMED_ITEMS:
            return self._items(place, value)
        if len(value) > 1000:
            with suppress(TypeError, ValueError, RecursionError):  # the quick way, for plain data
                return json.dumps(value, sort_keys=True)
        outer = self.hashes
        self.hashes = {}
        outline = self._items(place, value)
        inner = sorted(self.hashes.items())
        self.hashes = outer
        return outline, inner

    def _items(self, place: str, collection: Any) -> Any:
        if not isinstance(collection, Mapping):
            return [self._outline(f"{place}[{index}]", item) for index, item in enumerate(list(collection))]
        # One dict often holds both the reward's settings and the run's, such as `steps`.
        unread = _FREE_SETTINGS - self._words
        slots = {
            f"[{key if isinstance(key, str) else self._outline(f'{place}.keys[{index}]', key)}]": item
            for index, (key, item) in enumerate(list(collection.items()))
            if key not in unread
        }
        return self._follow(place, dict(sorted(slots.items())))

    def _object(self, place: str, value: Any) -> Any:
        match value:
            case functools.partial():
                return self._follow(place, {".func": value.func, ".args": value.args, ".keywords": value.keywords})
            case MethodType():
                return self._outline(place, value.__func__), self._follow(place, {"self": value.__self__})
            case BuiltinMethodType():
                return value.__name__, self._follow(place, {"self": value.__self__})
            case staticmethod() | classmethod():
                return self._outline(place, value.__func__)
            case property():
                return self._outline(place, value.fget)
            case functools.cached_property():
                return self._outline(place, value.func)
            case FunctionType() if _is_users(value):
                return self._function(place, value)
            case ModuleType() if not _is_users(value):
                return None
            case ModuleType() | SimpleNamespace() | argparse.Namespace() | Settings():
                self._follow(place, {f".{name}": item for name, item in vars(value).items() if name in self._words})
                return None
        kind = value if isinstance(value, type) else type(value)
        if _is_users(value):
            self._follow(place, self._members(value, kind))
        elif not _is_ours(value) and (wrapped := inspect.getattr_static(value, "__wrapped__", None)):
            return self._outline(place, wrapped)  # what a library's decorator was given
        elif isinstance(value, FunctionType):  # a library's code is left out, so that upgrading it locks no run out
            self._follow(place, closure_of(value))
            return value.__name__
        if value is not kind:
            self._follow(place, _arguments(value))
        return kind.__name__

    def _function(self, place: str, function: FunctionType) -> list[str]:
        if function not in self._readers:
            file = function.__code__.co_filename
            if file not in self._files and (module := parsed(inspect.getmodule(function))):
                self._state.update(unrepeatable(module))
            self._files.add(file)
            reader = self._readers[function] = FunctionReader(function)
            self._texts[function] = [reader.text(), *reader.imported_code()]
            self._words |= reader.words()
            self._state.update(reader.changed_slots())
        self._follow(place, self._readers[function].variables())
        return self._texts[function]

    def _members(self, value: Any, kind: type) -> dict[str, Any]:
        """The methods of a class or an object, and the attributes that some code reads."""
        members: dict[str, Any] = {}
        for base in filter(_is_users, reversed(kind.__mro__)):
            # An overridden method may still run, through super().
            members |= {f"super.{name}": members[name] for name in vars(base) if callable(members.get(name))}
            members |= vars(base)
        if value is not kind:
            members |= getattr(value, "__dict__", {})
            slots = [name for name, member in members.items() if isinstance(member, MemberDescriptorType)]
            members |= {name: getattr(value, name, None) for name in slots}
        return {
            f".{name}": member
            for name, member in sorted(members.items())
            if name in _SPECIAL_METHODS or not name.startswith("__")
            if name in self._words or isinstance(member, FunctionType | staticmethod | classmethod) or _is_ours(member)
        }


def _arguments(value: Any) -> dict[str, Any]:
    """The constructor arguments that one of agentrl's objects, or a library's callable, keeps under their names."""
    kind = next(base for base in type(value).__mro__ if not _is_users(base))
    if not (kind.__module__.startswith("agentrl.") or (callable(value) and kind is not object)):
        return {}
    try:
        parameters = inspect.signature(kind).parameters.values()
    except (TypeError, ValueError):
        return {}
    arguments = {}
    for parameter in parameters:
        given = inspect.getattr_static(value, parameter.name, parameter.default)
        # An upgrade may change a default.
        is_default = type(given) is type(parameter.default) and repr(given) == repr(parameter.default)
        arguments[f".{parameter.name}"] = "the default" if is_default else given
    return arguments


def _is_location(value: Any) -> bool:
    """Whether it is an absolute path, which changes when a project moves."""
    path = Path(value)
    return path.is_absolute() and os.path.lexists(Path(*path.parts[:2]))  # unlike a command such as "/think"


def _is_ours(value: Any) -> bool:
    return callable(value) and type(value).__module__.startswith("agentrl.")


def _is_users(value: Any) -> bool:
    """Whether the user wrote this function, class or module, or this object's class."""
    if isinstance(value, FunctionType):
        file = value.__code__.co_filename
        return not (is_installed(file) or file.startswith("<frozen"))
    name = (value if isinstance(value, type) else type(value)).__module__
    module = value if isinstance(value, ModuleType) else sys.modules.get(name)
    if module is None:
        return True
    if location := vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), None):
        return not is_installed(location)
    return module.__name__ == "__main__"
