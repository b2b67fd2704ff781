"""The forms in which requests declare tools."""

import re
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel, Field

from agentrl.server.apis.base import Json, Shape
from agentrl.server.errors import ApiError
from agentrl.server.toolset import ClientTool

_HOSTED = re.compile(
    "web_search|web_fetch|file_search|code_interpreter|code_execution|image_generation|mcp|tool_search|"
    "programmatic_tool_calling|advisor|clock"
)
"""How the types begin of the tools that a provider runs itself. The rest of a type is a date or a version."""
TOOL_HINTS = ("cache_control", "defer_loading", "allowed_callers")


class Function(Shape):
    HINTS = (*TOOL_HINTS, "output_schema", "eager_input_streaming", "input_examples", "async")
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def client_tool(self) -> ClientTool:
        return ClientTool(name=self.name, description=self.description, parameters=self.parameters, strict=self.strict)


class TextGrammar(BaseModel):
    syntax: str
    definition: str


class TextFormat(BaseModel):
    """Chat Completions has the grammar in a field of its own, and Responses has it right here."""

    type: Literal["text", "grammar"]
    grammar: TextGrammar | None = None
    syntax: str | None = None
    definition: str | None = None


class Custom(Shape):
    """A tool that takes free text. Its grammar is shown to the model, and is not enforced."""

    HINTS = (*TOOL_HINTS, "async")
    name: str = Field(min_length=1)
    description: str | None = None
    format: TextFormat | None = None

    def client_tool(self) -> ClientTool:
        rules = None
        if self.format and self.format.type == "grammar":
            grammar = self.format.grammar or self.format
            rules = f"`input` follows this {grammar.syntax} grammar:\n{grammar.definition}"
        return ClientTool(name=self.name, description=paragraphs(self.description, rules), takes_text=True)


class BuiltInTool(BaseModel):
    """A tool that a provider's own models know by its type alone."""

    type: str

    @property
    def hosted_kind(self) -> str:
        """A hosted tool is left out. One that the client runs is refused, since the agent could not act without it."""
        if not (kind := _HOSTED.match(self.type)):
            raise ApiError.unsupported(
                f"the built-in tool {self.type!r:.80}", "declare it as a function", param="tools"
            )
        return kind[0]


def hosted_kinds(tools: Iterable[object]) -> list[str]:
    return [tool.hosted_kind for tool in tools if isinstance(tool, BuiltInTool)]


def type_of(value: Any, known: Iterable[str], default: str) -> str:
    """The tag that picks a tool's form: its type if that is `known`, and otherwise "built-in"."""
    kind = (value.get("type") or default) if isinstance(value, dict) else default
    return kind if kind in known else "built-in"


def paragraphs(*texts: str | None) -> str | None:
    return "\n\n".join(filter(None, texts)) or None
