"""What a vLLM server holds. Unlike agentrl's own engine, it keeps weights packed, and only the keys that it needs."""

import math
from dataclasses import dataclass
from typing import Any, Self

from agentrl.models.layer_kinds import ATTENTION, SLIDING, layer_kinds

SCALE_BITS = 0.25
"""What the scales of packed weights add to each."""
TOKENS_IN_FLIGHT = 16384
"""A sliding layer holds these besides its window, while a long prompt is read."""


@dataclass(frozen=True, kw_only=True)
class ServedSizes:
    packed_bits: int | None
    """For each weight of a quantized checkpoint."""
    windows: list[float]
    """Of each attention layer. Most are infinite."""
    key_heads: int
    latent: int
    """With latent attention, the numbers that a layer keeps for a token. Else 0."""

    @classmethod
    def of(cls, config: Any) -> Self:
        text = config.get_text_config()
        given = vars(text)  # some configs refuse to give a size that differs between layers
        window = given.get("sliding_window") or math.inf
        quantization = vars(config).get("quantization_config") or given.get("quantization_config")
        return cls(
            packed_bits=_packed_bits(quantization) if quantization else None,
            windows=[window if kind in SLIDING else math.inf for kind in layer_kinds(text) if kind in ATTENTION],
            key_heads=given.get("num_key_value_heads") or given.get("num_attention_heads") or 1,
            latent=given["kv_lora_rank"] + given["qk_rope_head_dim"] if given.get("kv_lora_rank") else 0,
        )

    def weights(self, parameters: int, embeddings: int, itemsize: int) -> float:
        """In bytes. Embeddings are never packed."""
        each = (self.packed_bits + SCALE_BITS) / 8 if self.packed_bits else itemsize
        return each * (parameters - embeddings) + itemsize * embeddings

    def episode(self, whole: float, tokens: int, itemsize: int, gpus: int) -> float:
        """The cache's bytes on each of a server's GPUs. `whole` is those of every token's keys and values."""
        if not self.windows:
            return whole / gpus
        held = sum(min(tokens, window + TOKENS_IN_FLIGHT) for window in self.windows)
        if self.latent:  # every GPU holds all of them
            return itemsize * self.latent * held
        return whole * held / (tokens * len(self.windows)) / min(gpus, self.key_heads)


def _packed_bits(quantization: dict[str, Any]) -> int:
    """Each library states it in a way of its own."""
    groups = (quantization.get("config_groups") or {}).values()
    stated = [quantization.get("bits"), *((group.get("weights") or {}).get("num_bits") for group in groups)]
    method = f"{quantization.get('quant_method')} {quantization.get('quant_algo')}".lower()
    usual = 4 if "fp4" in method or quantization.get("load_in_4bit") else 8
    return max(filter(None, stated), default=usual)
