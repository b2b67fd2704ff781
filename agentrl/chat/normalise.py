"""One JSON form for messages, however the caller spelled them."""

import asyncio
import json
import re
from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from typing import Any, TypeVar

import PIL.Image

from agentrl.errors import ConfigError, TaskError
from agentrl.images import data_url, image_source
from agentrl.messages import ROLES, Message, ToolSchema

T = TypeVar("T")

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_SURROGATE = re.compile("[\ud800-\udfff]")


def plain_messages(messages: Iterable[Any], *, allow_paths: bool = True, allow_urls: bool = True) -> list[Message]:
    """Copy messages as plain JSON: images as data URLs, arguments as JSON text, content as text unless it has images.

    Pass `allow_paths=False, allow_urls=False` for messages from outside. Text is never taken for a path.
    """
    return [plain_message(message, allow_paths=allow_paths, allow_urls=allow_urls) for message in messages]


def plain_message(message: Any, *, allow_paths: bool = True, allow_urls: bool = True) -> Message:
    message = _fields(message, "a message")
    role = message.get("role")
    if role not in ROLES:
        raise TaskError(f"a message's role must be one of {', '.join(ROLES)}, not {role!r:.80}")
    plain = {"role": role, "content": _content(message.get("content"), allow_paths, allow_urls)}
    if role == "assistant":
        if reasoning := next((message[key] for key in REASONING_KEYS if message.get(key)), None):
            plain["reasoning_content"] = _text(reasoning, "reasoning")
        if calls := message.get("tool_calls"):
            if not isinstance(calls, list | tuple):
                raise TaskError(f"tool_calls must be a list, not {calls!r:.80}")
            plain["tool_calls"] = [_call(call, position) for position, call in enumerate(calls)]
    return plain | {key: _text(message[key], key) for key in ("tool_call_id", "name") if message.get(key)}


def tool_schemas(tools: Iterable[Any] | None) -> list[ToolSchema]:
    """Copy OpenAI tool schemas, or those of objects that have a `schema`."""
    schemas = []
    for tool in tools or ():
        schema = getattr(tool, "schema", tool)
        function = schema.get("function", schema) if isinstance(schema, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ConfigError(f"a tool must be an OpenAI function schema, or be made by @tool; got {tool!r:.80}")
        if not _is_object_schema(function.get("parameters") or {}):
            raise ConfigError(f"the parameters of the tool {function['name']!r:.80} are not a JSON schema")
        schemas.append({"type": "function", "function": function})
    try:
        return json.loads(_text(json.dumps(schemas, ensure_ascii=False), "JSON")) if schemas else []
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"a tool's schema must be JSON: {error}") from error


def _is_object_schema(schema: Any) -> bool:
    """Whether the parts that templates go through have the right types."""
    if not isinstance(schema, dict):
        return False
    return isinstance(schema.get("properties") or {}, dict) and isinstance(schema.get("required") or [], list)


def as_shown(tools: list[ToolSchema]) -> list[ToolSchema]:
    """Schemas for a prompt. `strict` tells the sampler what to do, and is nothing for the model to read."""
    return [{**tool, "function": {k: v for k, v in tool["function"].items() if k != "strict"}} for tool in tools]


def chosen_tool(tool_choice: str | dict[str, Any]) -> Any:
    """The name in a `tool_choice`: given alone, or in the form of either of OpenAI's APIs."""
    return tool_choice.get("function", tool_choice).get("name") if isinstance(tool_choice, dict) else tool_choice


def image_urls(messages: Iterable[Message]) -> list[str]:
    """The images of plain messages, in order."""
    parts = (part for message in messages if isinstance(message["content"], list) for part in message["content"])
    return [part["image_url"]["url"] for part in parts if "image_url" in part]


async def off_loop_if_images(messages: Iterable[Any], work: Callable[[], T]) -> T:
    """Do some work on messages. Images take long enough to stall other episodes, so they go to a thread."""
    contents = (message.get("content") for message in messages if isinstance(message, dict))
    return work() if all(isinstance(content, str | None) for content in contents) else await asyncio.to_thread(work)


def without_reasoning(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "reasoning_content"}


def arguments_of(call: dict[str, Any]) -> Any:
    """The value of a plain call's arguments, or their text where that is not JSON."""
    try:
        return json.loads(call["function"]["arguments"] or "{}")
    except (ValueError, RecursionError):
        return call["function"]["arguments"]


def joined(*contents: str | list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    """Plain contents as one. Adjacent texts become one part, so two halves of a control token are seen whole."""
    parts: list[dict[str, Any]] = []
    texts: list[str] = []
    for content in contents:
        for part in [{"text": content}] if isinstance(content, str) else content:
            if "text" in part:
                texts.append(part["text"])
            else:
                parts += [{"type": "text", "text": "".join(texts)}, part] if any(texts) else [part]
                texts = []
    if not parts:
        return "".join(texts)
    return [*parts, {"type": "text", "text": "".join(texts)}] if any(texts) else parts


def well_formed(text: str) -> str:
    """JSON can spell a lone surrogate, which UTF-8 cannot hold."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def _fields(value: Any, what: str) -> Mapping[str, Any]:
    if hasattr(value, "model_dump"):  # The openai client's own message objects.
        value = value.model_dump()
    if not isinstance(value, Mapping):
        raise TaskError(f"{what} must be a dict, not {value!r:.80}")
    return value


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise TaskError(f"{what} must be text, not {value!r:.80}")
    return well_formed(value)


def _content(content: Any, allow_paths: bool, allow_urls: bool) -> str | list[dict[str, Any]]:
    def piece(part: Any) -> str | list[dict[str, Any]]:
        if isinstance(part, str):
            return _text(part, "content")
        if not isinstance(part, PIL.Image.Image | PathLike):
            part = _fields(part, "content that is neither text nor an image")
            if part.get("type") == "text":
                return _text(part.get("text"), "a text part's `text`")
            if part.get("type") not in ("image", "image_url"):
                raise TaskError(f"a content part's type must be text, image or image_url, not {part.get('type')!r:.80}")
        url = data_url(image_source(part), allow_paths=allow_paths, allow_urls=allow_urls)
        return [{"type": "image_url", "image_url": {"url": url}}]

    if isinstance(content, list | tuple):
        return joined(*map(piece, content))
    return "" if content is None else piece(content)


def _call(call: Any, position: int) -> dict[str, Any]:
    call = _fields(call, "a tool call")
    function = _fields(call.get("function", call), "a tool call's function")
    arguments = function.get("arguments", {})
    if not isinstance(arguments, str):
        try:
            arguments = json.dumps(arguments, ensure_ascii=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise TaskError(f"a tool call's arguments must be JSON: {error}") from error
    return {
        "id": _text(call.get("id") or f"call{position:05}", "a tool call's id"),
        "type": "function",
        "function": {"name": _text(function.get("name"), "a tool call's name"), "arguments": _text(arguments, "JSON")},
    }
