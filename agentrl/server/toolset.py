"""A request's tools as the model sees them: every one is a function with a plain name.

A tool in a namespace gets the namespace in front of its name. A custom tool, which takes free text, becomes a function
with one string parameter.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from agentrl.chat.normalise import arguments_of
from agentrl.messages import ToolSchema
from agentrl.server.errors import ApiError

DEFAULT_NAMESPACE = "functions"
TEXT_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_TEXT_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]|\\[^u]|\\ud[89ab]..\\u....|\\u(?!d[89ab])....)*+', re.IGNORECASE)
"""In a JSON string: up to its end, or to an escape that has not fully arrived."""


def plain_name(name: str, namespace: str | None) -> str:
    return name if namespace in (None, "", DEFAULT_NAMESPACE) else f"{namespace}__{name}"


@dataclass(frozen=True, kw_only=True)
class ClientTool:
    """A tool under the name that its client knows."""

    name: str
    namespace: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    takes_text: bool = False

    @property
    def schema(self) -> ToolSchema:
        """It is spelled alike for all APIs, so that they give the same tokens."""
        function = {
            "name": plain_name(self.name, self.namespace),
            "description": self.description,
            "parameters": TEXT_PARAMETERS if self.takes_text else self.parameters,
            "strict": self.strict or None,
        }
        return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


class Toolset:
    def __init__(self, tools: Iterable[ClientTool] = ()) -> None:
        """A later definition of a tool replaces an earlier one."""
        self._tools: dict[str, ClientTool] = {}
        for tool in tools:
            name = plain_name(tool.name, tool.namespace)
            if self._tools.get(name, tool).name != tool.name:
                raise ApiError(400, f"two tools would both be shown as {name!r:.200}; rename one", param="tools")
            self._tools[name] = tool
        self.schemas = [tool.schema for tool in self._tools.values()]

    def called(self, name: str) -> ClientTool:
        """The tool behind a name that the model wrote. One that it made up goes to the client as it is."""
        return self._tools.get(name) or ClientTool(name=name)

    def only(self, names: Iterable[str]) -> "Toolset":
        wanted = set(names)
        if unknown := wanted - self._tools.keys():
            raise ApiError(400, f"tool_choice allows {min(unknown)!r:.80}, which is not a tool", param="tool_choice")
        return Toolset(tool for name, tool in self._tools.items() if name in wanted)


def text_argument(arguments: str) -> str:
    """What a custom tool is given: the string that the model wrote for it, or else all of the arguments."""
    value = arguments_of({"function": {"arguments": arguments}})
    text = value.get("input") if isinstance(value, dict) else None
    return text if isinstance(text, str) else arguments


class TextArgumentStream:
    """Reads a custom tool's text from the pieces of its arguments."""

    def __init__(self) -> None:
        self._unread = ""
        self._is_inside = False

    def feed(self, piece: str) -> str:
        """The text that this piece adds."""
        self._unread += piece
        if not self._is_inside and (opening := _TEXT_OPENING.match(self._unread)):
            self._unread = self._unread[opening.end() :]
            self._is_inside = True
        whole = _WHOLE_CHARACTERS.match(self._unread) if self._is_inside else None
        if not whole:
            return ""
        try:
            text = json.loads(f'"{whole[0]}"', strict=False)
        except ValueError:  # A bad escape. The call will be malformed.
            return ""
        self._unread = self._unread[whole.end() :]
        return text
