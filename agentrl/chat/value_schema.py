"""Give a type to an argument that was written as bare text, by the tool's schema. With no type there, it is text."""

import json
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from agentrl.chat.cursor import Unreadable
from agentrl.chat.literals import PYTHON, literal_value
from agentrl.chat.syntax import Notation

_KINDS = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_IMPLIED = {"properties": "object", "items": "array", "prefixItems": "array"}


def kind_of(value: Any) -> str:
    return _KINDS[type(value)]


def referred_to(reference: Any, root: Any) -> Any:
    """What a `$ref` points to, or None if that is not a path in this schema."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        found = entries(found).get(step.replace("~1", "/").replace("~0", "~"))
    return found


def entries(value: Any) -> dict[str, Any]:
    """The members of an object, or the items of a list by their place."""
    if isinstance(value, list):
        return {str(index): item for index, item in enumerate(value)}
    return value if isinstance(value, dict) else {}


class ValueSchema:
    """What one value may be: any of several JSON schemas, within the `root` schema that their `$ref`s point into."""

    def __init__(self, schemas: Iterable[Any], root: Any) -> None:
        self._root = root
        self._choices: list[dict[str, Any]] = []
        waiting = list(schemas)
        seen = set()
        while waiting:
            schema = waiting.pop()
            if isinstance(schema, dict) and id(schema) not in seen:
                seen.add(id(schema))
                self._choices.append(schema)
                waiting.append(referred_to(schema.get("$ref"), root))
                waiting += [part for key in ("anyOf", "oneOf", "allOf") for part in _listed(schema.get(key))]

    @cached_property
    def kinds(self) -> set[str]:
        """The JSON types that it allows. Empty if it does not say."""
        return {kind for choice in self._choices for kind in _kinds(choice)}

    @cached_property
    def keys(self) -> set[str]:
        return {key for choice in self._choices for key in _mapping(choice.get("properties"))}

    def member(self, key: str) -> "ValueSchema":
        declared = (_mapping(choice.get("properties")).get(key) for choice in self._choices)
        others = (choice.get("additionalProperties") for choice in self._choices)
        return ValueSchema(declared if key in self.keys else others, self._root)

    def item(self, position: int) -> "ValueSchema":
        items = (_listed(c.get("prefixItems"))[position : position + 1] or [c.get("items")] for c in self._choices)
        return ValueSchema((item for (item,) in items), self._root)

    def is_string(self, start: str) -> bool:
        """Whether a text that begins like this is sure to be read as a string."""
        others = self.kinds - {"string"}
        if others and "string" not in self.kinds:
            return False
        return not others or (others == {"null"} and len(start) > len("null"))

    def typed(self, text: str, notation: Notation = PYTHON) -> Any:
        """The value of `text`. One that fits no type stays as written, so that the tool can say what is wrong."""
        if self.is_string(text) or any(text in _members(choice) for choice in self._choices):
            return text
        with suppress(Unreadable):
            value = literal_value(text, notation)
            if "string" not in self.kinds:
                return text if isinstance(value, str) else value
            # A template would not write the number 1000 as 1e3, so that is the string.
            is_usual = isinstance(value, list | dict) or text in (json.dumps(value), str(value))
            takes_any_text = any("string" in _kinds(choice) and not _members(choice) for choice in self._choices)
            if (is_usual or not takes_any_text) and not isinstance(value, str) and self._fits(value):
                return value
        return text

    def _fits(self, value: Any) -> bool:
        kind = kind_of(value)
        if self.kinds and kind not in self.kinds and not (kind == "integer" and "number" in self.kinds):
            return False
        return not isinstance(value, list) or all(self.item(at)._fits(item) for at, item in enumerate(value))


def _kinds(schema: dict[str, Any]) -> list[str]:
    declared = [kind for kind in _listed(schema.get("type")) or [schema.get("type")] if kind in _KINDS.values()]
    implied = [kind for key, kind in _IMPLIED.items() if key in schema]
    kinds = declared or [kind_of(member) for member in _members(schema)] or implied
    return [*kinds, "null"] if kinds and schema.get("nullable") else kinds


def _members(schema: dict[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else _listed(schema.get("enum"))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
