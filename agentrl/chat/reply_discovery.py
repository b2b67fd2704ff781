"""Find the markup around thoughts and answers, from what a template writes for marked replies."""

import re
from dataclasses import replace

from agentrl.chat import trials
from agentrl.chat.atoms import TAG, through_first_tag, without_start
from agentrl.chat.habits import HIDDEN_THOUGHTS
from agentrl.chat.probing import Closers, written
from agentrl.chat.syntax import ReplySyntax
from agentrl.chat.template import Template
from agentrl.chat.trials import ANSWER, ARGUMENT, QUESTION, REASONING, TOOLS


def discover_reply(template: Template, closers: Closers) -> ReplySyntax:
    syntax = _shown_thought(template, closers) or _hidden_thought(template)
    lead, found, trail = written(template, closers, trials.answer()).partition(ANSWER)
    if not found:
        return syntax
    lead = without_start(lead, syntax.thought_open, syntax.thought_close, syntax.header)
    return replace(syntax, answer_open=lead if lead.strip() else "", answer_close=trail if trail.strip() else "")


def _shown_thought(template: Template, closers: Closers) -> ReplySyntax | None:
    """Some templates show a thought only before a call."""
    prompt = template.attempt([trials.user()], TOOLS).rpartition(QUESTION)[2]
    for reply in (trials.answer(reasoning=True), trials.exchange(ARGUMENT, reasoning=True)[0]):
        whole = template.attempt([trials.user(), reply], TOOLS, for_reply=False).rpartition(QUESTION)[2]
        before, found, after = whole.partition(REASONING)
        if not found or ANSWER in before:
            continue
        opener = _opener(prompt, before, written(template, closers, reply).partition(REASONING)[0])
        between, answers, _ = after.partition(ANSWER)
        closer = _closer(between, opener)
        if not opener or not closer or ARGUMENT in closer:
            continue
        rest = between.partition(closer)[2]
        header = _from_tags(prompt)[-1].strip()
        return ReplySyntax(
            thought_open=opener,
            thought_close=closer,
            after_thought=rest if answers else "",
            header=header if rest.lstrip().startswith(header) else "",
        )
    return None


def _opener(prompt: str, before: str, sampled: str) -> str:
    """`before` is all that comes between the question and the thought, and `sampled` is what the model writes of it."""
    if sampled.strip() and before.endswith(sampled):
        return sampled.strip()
    if prompt.startswith(before) and (words := prompt[len(before) :].strip()) and not TAG.search(words):
        return words  # Only the prompt has them, as in "Here are my reasoning steps:".
    # It is in the prompt. Its last tag may be one that ends every mark, and then tells nothing by itself.
    endings = reversed(_from_tags(before.rstrip()))
    return next((ending for ending in endings if before.count(ending) == 1), "")


def _closer(between: str, opener: str) -> str:
    """The first tag, with the opener's word if that follows it, as in `<|close|>think<|sep|>`."""
    closer = through_first_tag(between)
    named = re.match(rf"(\w+)(?:{TAG.pattern})", between[len(closer) :])
    return (closer + named[0] if named and named[1] in opener else closer).strip()


def _from_tags(text: str) -> list[str]:
    """Each ending of `text` that begins with a tag, the longest first. At least one, which may be empty."""
    return [text[tag.start() :] for tag in TAG.finditer(text)] or [""]


def _hidden_thought(template: Template) -> ReplySyntax:
    """Some templates never show a thought, and only open it for the model or cut it out of old replies."""
    source = "".join(template.sources.values())
    names = re.findall(r"</?((?:\w+[:|])?think(?::\w+)?)>", source)
    known = [*(pair for pair in HIDDEN_THOUGHTS if pair[0] in source), *((f"<{name}>", f"</{name}>") for name in names)]
    return ReplySyntax(thought_open=known[0][0], thought_close=known[0][1]) if known else ReplySyntax()
