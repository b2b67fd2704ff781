"""Checking that a JSON schema can be enforced, and naming the part that cannot."""

import json
import random
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from agentrl.chat.value_schema import entries, referred_to
from agentrl.sampling import SchemaError

Schema = dict[str, Any]

MAX_CHARACTERS = 120_000
MAX_DEPTH = 64
"""Of objects and lists in the schema's own JSON."""
MAX_REFERRED_DEPTH = 1000
"""The same through references. llguidance follows them by recursion, and about 3,000 levels end the process."""
MAX_MEMBERS = 400
"""Of one object's properties, or one union's branches. With more, llguidance gives up in the middle of a reply."""
LARGEST_BOUND = 9 * 10**18
"""llguidance takes no bound beyond 64 bits."""
TRIAL_BYTES = 48
MAX_TRIALS = 300
"""The search for the part at fault compiles no more parts than this."""
FORMATS = ("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
"""Any other format is only a note to the reader, as the standard allows."""

# With free whitespace, a weak model would write nothing else.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ONE = ("items", "additionalProperties", "additionalItems", "not", "if", "then", "else", "contains", "propertyNames")
_SEVERAL = ("properties", "patternProperties", "prefixItems", "anyOf", "oneOf", "allOf")
_DEFINITIONS = ("$defs", "definitions")
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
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


def _is_deeper(value: Any, levels: int) -> bool:
    return levels < 0 or any(_is_deeper(item, levels - 1) for item in entries(value).values())


def _parts(schema: Schema, groups: tuple[str, ...] = _SEVERAL) -> Iterator[tuple[str, Schema]]:
    """The schemas directly within a schema, each with its path."""
    found = [(keyword, schema.get(keyword)) for keyword in _ONE]
    found += [(f"{keyword}/{key}", part) for keyword in groups for key, part in entries(schema.get(keyword)).items()]
    return ((path, part) for path, part in found if isinstance(part, dict))


@lru_cache(1024)
def _prepared(text: str) -> tuple[Schema, str]:
    schema = json.loads(text)
    parts = list(_all_parts("#", schema))
    if excess := _excess(parts, schema):
        return schema, excess
    for _, part in parts:
        _simplify(part)
    problem = _problem(schema, schema)
    return schema, problem and _located(schema, problem)


def _all_parts(path: str, schema: Schema) -> Iterator[tuple[str, Schema]]:
    yield path, schema
    for step, part in _parts(schema, _SEVERAL + _DEFINITIONS):
        yield from _all_parts(f"{path}/{step}", part)


def _excess(parts: list[tuple[str, Schema]], root: Schema) -> str:
    """The path of a part that is past a limit, and which limit. Nothing if there is none."""
    for path, part in parts:
        for keyword in ("properties", "required", "anyOf", "oneOf"):
            if len(entries(part.get(keyword))) > MAX_MEMBERS:
                return f"{path:.300}: `{keyword}` has more than {MAX_MEMBERS} entries"
    # A chain passes through each target at most once, so none is deeper than all of them together.
    depth = 0
    for reference in dict.fromkeys(name for name, _ in _references(root)):
        target = referred_to(reference, root)
        # One that is no path, such as an anchor, could lead anywhere.
        depth += MAX_DEPTH if target is None else max((level for _, level in _references(target)), default=0)
        if depth > MAX_REFERRED_DEPTH:
            return f"{reference:.300}: the references up to here can nest more than {MAX_REFERRED_DEPTH:,} levels deep"
    return ""


def _references(value: Any, level: int = 1) -> Iterator[tuple[str, int]]:
    """Each `$ref` within a value, and how deep it lies."""
    for key, item in entries(value).items():
        if key == "$ref" and isinstance(item, str):
            yield item, level
        else:
            yield from _references(item, level + 1)


def _simplify(schema: Schema) -> None:
    """Reword what llguidance would refuse. Whatever fits the result also fits the original."""
    if schema.get("format") not in FORMATS:
        schema.pop("format", None)
    for keyword, value in _ASKS_NOTHING.items():
        if schema.get(keyword) == value:
            del schema[keyword]
    for keyword, sign in _BOUNDS.items():
        if isinstance(bound := schema.get(keyword), int | float) and sign * bound > LARGEST_BOUND:
            schema[keyword] = sign * LARGEST_BOUND
    # pydantic's tagged union. A tag that has a default is optional, which makes the branches overlap.
    tag = entries(schema.get("discriminator")).get("propertyName")
    if isinstance(tag, str) and "oneOf" in schema and not schema.keys() & {"anyOf", "required"}:
        schema |= {"anyOf": schema.pop("oneOf"), "required": [tag]}


def _problem(part: Schema, root: Schema) -> str:
    """Why a part cannot be enforced. Some limits are met only within a value, so the start of one is written too."""
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(LLTokenizer("byte"), "start: " + json_rule(part, root), log_level=0, limits=limits)
    choose = random.Random(0).choice
    for _ in range(TRIAL_BYTES):
        allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()) if bias]
        if matcher.is_stopped():
            break
        matcher.consume_token(choose(allowed))
    return reason(matcher.get_error())


def reason(error: str) -> str:
    """One of llguidance's errors, without the grammar that it quotes."""
    error = re.split(r"\n *\d+ \| |\n<non-verbose", error)[0]
    error = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\. Enable 'coerce_one_of.*", "", error)
    return " ".join(error.split())[:300].replace("NoExtensionBias", "no value fits it")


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
