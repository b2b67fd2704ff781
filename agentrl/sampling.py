"""How one reply is drawn from the model."""

import hashlib
import math
from dataclasses import dataclass

from agentrl.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The model's own generation config is never consulted: these fields are all that shapes a sample."""

    temperature: float = 1.0
    """0 is greedy. Logprobs are taken at this temperature (at 1 when greedy), before `top_p` and `top_k`."""
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps every token."""
    max_new_tokens: int = 256
    seed: int | None = None

    def __post_init__(self) -> None:
        if not (math.isfinite(self.temperature) and self.temperature >= 0):
            raise ConfigError(f"temperature must be 0 or more, not {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise ConfigError(f"top_p must be above 0 and at most 1, not {self.top_p}")
        if self.top_k < 0:
            raise ConfigError(f"top_k must be 0 or more, not {self.top_k}")
        if self.max_new_tokens < 1:
            raise ConfigError(f"max_new_tokens must be at least 1, not {self.max_new_tokens}")

    @property
    def logprob_temperature(self) -> float:
        return self.temperature or 1.0

    @property
    def is_trainable(self) -> bool:
        """Whether samples follow the distribution that their logprobs describe, as a policy gradient needs."""
        return self.temperature > 0 and self.top_p == 1 and self.top_k == 0


def derive_seed(*parts: object) -> int:
    """A 63-bit seed that depends only on `parts`, in every process and on every machine."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1
