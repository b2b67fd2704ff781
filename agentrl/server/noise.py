"""What clients change between requests without meaning anything by it. Each such change would start a new segment."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import zip_longest
from typing import Any

from cachetools import LRUCache

from agentrl.chat.normalise import arguments_of
from agentrl.messages import INSTRUCTING_ROLES, Message, ToolSchema, text_of
from agentrl.server.toolset import ClientTool, Toolset, text_argument

CHANGES_BEFORE_WARNING = 3
_HEADER = re.compile(r"^ *x-anthropic-[\w-]+:(?:(?: *\w+=[^;\s]*;?)++|.*)\s*", re.IGNORECASE | re.MULTILINE)
"""Claude Code puts a line for Anthropic's servers into its system prompt, with a checksum of the request."""


def without_headers(messages: Iterable[Message]) -> list[Message]:
    """A client's messages, less the lines of its system prompt that are meant for a provider and not for the model."""
    kept = []
    for message in messages:
        content = message.get("content")
        if message["role"] in INSTRUCTING_ROLES and content:
            parts = [_without_header(part) for part in (content if isinstance(content, list) else [content])]
            if all(part == "" for part in parts):
                continue
            message = {**message, "content": parts}
        kept.append(message)
    return kept


def _without_header(part: Any) -> Any:
    text = part.get("text") if isinstance(part, dict) and part.get("type") == "text" else part
    return _HEADER.sub("", text) if isinstance(text, str) else part


class Steadier:
    """Remembers enough of one conversation to spell each request as the earlier ones were spelled."""

    def __init__(self) -> None:
        self._tools = LRUCache[frozenset[str], list[ToolSchema]](maxsize=16)  # sub-agents have tools of their own
        self._calls: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
        """By id. A model that writes its own ids may repeat them."""
        self._broken_calls: set[str] = set()
        self._messages: list[Message] = []
        self._changes = 0

    def tools(self, schemas: list[ToolSchema]) -> list[ToolSchema]:
        """The same tools in another order keep their first order."""
        names = frozenset(given := _by_name(schemas))
        if names not in self._tools or _by_name(self._tools[names]) != given:
            self._tools[names] = schemas
        return self._tools[names]

    def remember(self, reply: Message, broken_ids: Iterable[str]) -> None:
        """`broken_ids` are those of calls that began to stream, and turned out to be cut or malformed."""
        self._broken_calls.update(broken_ids)
        for call in reply.get("tool_calls", ()):
            self._calls[call["id"]].append(call)
            self._broken_calls.discard(call["id"])

    def messages(self, messages: list[Message], toolset: Toolset) -> list[Message]:
        """Plain messages, with each of the model's calls as the model wrote it."""
        return [self._restored(message, toolset) if "tool_calls" in message else message for message in messages]

    def restless_line(self, messages: list[Message]) -> str | None:
        """A line of the system prompt that has changed, if it has on several turns in a row.

        It may be a clock or the state of a game. Only the user can tell whether the model needs it.
        """
        earlier = self._messages
        self._messages = messages
        if len(earlier) < 2 or messages[0]["role"] not in INSTRUCTING_ROLES or earlier[1:2] != messages[1:2]:
            return None
        lines = zip_longest(text_of(messages[0]).splitlines(), text_of(earlier[0]).splitlines(), fillvalue="")
        line = next((new for new, old in lines if new != old), None)
        self._changes = 0 if line is None else self._changes + 1
        return line if self._changes >= CHANGES_BEFORE_WARNING else None

    def _restored(self, message: Message, toolset: Toolset) -> Message:
        if all(call["id"] in self._broken_calls for call in message["tool_calls"]):
            return {key: value for key, value in message.items() if key != "tool_calls"}  # The content has their text.
        return {**message, "tool_calls": [self._as_written(echo, toolset) for echo in message["tool_calls"]]}

    def _as_written(self, echo: dict[str, Any], toolset: Toolset) -> dict[str, Any]:
        name = echo["function"]["name"]
        calls = [call for call in self._calls.get(echo["id"], ()) if call["function"]["name"] == name]
        if any(call == echo or arguments_of(call) == arguments_of(echo) for call in calls):
            return echo
        return next((call for call in calls if _means_the_same(call, echo, toolset.called(name))), echo)


def _by_name(schemas: list[ToolSchema]) -> dict[str, ToolSchema]:
    return {schema["function"]["name"]: schema for schema in schemas}


def _means_the_same(call: dict[str, Any], echo: dict[str, Any], tool: ClientTool) -> bool:
    """Whether a client's copy of a call differs only in form, or in defaults that the client has filled in."""
    written = arguments_of(call)
    echoed = arguments_of(echo)
    if tool.takes_text:
        return echoed == {"input": text_argument(call["function"]["arguments"])}
    properties = (tool.parameters or {}).get("properties")
    if not (isinstance(written, dict) and isinstance(echoed, dict) and isinstance(properties, dict)):
        return False
    defaults = {key: spec.get("default") for key, spec in properties.items() if isinstance(spec, dict)}
    return echoed == {key: value for key, value in defaults.items() if key in echoed} | written
