"""Anthropic's Messages API."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from agentrl.chat.normalise import arguments_of
from agentrl.messages import Message
from agentrl.rollouts.base_session import Reply
from agentrl.rollouts.session import Session
from agentrl.server.apis.base import BlockWriter, Function, Json, ModelRequest, Shape, StopString, new_id
from agentrl.server.conversation import Call, Conversation
from agentrl.server.errors import ApiError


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


class ThinkingBlock(BaseModel):
    type: Literal["thinking"]
    thinking: str


class ToolUseBlock(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResultBlock(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[Annotated[TextBlock | ImageBlock, Field(discriminator="type")]] | None = None
    is_error: bool | None = None


class UserTurn(BaseModel):
    role: Literal["user", "system"]
    content: str | list[Annotated[TextBlock | ImageBlock | ToolResultBlock, Field(discriminator="type")]]


class AssistantTurn(BaseModel):
    role: Literal["assistant"]
    content: str | list[Annotated[TextBlock | ThinkingBlock | ToolUseBlock, Field(discriminator="type")]]


class AnthropicTool(Function):
    HINTS = ("cache_control", "eager_input_streaming")
    NEUTRAL = {"type": ["custom"], "defer_loading": [False]}  # noqa: RUF012 (a ClassVar of Shape)
    parameters: Json = Field(alias="input_schema")


class AnthropicToolChoice(Shape):
    type: Literal["auto", "any", "none", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Shape):
    type: Literal["adaptive", "disabled"]


class MessagesRequest(ModelRequest):
    HINTS = ("metadata", "cache_control", "service_tier", "inference_geo", "speed")
    messages: list[Annotated[UserTurn | AssistantTurn, Field(discriminator="role")]] = Field(min_length=1)
    max_tokens: int = Field(ge=1)
    system: str | list[TextBlock] | None = None
    tools: list[AnthropicTool] | None = None
    tool_choice: AnthropicToolChoice | None = None
    stop_sequences: list[StopString] | None = Field(None, max_length=16)
    thinking: Thinking | None = None

    def call(self, conversation: Conversation) -> Call:
        choice = self.tool_choice or AnthropicToolChoice(type="auto")
        self.check_parallel(not choice.disable_parallel_tool_use, "disable_parallel_tool_use")
        if self.messages[-1].role == "assistant":
            raise ApiError.unsupported("a prefilled reply", "end the messages with a user turn")
        session = conversation.session
        reasons = isinstance(session, Session) and session.chat_format.parser(with_calls=False).reasoning
        if reasons and self.thinking and self.thinking.type == "disabled":
            raise ApiError.unsupported("thinking", "the recipe's template_kwargs turn it on or off")
        messages = [{"role": "system", "content": _parts(self.system)}] if self.system else []
        for turn in self.messages:
            messages += [_assistant(turn)] if isinstance(turn, AssistantTurn) else _user(turn)
        choices: Json = {"auto": "auto", "none": "none", "any": "required", "tool": {"name": choice.name}}
        return Call(
            id=new_id("msg_"),
            messages=messages,
            tools=[tool.shown() for tool in self.tools or ()],
            tool_choice=choices[choice.type],
            sampling=self.sampling(self.max_tokens),
            stop=self.stop_sequences or (),
        )


def _parts(content: str | list[Any]) -> list[Any]:
    """The text and images among the blocks."""
    if isinstance(content, str):
        return [content]
    parts: list[Any] = []
    for block in content:
        if isinstance(block, TextBlock):
            parts.append(block.text)
        elif isinstance(block, ImageBlock):
            source = block.source
            url = source.url if isinstance(source, UrlSource) else f"data:{source.media_type};base64,{source.data}"
            parts.append({"type": "image_url", "image_url": url})
    return parts


def _assistant(turn: AssistantTurn) -> Message:
    blocks = [] if isinstance(turn.content, str) else turn.content
    calls = [{"id": b.id, "name": b.name, "arguments": b.input} for b in blocks if isinstance(b, ToolUseBlock)]
    reasoning = "".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock))
    return {"role": "assistant", "content": _parts(turn.content), "reasoning_content": reasoning, "tool_calls": calls}


def _user(turn: UserTurn) -> list[Message]:
    messages: list[Message] = []
    for block in turn.content if isinstance(turn.content, list) else ():
        if isinstance(block, ToolResultBlock):
            parts = _parts(block.content or "")
            # No template has a flag for it, so the model reads it in the text.
            if block.is_error and not str(parts[0]).lower().startswith("error"):
                parts.insert(0, "Error: ")
            messages.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": parts})
    rest = _parts(turn.content)
    return [*messages, {"role": turn.role, "content": rest}] if rest or not messages else messages


class MessagesWriter(BlockWriter):
    def begin(self) -> None:
        """The prompt's length comes with the last event, where clients take it from too."""
        self.emit({"type": "message_start", "message": self._message({}, {"input_tokens": 0, "output_tokens": 0})})

    def open_text(self, kind: str) -> None:
        self._block_event("start", content_block=_text_block(kind, ""))

    def add_text(self, kind: str, text: str) -> None:
        name = "text" if kind == "content" else "thinking"
        self._block_event("delta", delta={"type": f"{name}_delta", name: text})

    def close_text(self, kind: str, text: str, reply: Reply | None) -> Json:
        self._block_event("stop")
        return _text_block(kind, text)

    def tool_call(self, call: Json) -> Json:
        block = {"type": "tool_use", "id": call["id"], "name": call["function"]["name"]}
        arguments = arguments_of(call)
        self._block_event("start", content_block=block | {"input": {}})
        self._block_event("delta", delta={"type": "input_json_delta", "partial_json": json.dumps(arguments)})
        self._block_event("stop")
        return block | {"input": arguments}

    def conclude(self, reply: Reply) -> Json:
        reasons = {
            "max_tokens": reply.finish == "length",
            "tool_use": "tool_calls" in reply.message,
            "stop_sequence": reply.stop_string,
        }
        reason = next((name for name, holds in reasons.items() if holds), "end_turn")
        ending = {"stop_reason": reason, "stop_sequence": reply.stop_string}
        usage = {"input_tokens": reply.prompt_tokens, "output_tokens": len(reply.tokens)}
        self.emit({"type": "message_delta", "delta": ending, "usage": usage})
        self.emit({"type": "message_stop"})
        return self._message(ending, usage)

    def fail(self, error: ApiError) -> None:
        self.emit(error.for_anthropic())

    def _message(self, ending: Json, usage: Json) -> Json:
        head = {"id": self.call.id, "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": self.blocks, "stop_reason": None, "stop_sequence": None, "usage": usage} | ending

    def _block_event(self, event: str, **fields: Any) -> None:
        self.emit({"type": f"content_block_{event}", "index": len(self.blocks), **fields})


def _text_block(kind: str, text: str) -> Json:
    if kind == "content":
        return {"type": "text", "text": text}
    return {"type": "thinking", "thinking": text, "signature": ""}
