"""Compare literals, and turn them into patterns, in units that are never cut in half: tags, words and spaces."""

import re
from collections.abc import Iterable
from itertools import takewhile

from agentrl.chat.syntax import CALL_ID, INDEX, KEY, NAME

TAG = re.compile(r"<[^<>\n]{1,80}>|\[/?[A-Za-z][^\[\](){},\n]{0,60}\]|[◁⟦【«][^\n▷⟧】»]{1,80}[▷⟧】»]")
SPACE = r"\s{0,200}+"
"""Repeats are bounded, so that a pattern which waits for more text never looks far back."""
NEVER = r"[^\x00-\U0010ffff]"
"""Matches nothing. The usual class for that, neither a space nor a non-space, matches anything in older `regex`."""
NAME_PATTERN = r"(?P<name>[\w.:-]{1,128})"
"""A tool's name."""

_ATOM = re.compile(rf"{TAG.pattern}|\w+|\s+|.", re.DOTALL)
_WORD = re.compile(rf"[\w{NAME}{CALL_ID}{INDEX}{KEY}]+")
_HOLES = {
    NAME: NAME_PATTERN,
    CALL_ID: r"(?P<id>[\w.:-]{1,64})",
    INDEX: r"(?P<index>\d{1,9})",
}
_BARE_KEY = r"(?P<key>-{0,2}[\w$@][\w$@./-]{0,99}(?: [\w-]{1,99}){0,9})"
_ENCLOSED_KEY = r'(?P<key>[^<>"\s/][^<>"⟧】»\n]{0,199}?)'


def atoms(text: str) -> list[str]:
    return _ATOM.findall(text)


def is_tag(atom: str) -> bool:
    return bool(TAG.fullmatch(atom))


def shared_start(first: str, second: str) -> str:
    return "".join(_shared(atoms(first), atoms(second)))


def shared_end(first: str, second: str) -> str:
    return "".join(reversed(_shared(reversed(atoms(first)), reversed(atoms(second)))))


def _shared(first: Iterable[str], second: Iterable[str]) -> list[str]:
    return [one for one, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]


def beyond(start: str, text: str) -> str:
    """What `text` has after as much of `start` as it begins with. They may differ in their spaces."""
    rest = text
    for atom in atoms(start):
        if atom.isspace():
            rest = rest.removeprefix(atom)
        elif atoms(rest.lstrip()[:100])[:1] == [atom]:
            rest = rest.lstrip().removeprefix(atom)
        else:
            break
    return rest


def without_start(text: str, *starts: str) -> str:
    """`text`, less each of `starts` in turn that it begins with."""
    for start in filter(None, map(str.strip, starts)):
        if text.lstrip().startswith(start):
            text = text.lstrip().removeprefix(start)
    return text


def through_first_tag(text: str) -> str:
    tag = TAG.search(text)
    return text[: tag.end()] if tag else text


def pattern_of(literal: str) -> str:
    """A pattern for a literal, with a named group for each hole. Spaces within it may vary; outer ones are left out."""
    ahead = literal.partition(KEY)[0]
    holes = _HOLES | {KEY: _ENCLOSED_KEY if set(ahead) & set("<[⟦【«") or ahead.endswith('"') else _BARE_KEY}
    pattern = previous = ""
    spaced = False
    for atom in atoms(literal.strip()):
        if atom.isspace():
            spaced = True
            continue
        if _WORD.fullmatch(previous) and _WORD.fullmatch(atom):
            pattern += r"\s{1,200}+" if spaced else ""
        elif previous and (spaced or not _joined(previous, atom)):
            pattern += SPACE
        pattern += "".join(holes.get(character) or re.escape(character) for character in atom)
        previous = atom
        spaced = False
    return pattern


def _joined(first: str, second: str) -> bool:
    """Whether a space between two atoms would change what they say, as it does just inside quotes."""
    return not (is_tag(first) or is_tag(second) or first in "[{(,:" or second in "]}),{")


def either(*patterns: str) -> str:
    """A pattern for any of those that are not empty."""
    return f"(?:{'|'.join(filter(None, patterns)) or NEVER})"
