"""How one reply is drawn from the model."""

import hashlib
import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

from agentrl.errors import ConfigError


class SchemaError(ConfigError):
    """A JSON schema cannot be enforced, or is past a limit. The message names the part."""


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The model's own generation config is never consulted: these fields are all that shapes a sample."""

    temperature: float = 1.0
    """0 is greedy. Logprobs are taken at this temperature (at 1 when greedy), over the tokens left to choose from."""
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps every token."""
    max_new_tokens: int = 256
    seed: int | None = None
    json_schema: dict[str, Any] | None = field(default=None, hash=False)
    """The answer is JSON that fits this schema. The model may still think first, or call a tool instead."""
    parallel_tool_calls: bool = True
    """If not, a reply holds at most one call."""

    def __post_init__(self) -> None:
        if not (math.isfinite(self.temperature) and self.temperature >= 0):
            raise ConfigError(f"temperature must be 0 or more, not {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise ConfigError(f"top_p must be above 0 and at most 1, not {self.top_p}")
        if self.top_k < 0:
            raise ConfigError(f"top_k must be 0 or more, not {self.top_k}")
        if self.max_new_tokens < 1:
            raise ConfigError(f"max_new_tokens must be at least 1, not {self.max_new_tokens}")
        if not isinstance(self.json_schema, dict | None):
            raise SchemaError(f"json_schema must be a dict, not {self.json_schema!r:.80}")

    @property
    def is_greedy(self) -> bool:
        """Whether only the likeliest token can be drawn, in any of the ways that clients ask for that."""
        return self.temperature == 0 or self.top_k == 1 or self.top_p < 1e-5

    @property
    def is_truncated(self) -> bool:
        """Whether `top_p` or `top_k` leaves out some tokens. Neither changes what is drawn at temperature 0."""
        return self.temperature > 0 and (self.top_p < 1 or self.top_k > 0)

    def for_training(self, recipe: Self) -> Self:
        """Greedy replies leave nothing to learn from, so a trained episode draws them as its recipe does."""
        if not self.is_greedy:
            return self
        return replace(self, temperature=recipe.temperature, top_p=recipe.top_p, top_k=recipe.top_k)

    @property
    def logprob_temperature(self) -> float:
        return self.temperature or 1.0


def derive_seed(*parts: object) -> int:
    """A 63-bit seed that depends only on `parts`, in every process and on every machine."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1
