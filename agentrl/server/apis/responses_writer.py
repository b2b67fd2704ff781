"""Replies in the shape of OpenAI's Responses API."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from agentrl.chat.reply import CallDelta
from agentrl.rollouts.base_session import Reply
from agentrl.server.apis.base import Json
from agentrl.server.apis.responses import LOGPROBS, ResponsesRequest
from agentrl.server.apis.tools import BuiltInTool
from agentrl.server.apis.writers import BlockWriter
from agentrl.server.errors import ApiError
from agentrl.server.memory import Remembered, item_id
from agentrl.server.toolset import TextArgumentStream, text_argument


@dataclass
class ResponsesWriter(BlockWriter):
    request: ResponsesRequest
    _sequence_number: int = 0
    _item_id: str = ""
    _text_argument: TextArgumentStream = field(default_factory=TextArgumentStream)
    _streamed_characters: int = 0
    """Of the open call's text, if its tool is a custom one."""

    def begin(self) -> None:
        for event in ("created", "in_progress"):
            self._event(event, response=self._response("in_progress"))

    def open_text(self, kind: str) -> None:
        self._item_id = item_id("msg" if kind == "content" else "rs", self.call.id, self.index)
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

    def open_call(self, call: CallDelta) -> None:
        self._item_id = item_id("ctc" if self._takes_text(call) else "fc", self.call.id, self.index)
        self._text_argument = TextArgumentStream()
        self._streamed_characters = 0
        self._item_event("added", self._call_item(call, "", "in_progress"))

    def add_arguments(self, call: CallDelta) -> None:
        if not self._takes_text(call):
            self._event_in_item("function_call_arguments.delta", delta=call.arguments)
        elif text := self._text_argument.feed(call.arguments):
            self._streamed_characters += len(text)
            self._event_in_item("custom_tool_call_input.delta", delta=text)

    def close_call(self, call: CallDelta, arguments: str) -> Json:
        item = self._call_item(call, arguments, "completed")
        if self._takes_text(call):
            if rest := item["input"][self._streamed_characters :]:
                self._event_in_item("custom_tool_call_input.delta", delta=rest)
            self._event_in_item("custom_tool_call_input.done", input=item["input"])
        else:
            self._event_in_item("function_call_arguments.done", name=item["name"], arguments=arguments)
        return self._item_event("done", item)

    def abandon_call(self) -> None:
        """Its item is never done, and is not in the response. Codex would run even one that is marked incomplete."""

    def conclude(self, reply: Reply) -> Json:
        if self.request.store is not False:
            self._remember(reply)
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

    def _remember(self, reply: Reply) -> None:
        """Instructions do not carry over to the next response."""
        history = self.call.messages[1:] if self.request.instructions else self.call.messages
        response = Remembered(messages=[*history, reply.message], tools=self.call.lasting_tools, output=self.blocks)
        with suppress(ValueError):  # It is larger than the whole memory.
            self.conversation.memory[self.call.id] = response

    def _response(self, status: str) -> Json:
        request = self.request
        echoed = {"instructions", "previous_response_id", "temperature", "top_p", "max_output_tokens", "tool_choice"}
        tools = [
            tool.model_dump(exclude_none=True) for tool in request.tools or () if not isinstance(tool, BuiltInTool)
        ]
        fields = request.model_dump(include=echoed)
        return fields | {
            "id": self.call.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "error": None,
            "output": self.blocks,
            "parallel_tool_calls": request.parallel_tool_calls is not False,
            "tool_choice": fields["tool_choice"] or "auto",
            "tools": tools,
        }

    def _takes_text(self, call: CallDelta) -> bool:
        return self.call.toolset.called(call.name).takes_text

    def _call_item(self, call: CallDelta, arguments: str, status: str) -> Json:
        tool = self.call.toolset.called(call.name)
        item = {"id": self._item_id, "call_id": call.id, "name": tool.name, "status": status}
        if tool.namespace:
            item["namespace"] = tool.namespace
        if tool.takes_text:
            return item | {"type": "custom_tool_call", "input": text_argument(arguments)}
        return item | {"type": "function_call", "arguments": arguments}

    def _text_item(self, kind: str, parts: list[Json], status: str) -> Json:
        own = {"type": "message", "role": "assistant"} if kind == "content" else {"type": "reasoning", "summary": []}
        return {"id": self._item_id, **own, "content": parts, "status": status}

    def _item_event(self, event: str, item: Json) -> Json:
        self._event(f"output_item.{event}", output_index=self.index, item=item)
        return item

    def _event_in_item(self, event: str, **fields: Any) -> None:
        self._event(event, item_id=self._item_id, output_index=self.index, **fields)

    def _part_event(self, event: str, **fields: Any) -> None:
        self._event_in_item(event, content_index=0, **fields)

    def _event(self, event: str, **fields: Any) -> None:
        self.emit({"type": f"response.{event}", "sequence_number": self._sequence_number, **fields})
        self._sequence_number += 1


def _text_part(kind: str, text: str) -> Json:
    if kind == "content":
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
    return {"type": "reasoning_text", "text": text}


def _status(reply: Reply | None) -> str:
    return "incomplete" if reply and reply.finish == "length" else "completed"
