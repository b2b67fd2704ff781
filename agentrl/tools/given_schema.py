"""A JSON schema that a tool was given, in place of one made from its hints, and the checks of a call against it."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from agentrl.errors import ConfigError
from agentrl.messages import ToolSchema
from agentrl.tools.context import ToolContext
from agentrl.tools.signature import open_parameters

_MORE_PROPERTIES = {"patternProperties", "allOf", "anyOf", "oneOf", "$ref"}
"""Keywords with which a schema can allow names that its `properties` do not list."""


class InvalidArguments(ValueError):
    """A call does not fit its tool's schema."""


@dataclass(frozen=True, kw_only=True)
class GivenSchema:
    schema: ToolSchema
    context_names: tuple[str, ...]
    hidden_names: frozenset[str]
    """The function's parameters that the model may not set: its context, and what a partial fixed."""

    @classmethod
    def of(cls, function: Callable[..., Any], schema: Any, name: str | None) -> Self:
        described = _described(schema, name)
        parameters = open_parameters(function)
        # Other hints are not evaluated, since nothing needs them, and a library's may not resolve.
        context_names = tuple(key for key, each in parameters.items() if "ToolContext" in str(each.annotation))
        fixed = function.keywords if isinstance(function, functools.partial) else {}
        hidden = frozenset([*context_names, *fixed])
        takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        for key in (described.get("parameters") or {}).get("required") or ():
            if key in hidden or not (takes_any or key in parameters):
                raise ConfigError(f"the schema of {described['name']!r} requires {key!r}, which its function lacks")
        if described.get("strict"):
            _validator(json.dumps(described.get("parameters") or {}))
        return cls(schema={"type": "function", "function": described}, context_names=context_names, hidden_names=hidden)

    def bind(self, arguments: dict[str, Any], context: ToolContext) -> dict[str, Any]:
        """The function's keyword arguments. Raises `InvalidArguments`."""
        described = self.schema["function"]
        parameters = described.get("parameters") or {"properties": {}}
        faults = [f"{key}: Field required" for key in parameters.get("required") or () if key not in arguments]
        faults += [f"{key}: Extra inputs are not permitted" for key in arguments if not self._takes(key, parameters)]
        if described.get("strict") and not faults:
            errors = _validator(json.dumps(parameters)).iter_errors(arguments)
            faults = [f"{error.json_path.removeprefix('$.')}: {error.message}" for error in errors]
        if faults:
            raise InvalidArguments("; ".join(faults))
        return arguments | dict.fromkeys(self.context_names, context)

    def _takes(self, key: str, parameters: dict[str, Any]) -> bool:
        """A schema that lists its properties allows no others, unless it says so. The function may have more."""
        if key in self.hidden_names:
            return False
        if key in (parameters.get("properties") or ()) or parameters.keys() & _MORE_PROPERTIES:
            return True
        return parameters.get("additionalProperties", "properties" not in parameters) is not False


def _described(schema: Any, name: str | None) -> dict[str, Any]:
    """A checked copy of the part of a schema that describes the function."""
    try:
        given = json.loads(json.dumps(schema, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"a tool's schema must be JSON: {error}") from error
    described = given.get("function", given) if isinstance(given, dict) else None
    if not (isinstance(described, dict) and isinstance(described.get("name"), str)) or "input_schema" in described:
        raise ConfigError(
            'a tool\'s schema must be {"type": "function", "function": {"name": ..., "parameters": ...}}, or the '
            f"inner part of that; got {schema!r:.80}"
        )
    parameters = described.get("parameters") or {}
    required = isinstance(parameters, dict) and (parameters.get("required") or [])
    is_listed = isinstance(required, list) and all(isinstance(key, str) for key in required)
    if not (is_listed and isinstance(parameters.get("properties") or {}, dict)):
        raise ConfigError(f"the parameters of the tool {described['name']!r:.80} are not a JSON schema")
    described.pop("type", None)  # the Responses API has it at this level
    return described | {"name": name or described["name"]}


@functools.lru_cache(maxsize=1024)
def _validator(text: str) -> Any:
    """Cached, since an env may make its tools anew in every turn."""
    import jsonschema
    import referencing

    schema = json.loads(text)
    kind = jsonschema.validators.validator_for(schema)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ConfigError(f"a strict tool needs a valid JSON schema: {error.json_path}: {error.message}") from error
    return kind(schema, registry=referencing.Registry())  # with no registry, it would fetch a `$ref` that is a URL
