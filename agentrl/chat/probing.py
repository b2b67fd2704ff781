"""Learn from a template's own output how its replies end, and how they spell reasoning and calls."""

import json
import re
from dataclasses import dataclass
from itertools import takewhile
from typing import Self

from agentrl.chat import formats, trials
from agentrl.chat.codec import any_of, common_start
from agentrl.chat.formats import Fields
from agentrl.chat.normalise import arguments_of
from agentrl.chat.parsing import ReplyParser
from agentrl.chat.template import Template
from agentrl.chat.trials import ANSWER, ARGUMENT, QUESTION, REASONING, RESULT, TOOL_NAME, TOOLS
from agentrl.messages import Message

_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


@dataclass(frozen=True, kw_only=True)
class Closers:
    """The control tokens that end a reply, or the tags that do where the vocabulary has no token for them."""

    any: re.Pattern[str]
    """Every one of them, as the template writes them in the middle of a conversation or at its end."""
    stops: frozenset[str]
    """Those at which sampling ends. gpt-oss's <|end|> is not one: it also ends reasoning."""
    replaceable: frozenset[str]
    """Those that another sampled stop token can stand in for. GLM's <|user|> is not one: it opens the next turn."""
    stop_or_eos: re.Pattern[str]

    @classmethod
    def probe(cls, template: Template) -> Self:
        marks = template.codec.control

        def tokens(messages: list[Message], after: str, before: str = "\0", for_reply: bool = True) -> list[str]:
            text = template.attempt([trials.user(), *messages], TOOLS, for_reply=for_reply)
            return marks.findall(text.partition(after)[2].partition(before)[0])

        if not tokens([trials.answer(), trials.user()], ANSWER, QUESTION):
            marks = re.compile(f"{marks.pattern}|{_TAG.pattern}")
        last = tokens([trials.answer()], ANSWER, for_reply=False)
        middle = tokens([trials.answer(), trials.user()], ANSWER, QUESTION)
        shared = [a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(last, middle, strict=False))]
        always_prompts = tokens([], QUESTION) == tokens([], QUESTION, for_reply=False)
        closers = (shared[:1] if always_prompts else shared[-1:]) or [*last[:1], *middle[:1]]
        replaceable = frozenset(closers if last else ())
        after_call = tokens(trials.exchange(ARGUMENT), ARGUMENT, RESULT)
        if not set(after_call) & set(closers):
            calls = trials.exchange(ARGUMENT, ANSWER)[:1]
            between_calls = tokens(calls, ARGUMENT, ANSWER) if template.capabilities.parallel_calls else []
            closers += [token for token in after_call if token not in between_calls][:1]
        inside = tokens([trials.answer(reasoning=True)], REASONING, ANSWER, for_reply=False)
        stops = frozenset(closers) - set(inside)
        stop_or_eos = any_of([*stops, *filter(None, [template.codec.tokenizer.eos_token])])
        return cls(any=any_of(closers), stops=stops, replaceable=replaceable, stop_or_eos=stop_or_eos)


def written(template: Template, closers: Closers, reply: Message) -> str:
    """What a model would write, up to its stop token, for the template to show `reply`."""
    prompt = template.attempt([trials.user()], TOOLS)
    whole = template.attempt([trials.user(), reply], TOOLS, for_reply=False)
    return closers.stop_or_eos.split(after_prompt(prompt, whole))[0]


def after_prompt(prompt: str, whole: str) -> str:
    """What `whole` has beyond `prompt`, or beyond as much of it as it begins with."""
    if QUESTION in prompt and QUESTION in whole:  # What comes before may change with the reply.
        prompt, whole = prompt.partition(QUESTION)[2], whole.partition(QUESTION)[2]
    shared = common_start(prompt, whole)
    if shared != prompt:
        shared = re.sub(r"[<\[][^<>\[\]]*\Z", "", shared)  # Not half of a tag.
    return whole[len(shared) :]


def reply_fields(template: Template, closers: Closers) -> Fields:
    """The fields for all of a reply but its calls."""
    fields = _reasoning_fields(template, closers)
    content = ReplyParser(fields).parse(written(template, closers, trials.answer()), []).content
    lead, _, trail = content.partition(ANSWER)
    wrappers = _TAG.findall(lead + trail) if _TAG.search(trail) else []  # As in <answer>...</answer>.
    tags = [*wrappers, *(closers.stops - template.codec.control_ids.keys())]
    return fields | (formats.markup(any_of(tags).pattern, "wrapper") if tags else {})


def _reasoning_fields(template: Template, closers: Closers) -> Fields:
    text = written(template, closers, trials.answer(reasoning=True))
    known = [fields for markup, fields in formats.REPLY_FORMATS.items() if markup in text]
    # The opening tag may be in the prompt.
    shown = text if known else template.attempt([trials.user(), trials.answer(reasoning=True)], [], for_reply=False)
    tags = re.search(rf"([<\[][^<>\[\]]+[>\]])\s*{REASONING}\s*(\S+?)\s*{ANSWER}", shown)
    if tags and not any(ReplyParser(fields).parse(text, []).reasoning == REASONING for fields in known):
        return formats.reasoning_between(*tags.groups())
    # Some templates never show reasoning, and only open it for the model or cut it out of old replies.
    source = "".join(template.sources.values())
    known += [fields for markup, fields in formats.REPLY_FORMATS.items() if markup in source]
    return known[0] if known else {}


def call_format(template: Template, closers: Closers, candidates: dict[str, Fields], rest: Fields) -> str | None:
    """The first candidate that reads back the calls which the template wrote, leaving nothing over."""
    reply = trials.exchange(ARGUMENT, "two words")[0]
    reply["tool_calls"] = reply["tool_calls"][: 2 if template.capabilities.parallel_calls else 1]
    text = written(template, closers, reply)
    expected = [(TOOL_NAME, arguments_of(call)) for call in reply["tool_calls"]]
    for name, fields in candidates.items():
        parsed = ReplyParser(rest | fields).parse(text, TOOLS)
        found = [(call["name"], json.loads(call["arguments"])) for call in parsed.calls]
        if found == expected and not parsed.malformed:
            return name
    return None


def delimited_json(template: Template, closers: Closers) -> dict[str, Fields]:
    """A candidate for a template that writes a call as JSON between tags of its own."""
    text = written(template, closers, trials.exchange(ARGUMENT)[0])
    found = re.search(r"(<[^<>]+>|\[\w+\])\s*(?:\[\s*\{.*\}\s*\]|\{.*\})\s*(<[^<>]+>|\[/?\w+\]|\S*)", text, re.DOTALL)
    return {f"JSON after {found[1]}": formats.json_between(found[1], found[2])} if found else {}
