"""How replies become an API's JSON, or its stream of events."""

import json
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from agentrl.chat.reply import CallDelta
from agentrl.rollouts.base_session import Reply
from agentrl.rollouts.session import Session
from agentrl.server.apis.base import Json
from agentrl.server.conversation import Call, Conversation, Delta, TextDelta
from agentrl.server.errors import ApiError


@dataclass
class Writer(ABC):
    """Writes the answer to one call: with `whole`, or as events with `begin`, `delta`, and `end` or `fail`."""

    request: Any
    call: Call
    conversation: Conversation
    model: str
    created: int = field(default_factory=lambda: int(time.time()))
    _events: list[str] = field(default_factory=list)
    _sent_calls: defaultdict[int, list[CallDelta]] = field(default_factory=lambda: defaultdict(list))
    """For each choice, the last delta of each call that has ended."""
    _in_call: set[int] = field(default_factory=set)
    """The choices that are in the middle of a call."""

    @abstractmethod
    def whole(self, replies: list[Reply]) -> Json: ...

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def text_delta(self, choice: int, delta: TextDelta) -> None: ...

    @abstractmethod
    def call_delta(self, choice: int, delta: CallDelta, is_first: bool) -> None: ...

    @abstractmethod
    def end(self, replies: list[Reply]) -> object: ...

    @abstractmethod
    def fail(self, error: ApiError) -> None: ...

    def delta(self, choice: int, delta: Delta) -> None:
        if isinstance(delta, TextDelta):
            return self.text_delta(choice, delta)
        self.call_delta(choice, delta, choice not in self._in_call)
        if delta.state == "open":
            self._in_call.add(choice)
        else:
            self._in_call.discard(choice)
            self._sent_calls[choice].append(delta)

    def remaining_calls(self, choice: int, reply: Reply) -> Iterator[CallDelta]:
        """Each of a reply's calls that did not come as deltas, as a single one."""
        sent = {delta.id for delta in self._sent_calls[choice] if delta.state == "done"}
        for index, call in enumerate(reply.message.get("tool_calls", ())):
            if call["id"] not in sent:
                yield CallDelta(index=index, id=call["id"], state="done", **call["function"])

    def emit(self, data: Json | str) -> None:
        """Add a server-sent event, named after its type if it has one."""
        if self.request.stream:
            name = f"event: {data['type']}\n" if isinstance(data, dict) and "type" in data else ""
            self._events.append(f"{name}data: {data if isinstance(data, str) else json.dumps(data)}\n\n")

    def flush(self) -> str:
        text = "".join(self._events)
        self._events.clear()
        return text

    def logprobs(self, reply: Reply) -> list[Json]:
        """One for each sampled token, the stop token included. An endpoint gives no tokens."""
        session = self.conversation.session
        if not isinstance(session, Session):
            return []

        def entry(token_id: int, logprob: float) -> Json:
            text = session.chat_format.codec.decode([token_id])
            encoded = [] if "\ufffd" in text else list(text.encode())  # The bytes of half a character are not known.
            return {"token": text, "bytes": encoded, "logprob": max(logprob, -9999.0)}

        return [
            entry(token.id, token.logprob) | {"top_logprobs": [entry(*other) for other in token.alternatives]}
            for token in reply.tokens
        ]


@dataclass
class BlockWriter(Writer):
    """For the APIs whose reply is a list of blocks. A whole reply is the last state of a stream that is not sent."""

    blocks: list[Json] = field(default_factory=list)
    """Those that are complete."""
    index: int = -1
    """The place in the stream of the block that is open."""
    _kind: str | None = None
    """Its kind, if it is text."""
    _texts: list[str] = field(default_factory=list)

    def whole(self, replies: list[Reply]) -> Json:
        for kind, key in (("reasoning", "reasoning_content"), ("content", "content")):
            if text := replies[0].message.get(key):
                self.delta(0, TextDelta(kind, text))
        return self.end(replies)

    def text_delta(self, choice: int, delta: TextDelta) -> None:
        if delta.kind != self._kind:
            self._next_block()
            self._kind = delta.kind
            self.open_text(delta.kind)
        self._texts.append(delta.text)
        self.add_text(delta.kind, delta.text)

    def call_delta(self, choice: int, delta: CallDelta, is_first: bool) -> None:
        if is_first:
            self._next_block()
            self.open_call(delta)
        if delta.arguments:
            self._texts.append(delta.arguments)
            self.add_arguments(delta)
        if delta.state == "done":
            self.blocks.append(self.close_call(delta, "".join(self._texts)))
        elif delta.state == "dropped":
            self.abandon_call()

    def end(self, replies: list[Reply]) -> Json:
        [reply] = replies
        if "tool_calls" not in reply.message and not reply.message["content"]:
            self.delta(0, TextDelta("content", ""))  # so that the turn is in the history that the client sends next
        self._end_text(reply)
        for delta in self.remaining_calls(0, reply):
            self.delta(0, delta)
        return self.conclude(reply)

    def _next_block(self) -> None:
        self._end_text(None)
        self._texts = []
        self.index += 1

    def _end_text(self, reply: Reply | None) -> None:
        if self._kind:
            self.blocks.append(self.close_text(self._kind, "".join(self._texts), reply))
        self._kind = None

    @abstractmethod
    def open_text(self, kind: str) -> None: ...

    @abstractmethod
    def add_text(self, kind: str, text: str) -> None: ...

    @abstractmethod
    def close_text(self, kind: str, text: str, reply: Reply | None) -> Json:
        """`reply` is given if nothing was streamed after this text."""

    @abstractmethod
    def open_call(self, call: CallDelta) -> None: ...

    @abstractmethod
    def add_arguments(self, call: CallDelta) -> None: ...

    @abstractmethod
    def close_call(self, call: CallDelta, arguments: str) -> Json: ...

    @abstractmethod
    def abandon_call(self) -> None:
        """The call that is open turned out to be cut or malformed."""

    @abstractmethod
    def conclude(self, reply: Reply) -> Json: ...
