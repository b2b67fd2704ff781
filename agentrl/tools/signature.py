"""A function's hints and docstring, as a JSON schema for the model and a validator for what it sends."""

import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Self, get_args, get_type_hints

import docstring_parser
import pydantic
from pydantic.json_schema import GenerateJsonSchema

from agentrl.errors import ConfigError
from agentrl.tools.context import ToolContext


@dataclass(frozen=True, kw_only=True)
class Signature:
    description: str
    parameters: dict[str, Any]
    """The JSON schema of the arguments."""
    returns: dict[str, Any] | None
    model: type[pydantic.BaseModel]
    context_names: tuple[str, ...]

    @classmethod
    def of(cls, function: Callable[..., Any], name: str) -> Self:
        source = _described_by(function)
        doc = docstring_parser.parse(inspect.getdoc(source) or "")
        described = {param.arg_name: " ".join((param.description or "").split()) for param in doc.params}
        try:
            hints = get_type_hints(source, include_extras=True)
        except (NameError, TypeError) as error:
            raise ConfigError(f"the type hints of tool {name!r} cannot be read: {error}") from error

        fields: dict[str, Any] = {}
        context_names = []
        for key, parameter in open_parameters(function).items():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise ConfigError(f"tool {name!r} is called with named arguments, so it cannot take {parameter}")
            if key not in hints:
                raise ConfigError(f"parameter {key!r} of tool {name!r} needs a type hint, such as `{key}: str`")
            if ToolContext in (hints[key], *get_args(hints[key])):
                context_names.append(key)
                continue
            # Aliases let a parameter take a name that pydantic reserves, such as `schema` or `_id`.
            about: dict[str, Any] = {"description": described[key]} if described.get(key) else {}
            hint = Annotated[hints[key], pydantic.Field(alias=key, **about)]  # type: ignore[valid-type]
            fields[f"p{len(fields)}"] = (hint, ... if parameter.default is parameter.empty else parameter.default)
        try:
            config = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)
            model = pydantic.create_model(name, __config__=config, **fields)
            parameters = compact(model.model_json_schema(schema_generator=_WithoutDefaults))
        except pydantic.PydanticUserError as error:
            reason = error.message.split(". ")[0]
            raise ConfigError(f"tool {name!r} has a parameter that JSON cannot express: {reason}") from error
        del parameters["additionalProperties"]
        return cls(
            description=(doc.description or "").strip(),
            parameters=parameters,
            returns=_returns(hints, doc),
            model=model,
            context_names=tuple(context_names),
        )

    def bind(self, arguments: dict[str, Any], context: ToolContext) -> dict[str, Any]:
        """The function's keyword arguments. Raises `pydantic.ValidationError`."""
        checked = self.model.model_validate_json(json.dumps(arguments))
        keywords = {str(field.alias): getattr(checked, key) for key, field in self.model.model_fields.items()}
        return keywords | dict.fromkeys(self.context_names, context)


def compact(schema: dict[str, Any]) -> dict[str, Any]:
    """The same schema as transformers would write it: no titles or references, and `nullable` for an optional.

    Every token of a schema is in every prompt, and chat templates do not follow `$ref`.
    """
    definitions = {f"#/$defs/{name}": value for name, value in schema.get("$defs", {}).items()}
    recursive: set[str] = set()

    def visit(node: Any, inside: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [visit(item, inside) for item in node]
        if not isinstance(node, dict):
            return node
        if (reference := node.get("$ref")) in inside:
            recursive.add(reference)
        elif reference in definitions:
            rest = {key: value for key, value in node.items() if key != "$ref"}
            return visit(definitions[reference] | rest, (*inside, reference))
        out = {key: value for key, value in node.items() if key not in ("title", "$defs", "discriminator")}
        for key in out.keys() & {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"}:
            out[key] = visit(out[key], inside)
        if "properties" in out:
            out["properties"] = {key: visit(value, inside) for key, value in out["properties"].items()}
        return _shortened(out)

    result = visit(schema, ())
    if recursive:
        result["$defs"] = {
            ref.removeprefix("#/$defs/"): visit(value, (*definitions,)) for ref, value in definitions.items()
        }
    return result


def _shortened(node: dict[str, Any]) -> dict[str, Any]:
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if node.get("items") == {}:
        del node["items"]
    if node.get("additionalProperties") is True:
        del node["additionalProperties"]
    if "anyOf" in node:
        options = node.pop("anyOf")
        others = [option for option in options if option != {"type": "null"}]
        if len(others) == 1:
            node = others[0] | node
        elif all(isinstance(option, dict) and list(option) == ["type"] for option in others):
            node["type"] = sorted(str(option["type"]) for option in others)
        else:
            node["anyOf"] = others
        if len(others) < len(options):
            node["nullable"] = True
    # Templates print keys in order, and models were trained on this one.
    return dict(sorted(node.items(), key=lambda item: {"type": -1, "description": 1}.get(item[0], 0)))


class _WithoutDefaults(GenerateJsonSchema):
    def default_schema(self, schema: Any) -> Any:
        return self.generate_inner(schema["schema"])


def _returns(hints: dict[str, Any], doc: docstring_parser.Docstring) -> dict[str, Any] | None:
    """Some templates print the result's type, so simple ones are given as transformers gives them."""
    kind = {str: "string", int: "integer", float: "number", bool: "boolean"}.get(hints.get("return"))  # type: ignore[arg-type]
    if kind is None:
        return None
    about = doc.returns and doc.returns.description
    return {"type": kind, "description": about} if about else {"type": kind}


def _described_by(function: Any) -> Any:
    """The function that holds the hints and docstring of a partial or a callable object."""
    if isinstance(function, functools.partial):
        return _described_by(function.func)
    return function if inspect.isroutine(function) else function.__call__


def open_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Without a method's `self`, and without what a partial fixed: the model must not override that."""
    fixed = function.keywords if isinstance(function, functools.partial) else {}
    parameters = inspect.signature(function).parameters
    return {key: parameter for key, parameter in parameters.items() if key != "self" and key not in fixed}
