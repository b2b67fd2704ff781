"""Guessing how a reply goes on, from its own context and from other replies.

A pass of few tokens mostly waits for the weights, so it computes guessed tokens almost for free. They only ever provide
logits early: each token is still drawn from its own distribution, by the sequence's own stream.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from agentrl.engines.embedded.decoding import Decoding

MATCHES = (1, 2, 3, 5, 8, 16)
"""The lengths of a sequence's end that are looked for."""
LONGEST_DRAFT = 16
REMEMBERED_TOKENS = 2**14
"""Of finished replies."""
FREE_ROWS = 12
"""Reading the weights takes a CPU about as long as multiplying so many tokens by them."""
MOST_ROWS = 2 * FREE_ROWS
"""In a larger pass, guesses save less than the search for them takes."""
LEAST_CHANCE = 0.3
_BETWEEN = chr(0x10FFFF)
"""Parts the remembered replies. No vocabulary has this id."""


@dataclass(frozen=True)
class _Guess:
    source: int
    matched: int
    """How many tokens before it agree with the sequence's last."""
    tokens: str

    def kind(self, place: int) -> tuple[int, int]:
        """Guessed tokens of one kind are right about equally often."""
        return self.source, min(self.matched + place, MATCHES[-1])


class Drafter:
    """Tokens are held as characters, so that a search is `str.rfind`."""

    def __init__(self, banned_ids: Collection[int]) -> None:
        self._banned = {_BETWEEN, *map(chr, banned_ids)}
        self._replies = ""
        self._latest: dict[Decoding, tuple[str, list[_Guess]]] = {}
        """A sequence's tokens when it was last guessed for, and those guesses."""
        self._tried: Counter[tuple[int, int]] = Counter()
        self._right: Counter[tuple[int, int]] = Counter()

    def draft(self, sequence: Decoding, rows: int) -> list[int]:
        """The next tokens that are likely enough to be worth computing, in a pass that samples at so many rows."""
        if rows > MOST_ROWS:
            return []
        text = self._catch_up(sequence)
        guesses = [guess for source in enumerate((text, self._replies)) if (guess := _guess(text, *source))]
        self._latest[sequence] = text, guesses
        # A guess costs a row. If it is right, it saves that row, and the sequence's share of reading the weights.
        least = max(LEAST_CHANCE, rows / (rows + FREE_ROWS))
        return max((self._likely(guess, least) for guess in guesses), key=lambda pair: pair[0], default=(0, []))[1]

    def finish(self, sequence: Decoding) -> None:
        text = self._catch_up(sequence)
        reply = text[max(0, len(sequence.request.prompt) - MATCHES[-1]) :]
        self._replies = (self._replies.replace(reply + _BETWEEN, "") + reply + _BETWEEN)[-REMEMBERED_TOKENS:]

    def _likely(self, guess: _Guess, least: float) -> tuple[float, list[int]]:
        """How many are expected to be right, of the first tokens that each have at least this chance; and those."""
        chance = 1.0
        expected = 0.0
        tokens = []
        for place, token in enumerate(guess.tokens):
            kind = guess.kind(place)
            chance *= (self._right[kind] + 1) / (self._tried[kind] + 2)
            if chance < least or token in self._banned:
                break
            expected += chance
            tokens.append(ord(token))
        return expected, tokens

    def _catch_up(self, sequence: Decoding) -> str:
        """All of its tokens. Those that are new show how good the last guesses were, computed or not."""
        text, guesses = self._latest.pop(sequence, ("", []))
        new = "".join(map(chr, sequence.ids[len(text) :]))
        for guess in guesses:
            for place, (guessed, sampled) in enumerate(zip(guess.tokens, new, strict=False)):
                self._tried[guess.kind(place)] += 1
                if guessed != sampled:
                    break
                self._right[guess.kind(place)] += 1
        return text + new


def _guess(text: str, source: int, searched: str) -> _Guess | None:
    """What followed the longest end of `text` that is found, where it came last."""
    guess = None
    for length in MATCHES:
        start = searched.rfind(text[-length:], 0, -1) if length <= len(text) else -1
        if start < 0:
            break
        guess = _Guess(source, length, searched[start + length : start + length + LONGEST_DRAFT])
    return guess
