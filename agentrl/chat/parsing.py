"""Split a reply into its thought, its answer and its calls. One reader serves whole replies and streams alike."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, Self

from agentrl.chat.atoms import NEVER, SPACE, TAG, either, pattern_of
from agentrl.chat.call_patterns import CallPatterns
from agentrl.chat.call_reader import CallReader
from agentrl.chat.cursor import Cursor, Reading, first_match
from agentrl.chat.habits import Habits
from agentrl.chat.reply import Parsed, ReplyBuilder
from agentrl.chat.syntax import ReplySyntax
from agentrl.messages import ToolSchema


class ReadsCalls(Protocol):
    def read(self) -> Reading[None]: ...


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Where calls begin, as `CallPatterns` describes, and what reads them from there."""

    opening: str
    opening_at_start: str
    opening_by_name: str = NEVER
    reader: Callable[[Cursor, ReplyBuilder, list[ToolSchema]], ReadsCalls]

    @classmethod
    def of(cls, patterns: CallPatterns) -> Self:
        return cls(
            opening=either(patterns.opening, patterns.inner_opener),
            opening_at_start=patterns.opening_at_start,
            opening_by_name=patterns.opening_by_name,
            reader=lambda cursor, reply, tools: CallReader(patterns, cursor, reply, tools),
        )


@dataclass(frozen=True, kw_only=True)
class ReplyPatterns:
    thought_open: str = NEVER
    thought_close: str = NEVER
    answer_open: str = NEVER
    """Counts only at the start of a part, since it may be an ordinary word."""
    header: str = NEVER
    markup: str = NEVER
    """Left out wherever it is."""

    @classmethod
    def of(cls, syntax: ReplySyntax, habits: Habits, closers: list[str]) -> Self:
        """`closers` end a reply, but the vocabulary has no token for them, so they are sampled as text."""
        openers = [syntax.after_thought.strip().removeprefix(syntax.header), syntax.answer_open]
        markup = [*(text for text in openers if TAG.search(text)), syntax.answer_close, *closers]
        if not TAG.sub("", syntax.answer_close).strip():
            markup += TAG.findall(syntax.answer_close)  # The model may stop at any of them.
        return cls(
            thought_open=either(pattern_of(syntax.thought_open), habits.thought_open),
            thought_close=either(pattern_of(syntax.thought_close)),
            answer_open=either(*(_whole_words(text) for text in openers)),
            header=either(pattern_of(syntax.header)),
            markup=either(*map(pattern_of, sorted(markup, key=len, reverse=True)), habits.markup),
        )


def _whole_words(literal: str) -> str:
    """Functionary opens an answer with `all` and a newline, which is not the start of the name `all_files`."""
    return pattern_of(literal) + (r"\s" if literal.rstrip()[-1:].isalnum() else "")


@dataclass(frozen=True, kw_only=True)
class ReplyParser:
    patterns: ReplyPatterns
    calls: CallFormat | None = None
    """Without it, nothing is taken for a call."""
    strip: bool = True

    @property
    def reasoning(self) -> bool:
        """Whether the model has markup for thoughts."""
        return self.patterns.thought_close not in (NEVER, either())

    def opened_by(self, prompt: str) -> str:
        """The end of `prompt` where that opens a thought, as `<think>` does. Parse it with the reply."""
        found = first_match(rf"{self.patterns.thought_open}\s*\Z", prompt[-200:])
        return found[0] if found else ""

    def parse(self, text: str, tools: list[ToolSchema], *, was_cut: bool = False) -> Parsed:
        """A call that cannot be read is described in `malformed`, and stays in the content as the model wrote it."""
        return ReplyReader(self, tools, ReplyBuilder(strip=self.strip)).finish(text, was_cut=was_cut)


class ReplyReader:
    """Reads one reply, as its text comes."""

    def __init__(self, parser: ReplyParser, tools: list[ToolSchema], reply: ReplyBuilder) -> None:
        self._patterns = parser.patterns
        self._calls = parser.calls
        self._tools = tools
        self._reply = reply
        self._cursor = Cursor()
        self._reading = self._read()

    def feed(self, text: str) -> None:
        self._cursor.text += text
        next(self._reading, None)

    def finish(self, text: str, *, was_cut: bool) -> Parsed:
        """Read the rest of the reply. `was_cut` says that the model did not end it."""
        self._cursor.finished = True
        self._cursor.was_cut = was_cut
        self.feed(text)
        return self._reply.result()

    def _read(self) -> Reading[None]:
        """Read part after part. A thought can only begin one, so `<think>` within an answer is text."""
        cursor = self._cursor
        patterns = self._patterns
        may_think = True
        while (yield from cursor.until(r"\S", self._reply.content)):
            if may_think and (yield from cursor.take(patterns.thought_open)):
                yield from self._thought()
                may_think = False
                continue
            if may_think and (yield from cursor.take(patterns.thought_close)):  # Some models say so if they skip it.
                may_think = False
                continue
            may_think = True
            if (yield from cursor.take(patterns.header)):
                continue
            answers = yield from cursor.take(patterns.answer_open)
            if self._calls and not answers and (yield from cursor.peek(self._calls.opening_at_start)):
                yield from self._read_calls(self._calls)
            else:
                yield from self._answer()

    def _thought(self) -> Reading[None]:
        """A call within a thought is only a draft, unless the model ends its reply without ever closing the thought."""
        cursor = self._cursor
        closer = f"(?P<closer>{self._patterns.thought_close})"
        found = yield from cursor.until(
            either(closer, self._calls.opening if self._calls else ""), self._reply.reasoning
        )
        if found and not found["closer"]:
            held: list[str] = []
            call_at = cursor.at
            found = yield from cursor.until(closer, held.append)
            if not found and not cursor.was_cut:
                cursor.at = call_at
                return
            self._reply.reasoning("".join(held))
        if found:
            cursor.at = found.end()

    def _answer(self) -> Reading[None]:
        """Read text, up to the end of the reply or of this part of it."""
        cursor = self._cursor
        calls = self._calls
        marks = f"(?P<header>{self._patterns.header})|(?P<markup>{self._patterns.markup})"
        if calls:
            marks = f"(?P<call>{calls.opening})|{marks}|{calls.opening_by_name}"
        names = {tool["function"]["name"] for tool in self._tools}
        while found := (yield from cursor.until(marks, self._reply.content)):
            if found["header"]:
                return
            if found["markup"]:
                cursor.at = found.end()
                if (yield from cursor.peek(SPACE + self._patterns.thought_open)):
                    return
            elif calls and (found["call"] is not None or found.groupdict().get("name") in names):
                yield from self._read_calls(calls)
                return
            else:
                self._reply.content(cursor.text[cursor.at])
                cursor.at += 1

    def _read_calls(self, calls: CallFormat) -> Reading[None]:
        yield from calls.reader(self._cursor, self._reply, self._tools).read()
