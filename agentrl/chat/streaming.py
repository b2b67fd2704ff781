"""Follow a reply token by token: find stop strings, and pass on text once it is sure to be in the message."""

from collections.abc import Callable, Sequence
from typing import Literal

from tokenizers.decoders import DecodeStream

from agentrl.chat.chat_format import ChatFormat
from agentrl.chat.continuation import Sampled
from agentrl.chat.normalise import REASONING_KEYS
from agentrl.chat.parsing import CALLS, Parsed, ReplyParser
from agentrl.messages import ToolSchema
from agentrl.trajectory import Token

DeltaKind = Literal["content", "reasoning"]
OnDelta = Callable[[DeltaKind, str], None]


class StopStringFound(Exception):
    """Raised through the engine, which is how a callback ends generation."""


class ReplyStream:
    def __init__(
        self, chat: ChatFormat, parser: ReplyParser, opening: str, stop: Sequence[str], on_delta: OnDelta | None
    ) -> None:
        """`opening` is the start of the reply that is already in the prompt."""
        self.tokens: list[Token] = []
        self.text = ""
        """What was sampled. Once a stop string is found, what came before it."""
        self.stop_string: str | None = None
        self._chat = chat
        self._parser = parser
        self._opening = opening
        self._stop = stop
        self._on_delta = on_delta
        self._decoder = DecodeStream(skip_special_tokens=False)
        self._splitter = parser.splitter() if on_delta else None
        self._released = 0
        self._sent: dict[DeltaKind, int] = {"content": 0, "reasoning": 0}
        self._spaces: dict[DeltaKind, str] = {"content": "", "reasoning": ""}
        self._split(opening)

    def on_token(self, token: Token) -> None:
        self.tokens.append(token)
        before = len(self.text)
        self.text += self._decoder.step(self._chat.tokenizer.backend_tokenizer, token.id) or ""
        # A token that may turn out to be the stop token waits for the next one.
        sure = before if token.id in self._chat.possible_end_ids else len(self.text)
        if found := [(at, stop) for stop in self._stop if (at := self.text.find(stop, self._released, sure)) >= 0]:
            at, self.stop_string = min(found)
            self.text = self.text[:at]
            raise StopStringFound
        longest = max(map(len, self._stop), default=0)
        maybe_stops = range(max(self._released, sure - longest), sure)
        sure = next((at for at in maybe_stops if any(s.startswith(self.text[at:sure]) for s in self._stop)), sure)
        self._split(self.text[self._released : sure])
        self._released = sure

    def close(self, ids: list[int], tools: list[ToolSchema], was_cut: bool) -> tuple[Sampled, Parsed]:
        """Read the finished reply, and send what was held back, so that the deltas add up to the message."""
        sampled = self._chat.decode_reply(ids, stopped=not (was_cut or self.stop_string))
        said = self.text if self.stop_string else sampled.text
        if was_cut:
            said = said.rstrip("\ufffd")  # Half of a character.
        parsed = self._parser.parse(self._opening + said, tools, sampled.stop_token)
        texts: dict[DeltaKind, str] = {"reasoning": parsed.reasoning, "content": parsed.content}
        for kind, text in texts.items():
            if self._on_delta and (rest := text[self._sent[kind] :]):
                self._on_delta(kind, rest)
        return sampled, parsed

    def _split(self, text: str) -> None:
        for event in self._splitter.feed(text) if self._splitter else ():
            if event["field"] == CALLS:
                self._splitter = None  # Whether this is a call or broken text is known only at the end.
                return
            if event["type"] == "region_chunk" and event["field"] in ("content", *REASONING_KEYS):
                self._send("content" if event["field"] == "content" else "reasoning", event["text"])

    def _send(self, kind: DeltaKind, text: str) -> None:
        text = self._spaces[kind] + text
        if self._parser.strip and not self._sent[kind]:
            text = text.lstrip()
        words = text.rstrip()
        self._spaces[kind] = text[len(words) :]
        if words and self._on_delta:
            self._sent[kind] += len(words)
            self._on_delta(kind, words)
