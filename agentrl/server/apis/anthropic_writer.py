"""Replies in the shape of Anthropic's Messages API."""

import json
from dataclasses import dataclass
from typing import Any

from agentrl.chat.reply import CallDelta
from agentrl.rollouts.base_session import Reply
from agentrl.server.apis.base import Json
from agentrl.server.apis.writers import BlockWriter
from agentrl.server.errors import ApiError

SIGNATURE = "unsigned"
"""Nothing checks it. But some clients send a thought that has none back as part of the answer."""


@dataclass
class MessagesWriter(BlockWriter):
    _has_broken_call: bool = False

    def begin(self) -> None:
        """The prompt's length comes with the last event, where clients take it from too."""
        self.emit({"type": "message_start", "message": self._message({}, {"input_tokens": 0, "output_tokens": 0})})

    def open_text(self, kind: str) -> None:
        self._block_event("start", content_block=_text_block(kind, ""))

    def add_text(self, kind: str, text: str) -> None:
        name = "text" if kind == "content" else "thinking"
        self._block_event("delta", delta={"type": f"{name}_delta", name: text})

    def close_text(self, kind: str, text: str, reply: Reply | None) -> Json:
        block = _text_block(kind, text)
        if kind == "reasoning":
            block["signature"] = SIGNATURE
            self._block_event("delta", delta={"type": "signature_delta", "signature": SIGNATURE})
        self._block_event("stop")
        return block

    def open_call(self, call: CallDelta) -> None:
        self._block_event("start", content_block=_call_block(call, {}))

    def add_arguments(self, call: CallDelta) -> None:
        self._block_event("delta", delta={"type": "input_json_delta", "partial_json": call.arguments})

    def close_call(self, call: CallDelta, arguments: str) -> Json:
        self._block_event("stop")
        return _call_block(call, json.loads(arguments))

    def abandon_call(self) -> None:
        """Its JSON stays unclosed, which Anthropic's clients know only from a reply that was cut off."""
        self._has_broken_call = True
        self._block_event("stop")

    def conclude(self, reply: Reply) -> Json:
        reasons = {
            "max_tokens": reply.finish == "length" or self._has_broken_call,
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
        self.emit({"type": f"content_block_{event}", "index": self.index, **fields})


def _call_block(call: CallDelta, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _text_block(kind: str, text: str) -> Json:
    if kind == "content":
        return {"type": "text", "text": text}
    return {"type": "thinking", "thinking": text, "signature": ""}
