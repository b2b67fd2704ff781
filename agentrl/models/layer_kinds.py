"""What a model's config says about its layers."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

SLIDING = {"sliding_attention", "hybrid_sliding"}
ATTENTION = {"full_attention", "attention", "hybrid", *SLIDING}
RECURRENT = {"linear_attention", "conv", "mamba", "hybrid", "hybrid_sliding"}
TOKENWISE = {"mlp", "moe"}
TRIAL_WINDOW = 2


def layer_kinds(config: Any) -> list[str]:
    only_kind = "sliding_attention" if _window(config) else "full_attention"
    return getattr(config, "layer_types", None) or [only_kind] * getattr(config, "num_hidden_layers", 0)


def attention_windows(model: Any) -> list[int | None] | None:
    """Each layer's sliding window, or None if the config shows that the model cannot run as a tree."""
    config = model.config.get_text_config()
    kinds = layer_kinds(config)
    if (
        not set(kinds) <= ATTENTION | RECURRENT | TOKENWISE
        or not (model.is_backend_compatible() or RECURRENT.intersection(kinds))  # few hybrids declare it
        or getattr(config, "attn_temperature_tuning", None)  # it uses a token's place in the row, not its depth
    ):
        return None
    return [_window(config) if kind in SLIDING else None for kind in kinds]


@contextmanager
def narrow_window(config: Any) -> Iterator[None]:
    """Within the block, any sliding window is so narrow that a few tokens show which layers the model gives it to."""
    window = getattr(config, "sliding_window", None)
    if window:
        config.sliding_window = TRIAL_WINDOW
    try:
        yield
    finally:
        if window:
            config.sliding_window = window


def _window(config: Any) -> int | None:
    # A converted checkpoint may carry a window that its model knows nothing of.
    knows_windows = hasattr(config, "layer_types") or "sliding_window" in inspect.signature(type(config)).parameters
    return (getattr(config, "sliding_window", None) or None) if knows_windows else None
