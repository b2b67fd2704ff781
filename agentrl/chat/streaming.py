"""Follow a reply token by token: find stop strings, and pass on text and calls once they are sure."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from agentrl.chat.chat_format import ChatFormat
from agentrl.chat.continuation import Sampled
from agentrl.chat.parsing import ReplyParser, ReplyReader
from agentrl.chat.reply import OnCall, OnDelta, Parsed, ReplyBuilder
from agentrl.messages import ToolSchema
from agentrl.trajectory import Token


class StopStringFound(Exception):
    """Raised through the engine, which is how a callback ends generation."""


class ReplyStream:
    def __init__(
        self,
        chat: ChatFormat,
        parser: ReplyParser,
        opening: str,
        stop: Sequence[str],
        on_delta: OnDelta | None,
        *,
        on_call: OnCall | None,
        tools: list[ToolSchema],
        id_seed: object,
    ) -> None:
        """`opening` is the start of the reply that is already in the prompt. Call ids are derived from `id_seed`."""
        self.tokens: list[Token] = []
        self.text = ""
        """What was sampled. Once a stop string is found, what came before it."""
        self.stop_string: str | None = None
        self._chat = chat
        self._stop = stop
        self._decoder = DecodeStream(skip_special_tokens=False)
        self._released = 0
        self._read = 0
        self._has_listener = bool(on_delta or on_call)
        reply = ReplyBuilder(strip=parser.strip, id_seed=id_seed, on_delta=on_delta, on_call=on_call)
        self._reader = ReplyReader(parser, tools, reply)
        self._reader.feed(opening)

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
        self._released = next(
            (at for at in maybe_stops if any(s.startswith(self.text[at:sure]) for s in self._stop)), sure
        )
        if self._has_listener:
            self._reader.feed(self.text[self._read : self._released])
            self._read = self._released

    def close(self, ids: list[int], was_cut: bool) -> tuple[Sampled, Parsed]:
        """Read the rest of the reply. The listeners then have had all of the message."""
        sampled = self._chat.decode_reply(ids, stopped=not (was_cut or self.stop_string))
        said = self.text if self.stop_string else sampled.text
        if not self.stop_string and sampled.stop_token not in self._chat.codec.control_ids:
            said += sampled.stop_token  # It was sampled as text, so the reader may have had a part of it.
        if was_cut:
            said = said.rstrip("\ufffd")  # Half of a character.
        return sampled, self._reader.finish(said[self._read :], was_cut=was_cut or bool(self.stop_string))
