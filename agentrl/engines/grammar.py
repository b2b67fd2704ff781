"""A grammar that a reply must follow, and where a reply stands in it. llguidance does the work."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from agentrl.errors import ConfigError, EngineError
from agentrl.models.allowed import from_bitmap

CACHED_GRAMMARS = 64
_METASPACE = {"type": "Metaspace"}
_SPACES_AND_BYTES = {
    "type": "Sequence",
    "decoders": [{"type": "Replace", "pattern": {"String": "\u2581"}, "content": " "}, {"type": "ByteFallback"}],
}
"""How llguidance must be told that tokens are plain text, with SentencePiece's mark for a space."""


class Vocabulary:
    """A tokenizer's tokens as bytes. Making one takes about a second, so it goes to other processes by its name."""

    def __init__(self, tokenizer: Any) -> None:
        from llguidance import LLTokenizer

        from agentrl.models.pretrained import portable_name

        self._name = portable_name(tokenizer.name_or_path)
        spec = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
        if (spec["decoder"] or _METASPACE)["type"] == "Metaspace":
            spec["decoder"] = _SPACES_AND_BYTES
        try:
            self.tokens = LLTokenizer(json.dumps(spec), eos_token=tokenizer.eos_token_id)
        except ValueError as error:
            raise ConfigError(f"replies cannot be constrained with this model's tokenizer: {error}") from error
        self.special = {text: i for text, i in tokenizer.get_added_vocab().items() if self.tokens.is_special_token(i)}
        """The tokens that a grammar must name by id, by their spelling. No text in a grammar matches them."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _vocabulary_named, (self._name,)


@cache
def _vocabulary_named(name: str) -> Vocabulary:
    from agentrl.models.pretrained import load_processor, tokenizer_of

    return Vocabulary(tokenizer_of(load_processor(name)))


@lru_cache(8)
def vocabulary_of(tokenizer: Any) -> Vocabulary:
    return Vocabulary(tokenizer)


@dataclass(frozen=True, kw_only=True)
class Grammar:
    lark: str
    """In llguidance's syntax. It covers the whole reply, with its stop token."""
    vocabulary: Vocabulary
    begun: Sequence[int] = ()
    """The reply so far, if it was interrupted."""

    def problem(self) -> str:
        """Why it cannot be used, or nothing."""
        return _at_start(self.lark, self.vocabulary).get_error()

    def matcher(self) -> Matcher:
        state = _at_start(self.lark, self.vocabulary).deep_copy()
        state.consume_tokens(list(self.begun))
        return Matcher(state)


@lru_cache(CACHED_GRAMMARS)
def _at_start(lark: str, vocabulary: Vocabulary) -> Any:
    from llguidance import LLMatcher, LLParserLimits

    state = LLMatcher(vocabulary.tokens, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
    state.compute_bitmask()  # Some limits are only met here.
    return state


class Matcher:
    """Follows one reply through a grammar."""

    def __init__(self, state: Any) -> None:
        self._state = state
        self.error: EngineError | None = None
        """Set if llguidance gave up. Only the end token is allowed from then on, and the reply must be dropped."""

    def allowed(self) -> bytes:
        """The tokens that may come next."""
        bitmap = self._state.compute_bitmask()
        if self._state.is_error():
            self.error = EngineError(f"the reply could not be held to its schema: {self._state.get_error():.300}")
        return from_bitmap(bitmap)

    def advance(self, token: int) -> bool:
        """Returns whether the token was allowed."""
        return self._state.consume_token(token)
