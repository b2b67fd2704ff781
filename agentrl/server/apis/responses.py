"""OpenAI's Responses API."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Discriminator, Field, Tag

from agentrl.messages import Message
from agentrl.rollouts.base_session import Reply
from agentrl.server.apis.base import BlockWriter, Function, Json, OpenAIRequest, check_detail, new_id
from agentrl.server.conversation import Call, Conversation
from agentrl.server.errors import ApiError

LOGPROBS = "message.output_text.logprobs"


class TextPart(BaseModel):
    type: Literal["input_text", "output_text", "reasoning_text", "text"]
    text: str


class ImagePart(BaseModel):
    type: Literal["input_image"]
    image_url: str
    detail: str | None = None


Content = str | list[Annotated[TextPart | ImagePart, Field(discriminator="type")]]


class MessageItem(BaseModel):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: list[TextPart] | None = None


class CallItem(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class ResultItem(BaseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[ResultItem, Tag("function_call_output")],
    Discriminator(lambda item: str(item.get("type", "message")) if isinstance(item, dict) else None),
]


class FunctionTool(Function):
    NEUTRAL = {"defer_loading": [False]}  # noqa: RUF012 (a ClassVar of Shape)
    type: Literal["function"]


class ResponsesRequest(OpenAIRequest):
    HINTS = (*OpenAIRequest.HINTS, "stream_options")
    NEUTRAL = {  # noqa: RUF012
        "background": [False],
        "reasoning": [{}],
        "text": [{"format": {"type": "text"}}, {}],
        "truncation": ["disabled"],
    }
    input: str | list[Item] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    tools: list[FunctionTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | FunctionTool | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] | None = None

    def call(self, conversation: Conversation) -> Call:
        self.check_parallel(self.parallel_tool_calls, "parallel_tool_calls")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        earlier = conversation.memory.get(self.previous_response_id) if self.previous_response_id else []
        if earlier is None:
            name = self.previous_response_id
            message = f"there is no response {name!r:.80} under this base URL; send the whole history"
            raise ApiError(400, message, code="previous_response_not_found", param="previous_response_id")
        items = [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        choice = self.tool_choice or "auto"
        return Call(
            id=new_id("resp_"),
            messages=[*system, *earlier, *_messages(items)],
            tools=[tool.shown() for tool in self.tools or ()],
            tool_choice=choice if isinstance(choice, str) else {"name": choice.name},
            sampling=self.sampling(self.max_output_tokens),
            top_logprobs=self.top_logprobs or 0,
        )


def _messages(items: list[Any]) -> list[Message]:
    """The items that one reply was split into become one message again."""
    messages: list[Message] = []
    for previous, item in zip([None, *items], items, strict=False):
        if isinstance(item, ResultItem):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _parts(item.output)})
            continue
        if isinstance(item, MessageItem) and item.role != "assistant":
            messages.append({"role": item.role, "content": _parts(item.content)})
            continue
        two_messages = isinstance(item, MessageItem) and isinstance(previous, MessageItem)
        if not messages or messages[-1]["role"] != "assistant" or two_messages:
            messages.append({"role": "assistant", "content": [], "reasoning_content": "", "tool_calls": []})
        if isinstance(item, CallItem):
            messages[-1]["tool_calls"].append({"id": item.call_id, "name": item.name, "arguments": item.arguments})
        elif isinstance(item, ReasoningItem):
            messages[-1]["reasoning_content"] += "".join(part.text for part in item.content or ())
        else:
            messages[-1]["content"] += _parts(item.content)
    return messages


def _parts(content: str | list[TextPart | ImagePart]) -> list[Any]:
    if isinstance(content, str):
        return [content]
    for part in content:
        check_detail(vars(part))
    return [p.text if isinstance(p, TextPart) else {"type": "image_url", "image_url": p.image_url} for p in content]


@dataclass
class ResponsesWriter(BlockWriter):
    request: ResponsesRequest
    _sequence_number: int = 0
    _item_id: str = ""

    def begin(self) -> None:
        for event in ("created", "in_progress"):
            self._event(event, response=self._response("in_progress"))

    def open_text(self, kind: str) -> None:
        self._item_id = new_id("msg_" if kind == "content" else "rs_")
        self._item_event("added", self._text_item(kind, [], "in_progress"))
        self._part_event("content_part.added", part=_text_part(kind, ""))

    def add_text(self, kind: str, text: str) -> None:
        if kind == "content":
            self._part_event("output_text.delta", delta=text, logprobs=[])
        else:
            self._part_event("reasoning_text.delta", delta=text)

    def close_text(self, kind: str, text: str, reply: Reply | None) -> Json:
        part = _text_part(kind, text)
        if kind == "content":
            if reply and (self.request.top_logprobs or LOGPROBS in (self.request.include or ())):
                part["logprobs"] = self.logprobs(reply)
            self._part_event("output_text.done", text=text, logprobs=part["logprobs"])
        else:
            self._part_event("reasoning_text.done", text=text)
        self._part_event("content_part.done", part=part)
        return self._item_event("done", self._text_item(kind, [part], _status(reply)))

    def tool_call(self, call: Json) -> Json:
        item = {"type": "function_call", "id": new_id("fc_"), "call_id": call["id"], **call["function"]}
        where = {"item_id": item["id"], "output_index": len(self.blocks)}
        self._item_event("added", item | {"arguments": "", "status": "in_progress"})
        self._event("function_call_arguments.delta", delta=item["arguments"], **where)
        self._event("function_call_arguments.done", **call["function"], **where)
        return self._item_event("done", item | {"status": "completed"})

    def conclude(self, reply: Reply) -> Json:
        if self.request.store is not False:  # Instructions do not carry over to the next response.
            history = self.call.messages[1:] if self.request.instructions else self.call.messages
            with suppress(ValueError):  # It is larger than the whole memory.
                self.conversation.memory[self.call.id] = [*history, reply.message]
        reasoning_tokens = self.conversation.session.count_tokens(reply.message.get("reasoning_content", ""))
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": len(reply.tokens),
            "output_tokens_details": {"reasoning_tokens": min(len(reply.tokens), reasoning_tokens)},
            "total_tokens": reply.prompt_tokens + len(reply.tokens),
        }
        cut = {"reason": "max_output_tokens"} if reply.finish == "length" else None
        response = self._response(_status(reply)) | {"usage": usage, "incomplete_details": cut}
        self._event(_status(reply), response=response)
        return response

    def fail(self, error: ApiError) -> None:
        failure = {"error": {"code": "server_error", "message": str(error)}}
        self._event("failed", response=self._response("failed") | failure)

    def _response(self, status: str) -> Json:
        choice = self.call.tool_choice
        echoed = {"instructions", "previous_response_id", "temperature", "top_p", "max_output_tokens"}
        return self.request.model_dump(include=echoed) | {
            "id": self.call.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "error": None,
            "output": self.blocks,
            "parallel_tool_calls": True,
            "tool_choice": choice if isinstance(choice, str) else {"type": "function", **choice},
            "tools": [{"type": "function", "strict": False, **tool["function"]} for tool in self.call.tools],
        }

    def _text_item(self, kind: str, parts: list[Json], status: str) -> Json:
        own = {"type": "message", "role": "assistant"} if kind == "content" else {"type": "reasoning", "summary": []}
        return {"id": self._item_id, **own, "content": parts, "status": status}

    def _item_event(self, event: str, item: Json) -> Json:
        self._event(f"output_item.{event}", output_index=len(self.blocks), item=item)
        return item

    def _part_event(self, event: str, **fields: Any) -> None:
        self._event(event, item_id=self._item_id, output_index=len(self.blocks), content_index=0, **fields)

    def _event(self, event: str, **fields: Any) -> None:
        self.emit({"type": f"response.{event}", "sequence_number": self._sequence_number, **fields})
        self._sequence_number += 1


def _text_part(kind: str, text: str) -> Json:
    if kind == "content":
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
    return {"type": "reasoning_text", "text": text}


def _status(reply: Reply | None) -> str:
    return "incomplete" if reply and reply.finish == "length" else "completed"
