"""Requests of Anthropic's Messages API."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Discriminator, Field, Tag

from agentrl.messages import Message
from agentrl.server.apis.base import Json, ModelRequest, Shape, StopString, Thinking, new_id
from agentrl.server.apis.tools import BuiltInTool, Function, hosted_kinds, type_of
from agentrl.server.conversation import Call, Conversation
from agentrl.server.errors import ApiError
from agentrl.server.toolset import Toolset


class TextBlock(BaseModel):
    type: Literal["text"]
    text: str


class InlineSource(BaseModel):
    type: Literal["base64"]
    media_type: str = Field(pattern=r"^image/\w+$")
    data: str


class UrlSource(BaseModel):
    type: Literal["url"]
    url: str


class ImageBlock(BaseModel):
    type: Literal["image"]
    source: InlineSource | UrlSource = Field(discriminator="type")


class TextSource(BaseModel):
    type: Literal["text"]
    data: str


class DocumentBlock(BaseModel):
    type: Literal["document"]
    source: TextSource
    title: str | None = None
    context: str | None = None


class ToolReferenceBlock(BaseModel):
    """A client's search found this tool. The model has seen every tool already."""

    type: Literal["tool_reference"]
    tool_name: str


Shown = TextBlock | ImageBlock | DocumentBlock


class ThinkingBlock(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Any
    """An object, unless the model wrote something else. Its client must be able to send that back."""


class ToolResultBlock(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[Annotated[Shown | ToolReferenceBlock, Field(discriminator="type")]] | None = None
    is_error: bool | None = None


class UserTurn(BaseModel):
    role: Literal["user", "system"]
    content: str | list[Annotated[Shown | ToolResultBlock, Field(discriminator="type")]]


class AssistantTurn(BaseModel):
    role: Literal["assistant"]
    content: str | list[Annotated[TextBlock | ThinkingBlock | ToolUseBlock, Field(discriminator="type")]]


class AnthropicFunction(Function):
    type: Literal["custom"] | None = None
    parameters: Json = Field(alias="input_schema")


AnthropicTool = Annotated[
    Annotated[AnthropicFunction, Tag("custom")] | Annotated[BuiltInTool, Tag("built-in")],
    Discriminator(lambda tool: type_of(tool, ("custom",), "custom")),
]


class AnthropicToolChoice(Shape):
    type: Literal["auto", "any", "none", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class OutputFormat(BaseModel):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputOptions(Shape):
    HINTS = ("effort", "task_budget")
    format: OutputFormat | None = None


class CountRequest(ModelRequest):
    """A request whose tokens are only counted."""

    # A prompt that outgrows the context gets an error, so no client can believe that it was edited or compacted.
    HINTS = (
        *("metadata", "cache_control", "service_tier", "inference_geo", "speed", "context_management", "compaction"),
        *("betas", "anthropic_beta", "anthropic_version", "diagnostics", "billing_policy", "server_timeout_minutes"),
        *("fallbacks", "fallback_credit_token", "user_profile_id", "workspace_id"),
    )
    messages: list[Annotated[UserTurn | AssistantTurn, Field(discriminator="role")]] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    system: str | list[TextBlock] | None = None
    tools: list[AnthropicTool] | None = None
    mcp_servers: list[Json] | None = None
    tool_choice: AnthropicToolChoice | None = None
    stop_sequences: list[StopString] | None = Field(None, max_length=16)
    thinking: Thinking | None = None
    output_config: OutputOptions | None = None
    output_format: OutputFormat | None = Field(None, description="The older spelling of output_config.format.")

    def call(self, conversation: Conversation) -> Call:
        messages = [{"role": "system", "content": _parts(self.system)}] if self.system else []
        for turn in self.messages:
            messages += [_assistant(turn)] if isinstance(turn, AssistantTurn) else _user(turn)
        tools = self.tools or []
        choice = self.tool_choice or AnthropicToolChoice(type="auto")
        choices: Json = {"auto": "auto", "none": "none", "any": "required", "tool": {"name": choice.name}}
        output = (self.output_config and self.output_config.format) or self.output_format
        schema = output.schema_ if output else None
        return Call(
            id=new_id("msg_"),
            messages=messages,
            toolset=Toolset(tool.client_tool() for tool in tools if isinstance(tool, Function)),
            hosted_tools=hosted_kinds(tools) + (["mcp"] if self.mcp_servers else []),
            tool_choice=choices[choice.type],
            sampling=self.sampling(self.max_tokens, schema, not choice.disable_parallel_tool_use),
            thinking=self.thinking.is_on if self.thinking else None,
            stop=self.stop_sequences or (),
        )


class MessagesRequest(CountRequest):
    max_tokens: int = Field(ge=1)

    def call(self, conversation: Conversation) -> Call:
        if self.messages[-1].role == "assistant":
            raise ApiError.unsupported("a prefilled reply", "end the messages with a user turn")
        return super().call(conversation)


def _parts(content: str | list[Any]) -> list[Any]:
    """The text and images among the blocks."""
    if isinstance(content, str):
        return [content]
    parts: list[Any] = []
    for block in content:
        if isinstance(block, TextBlock):
            parts.append(block.text)
        elif isinstance(block, DocumentBlock):
            parts += [f"{text}\n\n" for text in (block.title, block.context, block.source.data) if text]
        elif isinstance(block, ToolReferenceBlock):
            parts.append(f"{block.tool_name}\n")
        elif isinstance(block, ImageBlock):
            source = block.source
            url = source.url if isinstance(source, UrlSource) else f"data:{source.media_type};base64,{source.data}"
            parts.append({"type": "image_url", "image_url": url})
    return parts


def _assistant(turn: AssistantTurn) -> Message:
    blocks = [] if isinstance(turn.content, str) else turn.content
    calls = [
        {"id": block.id, "name": block.name, "arguments": json.dumps(block.input, ensure_ascii=False)}
        for block in blocks
        if isinstance(block, ToolUseBlock)
    ]
    reasoning = "".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock))
    return {"role": "assistant", "content": _parts(turn.content), "reasoning_content": reasoning, "tool_calls": calls}


def _user(turn: UserTurn) -> list[Message]:
    messages: list[Message] = []
    for block in turn.content if isinstance(turn.content, list) else ():
        if isinstance(block, ToolResultBlock):
            parts = _parts(block.content or "")
            # No template has a flag for it, so the model reads it in the text.
            if block.is_error and not str(parts[0] if parts else "").lower().startswith("error"):
                parts.insert(0, "Error: ")
            messages.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": parts})
    rest = _parts(turn.content)
    return [*messages, {"role": turn.role, "content": rest}] if rest or not messages else messages
