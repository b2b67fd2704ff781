"""Writing a grammar in llguidance's Lark syntax.

Its lexer takes the longest match and never goes back. So markup is written a character at a time, which leaves every
choice to the parser, and free text is one lexeme that says itself where it ends.
"""

import json
import re
from collections.abc import Iterable, Mapping

from agentrl.chat.codec import any_of
from agentrl.chat.syntax import CALL_ID, INDEX
from agentrl.sampling import SchemaError

ANY_TEXT = "/(?s:.*)/"
_ANY_BYTES = r"(~/[^\s\S]/)"
"""llguidance sees at once that nothing lies outside this. With `ANY_TEXT` it searches, and gives up on long strings."""
MAX_CHARACTERS = 2_000_000
_HOLES = {INDEX: "/[0-9]/{1,3}", CALL_ID: "/[A-Za-z0-9]/{9}"}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"


def without(texts: Iterable[str], terminal: str = ANY_TEXT) -> str:
    """A terminal for the text that fits `terminal`, and holds none of `texts`."""
    unwanted = " | ".join(quoted(text) for text in dict.fromkeys(texts) if text)
    return f"({terminal} & ~({_ANY_BYTES} ({unwanted}) {_ANY_BYTES}))" if unwanted else terminal


class Lark:
    """Collects rules. Each method returns an expression to use in other rules."""

    def __init__(self, special: Mapping[str, int]) -> None:
        """`special` has the tokens that no text matches, by their spelling."""
        self._special = special
        self._special_pattern = any_of(special)
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._characters = 0

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, *alternatives: str) -> str:
        return self._define("rule", " | ".join(each.strip() or '""' for each in dict.fromkeys(alternatives)))

    def terminal(self, body: str) -> str:
        return self._define("TERMINAL", body)

    def shortest(self, body: str) -> str:
        """A terminal that ends at its first match, even if another could go on."""
        return self._define("shortest", self.terminal(body), "[lazy]")

    def literal(self, markup: str) -> str:
        """Markup, in which the spelling of a special token means that token."""
        parts: list[str] = []
        while markup:
            plain, markup = self.split_plain(markup)
            parts += map(quoted, plain)
            if found := self._special_pattern.match(markup):
                parts.append(f"<[{self._special[found[0]]}]>")
                markup = markup[found.end() :]
            elif markup:
                parts.append(_HOLES[markup[0]])
                markup = markup[1:]
        return " ".join(parts)

    def opening(self, markup: str) -> str:
        """Markup that begins a part of the reply. Models differ in the whitespace before it, so that is optional."""
        rest = markup.lstrip("\n")
        return f'"\\n"{{0,{max(2, len(markup) - len(rest))}}} " "? {self.literal(rest)}'

    def filled(self, markup: str, hole: str, expression: str) -> str:
        return f" {expression} ".join(map(self.literal, markup.split(hole)))

    def word(self, text: str) -> str:
        """A user's text, such as a tool's name. It stays text, whatever it spells."""
        return " ".join(map(quoted, text))

    def anything_but(self, ids: Iterable[int]) -> str:
        """Any text and any special tokens, except these."""
        others = ",".join(map(str, sorted(set(self._special.values()) - set(ids))))
        return f"({self.terminal('/(?s:.+)/')}{f' | <[{others}]>' if others else ''})*"

    def split_plain(self, markup: str) -> tuple[str, str]:
        """The markup before its first special token or hole, and the rest."""
        found = (self._special_pattern.search(markup), re.search("|".join(_HOLES), markup))
        end = min((each.start() for each in found if each), default=len(markup))
        return markup[:end], markup[end:]

    def first_tag(self, markup: str) -> str:
        """The start of some markup, as far as it takes to recognise it."""
        markup = markup.lstrip()
        tag = self._special_pattern.match(markup) or re.match(r"<[^<>\s]+>|\[[A-Z_/]+\]", markup)
        return tag[0] if tag else self.split_plain(markup)[0]

    def text_until(self, markup: str, text: str = ANY_TEXT) -> str:
        """Free text, and then the markup. The text takes in any whitespace that the markup starts with."""
        markup = markup.lstrip()
        tag = self.first_tag(markup)
        if tag in self._special:
            return f"{self.terminal(without([tag], text))}? {self.literal(markup)}"
        return f"{self.shortest(f'{text} {quoted(tag)}')} {self.literal(markup.removeprefix(tag))}"

    def _define(self, kind: str, body: str, options: str = "") -> str:
        if (kind, body) not in self._names:
            self._characters += len(body)
            if self._characters > MAX_CHARACTERS:
                raise SchemaError(f"the schemas together need a grammar of more than {MAX_CHARACTERS:,} characters")
            self._names[kind, body] = f"{kind}_{len(self._names)}"
            self._lines.append(f"{self._names[kind, body]}{options}: {body}")
        return self._names[kind, body]
