"""How one template's replies are spelled, and the parsers that read them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from agentrl.chat import trials
from agentrl.chat.call_discovery import discover_calls
from agentrl.chat.call_patterns import CallPatterns
from agentrl.chat.habits import TEXT_CALLS, TEXT_HABITS, habits_of
from agentrl.chat.normalise import arguments_of
from agentrl.chat.parsing import CallFormat, ReplyParser, ReplyPatterns
from agentrl.chat.probing import Closers, written
from agentrl.chat.reply_discovery import discover_reply
from agentrl.chat.response_template import CALLS, ResponseTemplate
from agentrl.chat.syntax import CALL_ID, INDEX, NAME, CallSyntax, ObjectArguments
from agentrl.chat.template import Template
from agentrl.chat.trials import ARGUMENT, TOOL_NAME, TOOLS
from agentrl.errors import ConfigError
from agentrl.messages import Message

TEXT_FORMAT = "built-in text"
UNKNOWN_FORMAT = "unknown"


@dataclass(frozen=True)
class KnownCalls:
    name: str
    format: CallFormat | None = None
    syntax: CallSyntax | None = None
    response_template: ResponseTemplate | None = None


class ReplyFormat:
    def __init__(self, template: Template, closers: Closers, response_format: Any, *, strip: bool) -> None:
        self.syntax = discover_reply(template, closers)
        self.given = None if response_format is None else ResponseTemplate(response_format)
        """The user's `response_format`."""
        self._template = template
        self._closers = closers
        self.habits = habits_of("".join(template.sources.values()))
        patterns = ReplyPatterns.of(self.syntax, self.habits, [*closers.stops - template.codec.control_ids.keys()])
        patterns = self.given.apply_to(patterns) if self.given else patterns
        self.text_parser = ReplyParser(patterns=patterns, strip=strip)

    def written(self, reply: Message) -> str:
        """What the model would write for `reply`, up to its stop token."""
        return written(self._template, self._closers, reply)

    @cached_property
    def call_parser(self) -> ReplyParser:
        if self.calls.format is None:
            example = self.written(trials.exchange(ARGUMENT)[0])
            raise ConfigError(
                f"the chat template writes tool calls in an unknown format: {example!r}. Describe it with "
                "`response_format`, a transformers response template whose `tool_calls` field reads that "
                "(see docs/chat.md)"
            )
        return replace(self.text_parser, calls=self.calls.format)

    @cached_property
    def calls(self) -> KnownCalls:
        if self._template.capabilities.calls != "text":
            return next(filter(self._reads_back, self._candidates()), KnownCalls(UNKNOWN_FORMAT))
        if self.given and CALLS in self.given.fields:
            raise ConfigError("response_format has calls, but the chat template shows none; pass `chat_template`")
        return KnownCalls(TEXT_FORMAT, CallFormat.of(CallPatterns(TEXT_CALLS, self.syntax, TEXT_HABITS)), TEXT_CALLS)

    def _candidates(self) -> Iterator[KnownCalls]:
        if self.given and CALLS in self.given.fields:
            yield KnownCalls("response_format", self.given.call_format(), response_template=self.given)
            return
        if syntax := discover_calls(self._template, self._closers, self.syntax):
            for habits in (self.habits, replace(self.habits, head="", opening="")):
                yield KnownCalls(_name(syntax), CallFormat.of(CallPatterns(syntax, self.syntax, habits)), syntax)
        if shipped := getattr(self._template.codec.tokenizer, "response_template", None):
            template = ResponseTemplate(shipped)
            yield KnownCalls("the tokenizer's response_template", template.call_format(), response_template=template)

    def _reads_back(self, candidate: KnownCalls) -> bool:
        reply = trials.exchange(ARGUMENT, "two words")[0]
        reply["tool_calls"] = reply["tool_calls"][: 2 if self._template.capabilities.parallel_calls else 1]
        text = self.written(reply)
        parsed = replace(self.text_parser, calls=candidate.format).parse(text, TOOLS)
        found = [(call["name"], json.loads(call["arguments"])) for call in parsed.calls]
        return not parsed.malformed and found == [(TOOL_NAME, arguments_of(call)) for call in reply["tool_calls"]]


def _name(syntax: CallSyntax) -> str:
    opening = " ".join((syntax.start + syntax.head).split())
    for hole, word in ((NAME, "NAME"), (CALL_ID, "ID"), (INDEX, "N")):
        opening = opening.replace(hole, word)
    if not isinstance(syntax.arguments, ObjectArguments):
        return f"named arguments after {opening}"
    if opening == "<tool_call>":
        return "Hermes JSON"
    return f"JSON after {opening}" if opening else "bare JSON"
