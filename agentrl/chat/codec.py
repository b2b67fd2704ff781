"""Text to ids, such that only the template can write a control token."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from os.path import commonprefix
from typing import Any

from agentrl.chat.normalise import well_formed

SEAM = "\ufdd0"
"""A Unicode noncharacter. It is put inside a control token's spelling, and each side of it is encoded alone."""


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern for the longest of `texts` that fits."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def common_start(first: str, second: str) -> str:
    return commonprefix([first, second])  # noqa: RUF071 (characters are meant)


class Codec:
    def __init__(self, tokenizer: Any, markup: str) -> None:
        """`markup` is the template's source. An added token that it does not use, such as `<table>`, is a word."""
        added = {token.content: (token_id, token.special) for token_id, token in tokenizer.added_tokens_decoder.items()}
        self.tokenizer = tokenizer
        self.control_ids = {
            text: token_id
            for text, (token_id, special) in added.items()
            # Some templates assemble their tokens from pieces, as in '<|' + role + '|>'.
            if text.strip() and (special or text in markup or text.startswith(("<|", "<\uff5c")))
        }
        self.control = any_of(self.control_ids)
        self._special = any_of(text for text in self.control_ids if added[text][1])

    def escape(self, value: Any, *, only_special: bool = False) -> Any:
        """Copy JSON data, with every control token in it made plain text."""
        if isinstance(value, str):
            pattern = self._special if only_special else self.control
            value = value.replace(SEAM, "\ufffd")
            pieces = []
            start = 0
            while found := pattern.search(value, start):  # From its second character on: spellings can overlap.
                pieces.append(value[start : found.start() + 1])
                start = found.start() + 1
            return SEAM.join([*pieces, value[start:]])
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list | tuple) else value

    def encode(self, text: str, after: str = "") -> list[int]:
        """The ids that `text` has when it follows `after`.

        Some tokenizers add a space at the start of a text, and some tokens swallow the space after them.
        """
        encode = cache(self._encode)  # Hostile text repeats itself.
        ids: list[int] = []
        for piece in text.split(SEAM):
            lead = encode(after)
            both = encode(after + piece)
            ids += both[len(lead) :] if both[: len(lead)] == lead else encode(piece)
            after = "\n"
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(well_formed(text), add_special_tokens=False, verbose=False) if text else []
