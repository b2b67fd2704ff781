"""The tools and input items of OpenAI's Responses API, and the messages that they stand for."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Discriminator, Field, Tag

from agentrl.messages import Message
from agentrl.server.apis.base import Json, Shape
from agentrl.server.apis.tools import BuiltInTool, Custom, Function, paragraphs, type_of
from agentrl.server.toolset import ClientTool, plain_name


class FunctionTool(Function):
    type: Literal["function"]


class CustomTool(Custom):
    type: Literal["custom"]


class NamespaceTool(Shape):
    type: Literal["namespace"]
    name: str = Field(min_length=1)
    description: str | None = None
    tools: list[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]]


ResponsesTool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[NamespaceTool, Tag("namespace")]
    | Annotated[BuiltInTool, Tag("built-in")],
    Discriminator(lambda tool: type_of(tool, ("function", "custom", "namespace"), "function")),
]


def client_tools(tools: list[ResponsesTool]) -> Iterator[ClientTool]:
    """Those that the client runs. A namespace's description goes before that of its first tool."""
    for tool in tools:
        if isinstance(tool, NamespaceTool):
            for at, inner in enumerate(each.client_tool() for each in tool.tools):
                description = inner.description if at else paragraphs(tool.description, inner.description)
                yield replace(inner, namespace=tool.name, description=description)
        elif not isinstance(tool, BuiltInTool):
            yield tool.client_tool()


class TextPart(BaseModel):
    type: Literal["input_text", "output_text", "reasoning_text", "text"]
    text: str


class ImagePart(BaseModel):
    type: Literal["input_image"]
    image_url: str


Content = str | list[Annotated[TextPart | ImagePart, Field(discriminator="type")]]


class MessageItem(BaseModel):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class SealedPart(BaseModel):
    """OpenAI's models would have encrypted this. Ours wrote plain text, which the client passes on."""

    type: Literal["encrypted_content"]
    text: str = Field(alias="encrypted_content")


class AgentMessageItem(BaseModel):
    """What one of Codex's agents tells another. Its text names the sender."""

    type: Literal["agent_message"]
    content: list[Annotated[TextPart | SealedPart | ImagePart, Field(discriminator="type")]]


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: list[TextPart] | None = None


class CallItem(BaseModel):
    call_id: str
    name: str
    namespace: str | None = None

    def tool_call(self, arguments: str | Json) -> Json:
        return {"id": self.call_id, "name": plain_name(self.name, self.namespace), "arguments": arguments}


class FunctionCallItem(CallItem):
    type: Literal["function_call"]
    arguments: str


class CustomCallItem(CallItem):
    type: Literal["custom_tool_call"]
    input: str


class ResultItem(BaseModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


class ToolsItem(BaseModel):
    """Codex declares its tools in the input."""

    type: Literal["additional_tools"]
    tools: list[ResponsesTool]


class ReferenceItem(BaseModel):
    type: Literal["item_reference"]
    id: str


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[AgentMessageItem, Tag("agent_message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[FunctionCallItem, Tag("function_call")]
    | Annotated[ResultItem, Tag("function_call_output")]
    | Annotated[CustomCallItem, Tag("custom_tool_call")]
    | Annotated[ResultItem, Tag("custom_tool_call_output")]
    | Annotated[ToolsItem, Tag("additional_tools")]
    | Annotated[ReferenceItem, Tag("item_reference")],
    Discriminator(lambda item: str(item.get("type", "message")) if isinstance(item, dict) else None),
]


def messages_of(items: list[Any]) -> list[Message]:
    """The items that one reply was split into become one message again."""
    messages: list[Message] = []
    items = [item for item in items if not isinstance(item, ToolsItem)]
    for previous, item in zip([None, *items], items, strict=False):
        if isinstance(item, ResultItem):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _parts(item.output)})
            continue
        if isinstance(item, AgentMessageItem):
            messages.append({"role": "user", "content": _parts(item.content)})
            continue
        if isinstance(item, MessageItem) and item.role != "assistant":
            messages.append({"role": item.role, "content": _parts(item.content)})
            continue
        two_messages = isinstance(item, MessageItem) and isinstance(previous, MessageItem)
        if not messages or messages[-1]["role"] != "assistant" or two_messages:
            messages.append({"role": "assistant", "content": [], "reasoning_content": "", "tool_calls": []})
        if isinstance(item, FunctionCallItem):
            messages[-1]["tool_calls"].append(item.tool_call(item.arguments))
        elif isinstance(item, CustomCallItem):
            messages[-1]["tool_calls"].append(item.tool_call({"input": item.input}))
        elif isinstance(item, ReasoningItem):
            messages[-1]["reasoning_content"] += "".join(part.text for part in item.content or ())
        else:
            messages[-1]["content"] += _parts(item.content)
    return messages


def _parts(content: str | Sequence[TextPart | SealedPart | ImagePart]) -> list[Any]:
    if isinstance(content, str):
        return [content]
    return [{"type": "image_url", "image_url": p.image_url} if isinstance(p, ImagePart) else p.text for p in content]
