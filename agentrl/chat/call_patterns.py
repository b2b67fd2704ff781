"""The patterns that find calls in a reply, made from a `CallSyntax`."""

import re
from dataclasses import astuple

from agentrl.chat.atoms import SPACE, TAG, atoms, either, is_tag, pattern_of, through_first_tag
from agentrl.chat.habits import ARGUMENT_KEYS, NAME_KEYS, Habits
from agentrl.chat.keyed_arguments import KeyedPatterns
from agentrl.chat.syntax import CALL_ID, NAME, CallSyntax, KeyedArguments, ObjectArguments, ReplySyntax

_JSON_KEY = r"""["']([^"']+)["']\s*:\s*"""


class Envelope:
    """The keys of a JSON object that holds a whole call."""

    def __init__(self, syntax: ObjectArguments) -> None:
        text = syntax.before + syntax.after
        self.name_keys = {*NAME_KEYS, *re.findall(f"{_JSON_KEY}.{NAME}", text)}
        self.argument_keys = {*ARGUMENT_KEYS, re.findall(_JSON_KEY, syntax.before)[-1]}
        self.id_keys = set(re.findall(f"{_JSON_KEY}.{CALL_ID}", text))
        self.other_keys = {"type", "id", "function", *re.findall(_JSON_KEY, text)}


class CallPatterns:
    def __init__(self, syntax: CallSyntax, reply: ReplySyntax, habits: Habits) -> None:
        self.syntax = syntax
        arguments = syntax.arguments
        self.envelope = Envelope(arguments) if isinstance(arguments, ObjectArguments) and arguments.before else None
        self.has_late_id = CALL_ID in syntax.tail
        self.has_closing_tag = bool(TAG.search(syntax.tail))

        head = (habits.head or pattern_of(syntax.head)) + (SPACE + r"\{" if self.envelope else "")
        self.tail = pattern_of(syntax.tail)
        head = either(head, f"(?P<whole>{pattern_of(syntax.without_arguments)})" if syntax.without_arguments else "")
        lead = "".join(f"(?:{pattern_of(text)}{SPACE})?" for text in (syntax.after_text or "", syntax.start))
        self.first = lead + habits.before_head + head
        self.next = "" if syntax.between is None else SPACE + pattern_of(syntax.between) + SPACE + head
        self._allow_shared_wrapper()
        self.next = either(self.next)
        self.end = _end_pattern(syntax.end)
        self.after_call = "" if self.has_closing_tag or not self.end else either(self.next, self.end)
        """What must follow a call that has no closing tag of its own, for it to count as whole."""
        self.keyed = None
        if isinstance(arguments, KeyedArguments):
            ends_reply = not (self.has_closing_tag or self.end)
            after_call = either(self.next, SPACE + r"(?:\Z|\n|<)") if ends_reply else self.after_call
            self.keyed = KeyedPatterns(arguments, self.tail, after_call, self.next)
        self._find_openings(reply, habits)

    def _allow_shared_wrapper(self) -> None:
        """Models put two calls within one outer tag, where the template gives each its own."""
        openers = TAG.findall(self.syntax.head)
        closers = TAG.findall(self.syntax.tail)
        self.inner_opener = ""
        if len(openers) > 1 and len(closers) > 1 and NAME in openers[-1] and self.syntax.head.endswith(openers[-1]):
            self.inner_opener = pattern_of(openers[-1])
            unnamed = self.inner_opener.replace("?P<name>", "?:")
            self.tail = either(self.tail, f"{pattern_of(closers[0])}(?={SPACE}{unnamed})")
            self.next = either(self.next, f"(?<={pattern_of(closers[0])}){SPACE}{self.inner_opener}")

    def _find_openings(self, reply: ReplySyntax, habits: Habits) -> None:
        """Set the patterns for text that commits a reply to a call, which is then either read or malformed."""
        syntax = self.syntax
        elsewhere = set(atoms(" ".join(astuple(reply))))
        whole = (syntax.start + syntax.head).strip()
        by_name = whole.startswith((NAME, f"<{NAME}>")) and not TAG.search(whole.removeprefix(f"<{NAME}>"))
        tagged = [text.strip() for text in (whole, syntax.head) if TAG.search(text) and not by_name]
        openings = [_telling_start(text, elsewhere) for text in tagged]
        untagged = "" if tagged or habits.opening else habits.before_head + self._untagged_opening()
        after_text = f"(?:{pattern_of(syntax.after_text or '')}{SPACE})?"
        self.opening = either(habits.opening, *(after_text + pattern_of(o) for o in openings if o[0] != NAME))
        """Anywhere in the reply."""
        self.opening_at_start = either(self.opening, "" if by_name else untagged, *map(pattern_of, openings))
        """At the start of the reply, or of a part of it."""
        if whole.startswith(NAME):  # Not within a sentence.
            after_text = either(pattern_of(syntax.after_text or ""), r"(?<=(?:\A|[\n>]) ?)")
        may_follow_text = untagged and (by_name or syntax.after_text is not None)
        self.opening_by_name = either(after_text + untagged if may_follow_text else "")
        """Could be ordinary text, so it counts only if it names one of the tools."""

    def _untagged_opening(self) -> str:
        syntax = self.syntax
        opening = pattern_of(syntax.start + syntax.head) + SPACE
        if self.keyed:
            is_telling = syntax.head.strip()[-1:] != NAME or any(atom.isalpha() for atom in atoms(syntax.head))
            return opening if is_telling else opening + either(self.keyed.any_before, self.tail)
        if isinstance(syntax.arguments, ObjectArguments) and self.envelope:
            members = pattern_of(syntax.arguments.before.removeprefix("{"))
            return rf'{opening}\{{{SPACE}(?:"type":{SPACE}"function",{SPACE})?{members}'
        return opening + r'["{]'


def _end_pattern(end: str) -> str:
    """For what follows all calls. Only its first tag has to be written."""
    if not end.strip():
        return ""
    closer = through_first_tag(end)
    return f"{SPACE}{pattern_of(closer)}(?:{SPACE}{pattern_of(end.removeprefix(closer))})?"


def _telling_start(text: str, elsewhere: set[str]) -> str:
    """The shortest start of `text` that has a tag, and something that no other markup of a reply has."""
    parts = atoms(text)
    tag = next(at for at, atom in enumerate(parts) if is_tag(atom))
    telling = (at for at, atom in enumerate(parts) if atom not in elsewhere and (is_tag(atom) or atom.isidentifier()))
    start = "".join(parts[: max(tag, next(telling, len(parts))) + 1])
    # A tag that holds the name tells as much before it, so a call with a broken name is reported too.
    ahead = start.partition(NAME)[0]
    return ahead if len(ahead) > 8 and ahead.count("<") > ahead.count(">") else start
