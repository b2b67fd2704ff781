"""Checking that a JSON schema can be enforced, and naming the part that cannot."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from agentrl.sampling import SchemaError

Schema = dict[str, Any]

MAX_CHARACTERS = 120_000
MAX_DEPTH = 64
"""Of objects and lists in the schema's own JSON."""
MAX_TRIALS = 300
"""The search for the part at fault compiles no more parts than this."""
FORMATS = ("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
"""Any other format is only a note to the reader, as the standard allows."""

# With free whitespace, a weak model would write nothing else.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ONE = ("items", "additionalProperties", "additionalItems", "not", "if", "then", "else", "contains", "propertyNames")
_SEVERAL = ("properties", "patternProperties", "prefixItems", "anyOf", "oneOf", "allOf")
_DEFINITIONS = ("$defs", "definitions")
_ASKS_NOTHING = {"uniqueItems": False, "propertyNames": {"type": "string"}}


def enforceable(schema: Any, name: str) -> Schema:
    """A copy of the schema that llguidance compiles. It is shared, so do not change it. `name` starts an error."""
    try:
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False)
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise SchemaError(f"{name} is not JSON: {error}") from error
    if len(text) > MAX_CHARACTERS:
        raise SchemaError(f"{name} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
    if _is_deeper(schema, MAX_DEPTH):
        raise SchemaError(f"{name} is nested more than {MAX_DEPTH} levels deep")
    prepared, problem = _prepared(text)
    if problem:
        raise SchemaError(f"{name} cannot be enforced at {problem}")
    return prepared


def json_rule(part: Schema, root: Schema) -> str:
    """The grammar of JSON that fits a schema, or a part of one."""
    if part is not root and '"$ref"' in json.dumps(part):
        whole = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
        text = json.dumps(part | {"$defs": {"root": whole}})
        part = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
    return "%json " + json.dumps(part | {"x-guidance": _SPACING}, ensure_ascii=False)


def referred_to(reference: Any, root: Schema) -> Any:
    """What a `$ref` points to, or None if that is not a path in this schema."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        found = _entries(found).get(step.replace("~1", "/").replace("~0", "~"))
    return found


def _entries(value: Any) -> dict[str, Any]:
    if isinstance(value, list):
        return {str(index): item for index, item in enumerate(value)}
    return value if isinstance(value, dict) else {}


def _is_deeper(value: Any, levels: int) -> bool:
    return levels < 0 or any(_is_deeper(item, levels - 1) for item in _entries(value).values())


def _parts(schema: Schema, groups: tuple[str, ...] = _SEVERAL) -> Iterator[tuple[str, Schema]]:
    """The schemas directly within a schema, each with its path."""
    found = [(keyword, schema.get(keyword)) for keyword in _ONE]
    found += [(f"{keyword}/{key}", part) for keyword in groups for key, part in _entries(schema.get(keyword)).items()]
    return ((path, part) for path, part in found if isinstance(part, dict))


@lru_cache(1024)
def _prepared(text: str) -> tuple[Schema, str]:
    schema = json.loads(text)
    _drop_notes(schema)
    problem = _problem(schema, schema)
    return schema, problem and _located(schema, problem)


def _drop_notes(schema: Schema) -> None:
    """Remove what restricts nothing, but would be refused."""
    if schema.get("format") not in FORMATS:
        schema.pop("format", None)
    for keyword, value in _ASKS_NOTHING.items():
        if schema.get(keyword) == value:
            del schema[keyword]
    for _, part in _parts(schema, _SEVERAL + _DEFINITIONS):
        _drop_notes(part)


def _problem(part: Schema, root: Schema) -> str:
    from llguidance import LLMatcher

    return reason(LLMatcher.validate_grammar("start: " + json_rule(part, root)))


def reason(error: str) -> str:
    """One of llguidance's errors, without the grammar that it quotes."""
    error = re.split(r"\n *\d+ \| |\n<non-verbose", error)[0]
    error = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\. Enable 'coerce_one_of.*", "", error)
    return " ".join(error.split())[:300]


def _located(root: Schema, problem: str) -> str:
    """Go down into whichever part fails by itself for a like reason. Returns the last one's path and the reason."""
    tried = {id(root)}
    path = "#"
    waiting = _next_down(path, root, root)
    while waiting and len(tried) < MAX_TRIALS:
        place, part = waiting.pop(0)
        if id(part) not in tried:
            tried.add(id(part))
            own = _problem(part, root).replace("/$defs/root", "")
            if own.split()[:1] == problem.split()[:1]:
                path = place
                problem = own
                waiting = _next_down(path, part, root)
    return f"{path:.300}: {problem}"


def _next_down(path: str, schema: Schema, root: Schema) -> list[tuple[str, Schema]]:
    found = [(f"{path}/{step}", part) for step, part in _parts(schema)]
    target = referred_to(schema.get("$ref"), root)
    return [*found, (schema["$ref"], target)] if isinstance(target, dict) else found
