"""Find how a template spells tool calls, by having it write marked ones and comparing the texts.

With one argument it writes `lead VALUE trail`. What it puts between two arguments, or two calls, repeats the end of the
lead and the start of the trail, and so shows which markup belongs to an argument, to a call, or to all of the calls.
"""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from agentrl.chat import trials
from agentrl.chat.atoms import shared_end, shared_start, without_start
from agentrl.chat.cursor import Unreadable
from agentrl.chat.form_discovery import KEY_WORD, NUMBER, discover_forms
from agentrl.chat.literals import PYTHON, literal_value
from agentrl.chat.probing import Closers, written
from agentrl.chat.syntax import CALL_ID, INDEX, KEY, NAME, CallSyntax, Notation, ObjectArguments, ReplySyntax
from agentrl.chat.template import Template
from agentrl.chat.trials import ANSWER, REASONING, TOOL_NAME
from agentrl.messages import Message

_IDS = ("Zq7callia", "Zq7callib")
_ONE = {f"{KEY_WORD}a": NUMBER}
_OBJECT = re.compile(rf"""(?P<string>")?\{{(?:\s|\\n)*\\?["']{KEY}\\?["']:\s*{NUMBER}(?:\s|\\n)*\}}(?(string)")""")
_NUMBERED = r"(\D{1,3})(\d+)"
_ARGUMENTS = "\ue00f"


class MarkedCalls:
    """What the template writes for calls, with holes in place of the marked words."""

    def __init__(self, template: Template, closers: Closers, reply: ReplySyntax) -> None:
        self._template = template
        self._closers = closers
        self._reply = reply
        self._before_counters: list[str] = []
        """The text before each number that counts the calls."""
        if template.capabilities.parallel_calls:
            self._before_counters = _before_counters(self.write(_ONE), self.write(_ONE, _ONE))

    def write(self, *arguments: dict[str, Any], **fields: str) -> str:
        calls = [trials.call(each, call_id=call_id) for each, call_id in zip(arguments, _IDS, strict=False)]
        message: Message = {"role": "assistant", "content": "", "tool_calls": calls, **fields}
        text = written(self._template, self._closers, message)
        for words, hole in ((TOOL_NAME, NAME), ("|".join(_IDS), CALL_ID), (KEY_WORD + "[ab]", KEY)):
            text = re.sub(words, hole, text)
        if self._template.capabilities.named_ids:
            text = re.sub(rf"(?<={NAME}:)\d+", INDEX, text)
        for ahead in self._before_counters:
            text = re.sub(rf"(?<={re.escape(ahead)})\d+", INDEX, text)
        reply = self._reply
        empty_parts = (reply.thought_open, reply.thought_close, reply.header, reply.answer_open, reply.answer_close)
        return text if fields else without_start(text, *empty_parts, reply.header)


def _before_counters(one_call: str, two_calls: str) -> list[str]:
    """A second call adds a counter's next number. Numbered tags, such as [unused11], come again or not at all."""
    numbers = re.findall(_NUMBERED, one_call)
    added = Counter(re.findall(_NUMBERED, two_calls)) - Counter(numbers)
    return [ahead for ahead, n in numbers if (ahead, str(int(n) + 1)) in added and (ahead, n) not in added]


def discover_calls(template: Template, closers: Closers, reply: ReplySyntax) -> CallSyntax | None:
    """A likely syntax. The caller checks that it reads the template's calls back."""
    marked = MarkedCalls(template, closers, reply)
    with suppress(ValueError):  # A text does not have the parts that it is split into.
        syntax, mask = _one_call(marked)
        if template.capabilities.parallel_calls:
            syntax = _split_off_shared(syntax, mask(marked.write(_ONE, _ONE)))
        else:
            syntax = replace(syntax, tail=syntax.tail.removesuffix(reply.answer_close))
        with_text = _lead_in(marked.write(_ONE, content=ANSWER), ANSWER, syntax, mask)
        with_thought = _lead_in(marked.write(_ONE, reasoning_content=REASONING), REASONING, syntax, mask)
        return replace(
            syntax,
            named_ids=template.capabilities.named_ids or f"functions.{NAME}:{INDEX}" in syntax.head,
            after_text=with_text,
            after_thought=without_start(with_thought or "", reply.thought_close),
            without_arguments=_without_arguments(marked.write({}), syntax),
        )
    return None


def _one_call(marked: MarkedCalls) -> tuple[CallSyntax, Callable[[str], str]]:
    """The syntax of a reply with one call, and a function that hides the arguments of each marked call in a text."""
    text = marked.write(_ONE)
    if found := _OBJECT.search(text):
        before, after = _envelope(text[: found.start()], text[found.end() :])
        syntax = CallSyntax(
            head=text[: found.start() - len(before)],
            arguments=ObjectArguments(before=before, after=after, as_string=bool(found["string"])),
            tail=text[found.end() + len(after) :],
            notation=PYTHON if "'" in before + found[0] else Notation(),
        )
        return syntax, lambda other: other.replace(before + found[0] + after, _ARGUMENTS)
    lead, trail = text.split(str(NUMBER))
    _, middle, _ = marked.write(_ONE | {f"{KEY_WORD}b": NUMBER}).split(str(NUMBER))
    before = shared_end(lead, middle)
    after = shared_start(trail, middle.removesuffix(before))
    if KEY not in before:
        raise ValueError("the template does not name the arguments")
    head = lead.removesuffix(before)
    tail = trail.removeprefix(after)
    arguments, notation = discover_forms(
        lambda value: marked.write({f"{KEY_WORD}a": value}).removeprefix(head).removesuffix(tail)
    )
    arguments = replace(arguments, between=middle.removesuffix(before).removeprefix(after))
    syntax = CallSyntax(head=head, arguments=arguments, tail=tail, notation=notation)
    return syntax, lambda other: other.replace(f"{before}{NUMBER}{after}", _ARGUMENTS)


def _envelope(lead: str, trail: str) -> tuple[str, str]:
    """The text around the arguments that makes the whole call one JSON object, with the tool's name as a value."""
    for start in (at for at, character in enumerate(lead) if character == "{"):
        for end in (at + 1 for at, character in enumerate(trail) if character == "}"):
            with suppress(Unreadable):
                call = literal_value(f"{lead[start:]}{{}}{trail[:end]}".replace(INDEX, "0"))
                inner = [item for value in call.values() if isinstance(value, dict) for item in value.values()]
                if NAME in [*call.values(), *inner]:
                    return lead[start:], trail[:end]
    return "", ""


def _split_off_shared(syntax: CallSyntax, two_calls: str) -> CallSyntax:
    """Tell the markup of each call from that around them all."""
    _, middle, _ = two_calls.split(_ARGUMENTS)
    tail = shared_start(syntax.tail, middle)
    head = shared_end(syntax.head, middle.removeprefix(tail))
    between = middle.removeprefix(tail).removesuffix(head)
    start = syntax.head.removesuffix(head)
    end = syntax.tail.removeprefix(tail)
    return replace(syntax, start=start, head=head, tail=tail, between=between, end=end)


def _lead_in(text: str, word: str, syntax: CallSyntax, mask: Callable[[str], str]) -> str | None:
    """What a text has between `word` and its calls. None if the word does not come before them."""
    before_arguments, has_call, _ = mask(text).partition(_ARGUMENTS)
    _, has_word, lead = before_arguments.partition(word)
    if not (has_call and has_word):
        return None
    return lead.removesuffix(shared_end(lead, syntax.start + syntax.head))


def _without_arguments(text: str, syntax: CallSyntax) -> str:
    call = text.removeprefix(syntax.start).rstrip().removesuffix(syntax.end.strip())
    has_envelope = isinstance(syntax.arguments, ObjectArguments) and syntax.arguments.before
    is_usual = has_envelope or "".join(call.split()).startswith("".join(syntax.head.split()))
    return "" if is_usual or NAME not in call else call
