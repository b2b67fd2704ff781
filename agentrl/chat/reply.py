"""What has been read of a reply so far, and the events that tell a listener of it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from agentrl.chat.capabilities import short_id
from agentrl.chat.normalise import plain_message
from agentrl.messages import Message

DeltaKind = Literal["content", "reasoning"]
CallState = Literal["open", "done", "dropped"]


@dataclass(frozen=True, kw_only=True)
class CallDelta:
    """A step in the writing of one tool call."""

    index: int
    """Counts the calls that have been announced in this reply, with any that were dropped."""
    id: str
    name: str
    arguments: str
    """The next piece of JSON text. The pieces add up to valid JSON only once the call is done."""
    state: CallState = "open"
    """A call that turns out to be cut or broken is dropped: it is not in the message, and its text is content."""


OnDelta = Callable[[DeltaKind, str], None]
OnCall = Callable[[CallDelta], None]


@dataclass(kw_only=True)
class Parsed:
    content: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    """Each has `id`, `name` and `arguments` (JSON text)."""
    malformed: list[str] = field(default_factory=list)

    def message(self) -> Message:
        calls = [{"id": call["id"], "function": call} for call in self.calls]
        reply = {"content": self.content, "reasoning_content": self.reasoning, "tool_calls": calls}
        return plain_message({"role": "assistant", **reply})


class ReplyBuilder:
    """Collects a reply's parts. Whatever it passes to a listener is sure to be in the result, but for dropped calls."""

    def __init__(
        self, *, strip: bool, id_seed: object = 0, on_delta: OnDelta | None = None, on_call: OnCall | None = None
    ) -> None:
        self.on_call = on_call
        self.call_ids: dict[str, int] = {}
        """The index of each announced call."""
        self.calls: list[dict[str, Any]] = []
        self.malformed: list[str] = []
        self._strip = strip
        self._id_seed = id_seed
        self._on_delta = on_delta
        self._texts: dict[DeltaKind, list[str]] = {"content": [], "reasoning": []}
        self._spaces: dict[DeltaKind, list[str]] = {"content": [], "reasoning": []}

    def content(self, text: str) -> None:
        self._add("content", text, strip=self._strip)

    def reasoning(self, text: str) -> None:
        self._add("reasoning", text, strip=True)

    def broken_call(self, written: str, problem: object) -> None:
        self.malformed.append(f"cannot read the tool call {written.strip():.200}: {problem!s:.200}")
        self.content(written)

    def new_call_id(self, written: Any) -> str:
        """A call keeps an id that the model wrote, since its result must quote that."""
        usable = isinstance(written, str) and re.fullmatch(r"[\w:.-]{1,64}", written) and written not in self.call_ids
        call_id = written if usable else short_id(self._id_seed, len(self.call_ids))
        self.call_ids[call_id] = len(self.call_ids)
        return call_id

    def result(self) -> Parsed:
        content, reasoning = ("".join(self._texts[kind]) for kind in ("content", "reasoning"))
        return Parsed(content=content, reasoning=reasoning, calls=self.calls, malformed=self.malformed)

    def _add(self, kind: DeltaKind, text: str, *, strip: bool) -> None:
        """Spaces at the end are held back until more words follow."""
        if strip and not self._texts[kind]:
            text = text.lstrip()
        words = text.rstrip() if strip else text
        if words:
            piece = "".join(self._spaces[kind]) + words
            self._spaces[kind].clear()
            self._texts[kind].append(piece)
            if self._on_delta:
                self._on_delta(kind, piece)
        self._spaces[kind].append(text[len(words) :])


class OpenCall:
    """A call that is being read."""

    def __init__(self, reply: ReplyBuilder) -> None:
        self.name = ""
        self.written_id: Any = None
        self.pieces: list[str] = []
        self._reply = reply
        self._id = ""
        self._sent = 0

    def announce(self) -> None:
        """Tell the listener of it, once its name and any id of its own are known."""
        if not self._id:
            self._id = self._reply.new_call_id(self.written_id)
            self._send("open", self._sent)

    def write(self, piece: str) -> None:
        """Add JSON text. A closing brace is held back, so that a dropped call never looks whole."""
        if piece:
            self.pieces.append(piece)
            if self._id and self.pieces[0] == "{" and not piece.endswith("}"):
                self._send("open", len(self.pieces))

    def confirm(self) -> None:
        self.announce()
        self._reply.calls.append({"id": self._id, "name": self.name, "arguments": "".join(self.pieces)})
        self._send("done", len(self.pieces))

    def drop(self) -> None:
        if self._id:
            self._send("dropped", self._sent)

    def _send(self, state: CallState, upto: int) -> None:
        if self._reply.on_call:
            arguments = "".join(self.pieces[self._sent : upto])
            index = self._reply.call_ids[self._id]
            self._reply.on_call(CallDelta(index=index, id=self._id, name=self.name, arguments=arguments, state=state))
        self._sent = upto
