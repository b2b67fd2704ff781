"""Learn from a template's own output how its replies end, and what a model would write for a given reply."""

import re
from dataclasses import dataclass
from itertools import takewhile
from typing import Self

from agentrl.chat import trials
from agentrl.chat.atoms import beyond
from agentrl.chat.codec import any_of
from agentrl.chat.template import Template
from agentrl.chat.trials import ANSWER, ARGUMENT, QUESTION, REASONING, RESULT, TOOLS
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
        prompt = template.attempt([trials.user()], TOOLS)
        with_call = template.attempt([trials.user(), trials.exchange(ARGUMENT)[0]], TOOLS, for_reply=False)
        inside += marks.findall(after_prompt(prompt, with_call).partition(ARGUMENT)[0]) if ARGUMENT in with_call else []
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
        prompt = prompt.partition(QUESTION)[2]
        whole = whole.partition(QUESTION)[2]
    return beyond(prompt, whole)
