import dataclasses
import enum
import functools
import json
import subprocess
import sys
from typing import Annotated, Literal

import pydantic
import pytest

from agentrl.errors import ConfigError
from agentrl.tools import ToolContext, tool


class Color(enum.Enum):
    RED = "red"
    BLUE = "blue"


@dataclasses.dataclass
class Point:
    x: int
    title: str = ""


class Shape(pydantic.BaseModel):
    corners: list[Point]
    color: Color = Color.RED


class Tree(pydantic.BaseModel):
    children: list["Tree"] = []


def lookup(name: str, limit: int = 3) -> str:
    """Look up one employee.

    Names are exact.

    Args:
        name: Their full name,
            as on the badge.
        limit: How many.

    Returns:
        Their record.
    """


def many(
    a: float, b: list[str], c: dict[str, int], d: Literal["x", "y"], e: Color, f: int | str, g: bool | None = None
):
    """Take many kinds.

    Args:
        a: A.
        b: B.
        c: C.
        d: D.
        e: E.
        f: F.
        g: G.
    """


async def bare() -> int:
    """Take nothing."""


@pytest.mark.parametrize("function", [lookup, many, bare])
def test_schema_equals_that_of_transformers_in_content_and_order(function):
    from transformers.utils import get_json_schema

    assert json.dumps(tool(function).schema) == json.dumps(get_json_schema(function))


async def test_structured_arguments_arrive_as_their_types_and_the_schema_is_inlined(episode):
    seen = []

    def draw(shape: Shape, at: Point | None = None, size: Annotated[int, pydantic.Field(ge=1)] = 1):
        seen.append((shape, at, size))

    text = json.dumps(tool(draw).schema)
    assert "$ref" not in text
    assert '"title": {"type": "string"}' in text  # a field of that name stays
    assert '"title": "' not in text
    run = episode(draw)
    await run.call("draw", shape={"corners": [{"x": "1"}], "color": "blue"}, at={"x": 2})
    assert seen == [(Shape(corners=[Point(1)], color=Color.BLUE), Point(2), 1)]
    assert "size: Input should be greater" in await run.call("draw", shape={"corners": []}, size=0)


def test_a_recursive_type_keeps_a_schema_that_resolves():
    import jsonschema

    def grow(tree: Tree): ...

    validator = jsonschema.Draft202012Validator(tool(grow).schema["function"]["parameters"])
    assert validator.is_valid({"tree": {"children": [{"children": [{}]}]}})
    assert not validator.is_valid({"tree": {"children": [{"children": [3]}]}})


async def test_names_that_pydantic_reserves_are_ordinary_parameters(episode):
    def find(schema: str, _id: int, model_config: str = "c"):
        return f"{schema}{_id}{model_config}"

    assert await episode(find).call("find", schema="a", _id=1) == "a1c"


async def test_the_model_can_set_neither_the_context_nor_what_a_partial_fixed(episode):
    def read(path: str, root: str, context: ToolContext):
        return f"{root}/{path}/{context.task['id']}"

    fixed = tool(functools.partial(read, root="safe"))
    assert list(fixed.schema["function"]["parameters"]["properties"]) == ["path"]
    run = episode(fixed, task={"id": 7})
    assert await run.call("read", path="a") == "safe/a/7"
    assert (await run.call("read", path="a", root="other")).startswith("Error")
    assert (await run.call("read", path="a", context={})).startswith("Error")


def test_decorated_functions_and_methods_stay_callable():
    @tool(name="plus", timeout=1)
    def add(a: int, b: int) -> int:
        return a + b

    class Account:
        balance = 5

        @tool
        def after(self, cost: int) -> int:
            return self.balance - cost

    assert (add(1, b=2), add.name, Account().after(2)) == (3, "plus", 3)


def unhinted(a): ...
def starred(*values: int): ...
def opaque(file: subprocess.Popen): ...
def unknown(a: "Missing"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (unhinted, {}, "'a' of tool 'unhinted' needs a type hint"),
        (starred, {}, "named arguments"),
        (opaque, {}, "JSON cannot express"),
        (unknown, {}, "Missing"),
        (lambda: 1, {}, "cannot be a tool's name"),
        ("lookup", {}, "must be a function"),
        (lookup, {"timeout": float("nan")}, "timeout"),
        (lookup, {"concurrency": 0}, "concurrency"),
    ],
)
def test_an_unusable_tool_is_refused(function, options, message):
    with pytest.raises(ConfigError, match=message):
        tool(function, **options)


def test_importing_tools_and_envs_loads_nothing_heavy():
    heavy = {"torch", "transformers", "mcp", "gymnasium", "openenv", "reasoning_gym", "httpx"}
    code = f"import sys, agentrl.tools, agentrl.envs; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
