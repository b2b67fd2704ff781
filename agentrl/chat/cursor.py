"""Match patterns in a text that is still being written.

Readers are generators, which yield when they need more text. A match is given only once no further text could change
it, so a reply is read the same whether it comes whole or token by token.
"""

from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeAlias, TypeVar

import regex

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Match: TypeAlias = "regex.Match[str]"
Emit: TypeAlias = Callable[[str], None]


class Unreadable(ValueError):
    """The text is not what the format allows here."""


@lru_cache(maxsize=4096)
def _compiled(pattern: str) -> "regex.Pattern[str]":
    return regex.compile(pattern, regex.DOTALL)


def _undecided(pattern: str) -> "regex.Pattern[str]":
    """Never matches in full, and matches partly just where `pattern` runs into the end of the text."""
    return _compiled(rf"(?:{pattern})\Z.")


class Cursor:
    def __init__(self, text: str = "", *, finished: bool = False) -> None:
        self.text = text
        self.finished = finished
        self.was_cut = False
        """Whether the text was ended by a limit, and not by the model."""
        self.at = 0

    def peek(self, pattern: str) -> Reading["Match | None"]:
        while not self.finished and _undecided(pattern).match(self.text, self.at, partial=True):
            yield
        return _compiled(pattern).match(self.text, self.at)

    def take(self, pattern: str) -> Reading["Match | None"]:
        """Step over `pattern`, if it comes next."""
        found = yield from self.peek(pattern)
        if found:
            self.at = found.end()
        return found

    def expect(self, pattern: str, problem: str) -> Reading[Match]:
        found = yield from self.take(pattern)
        if not found:
            raise Unreadable(problem)
        return found

    def until(self, pattern: str, emit: Emit) -> Reading["Match | None"]:
        """Pass text to `emit` up to the next match, and stop before that. None if the text ends first."""
        while True:
            found = _compiled(pattern).search(self.text, self.at)
            open_match = None if self.finished else _undecided(pattern).search(self.text, self.at, partial=True)
            sure = open_match.start() if open_match else len(self.text)
            is_final = self.finished or (found is not None and found.start() < sure)
            end = found.start() if found and is_final else sure
            if end > self.at:
                emit(self.text[self.at : end])
                self.at = end
            if is_final:
                return found
            yield

    def to_end(self) -> Reading[None]:
        """Wait until the text is whole, without moving."""
        while not self.finished:
            yield


def ignore(text: str) -> None:
    """An `Emit` for text that is stepped over."""


def first_match(pattern: str, text: str) -> "Match | None":
    """Search a finished text."""
    return _compiled(pattern).search(text)
