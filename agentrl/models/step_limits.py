"""Mamba-2 mixers clamp their time step in a prompt, but not on their path for one token. This makes the two agree."""

import math
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor


def limited_steps(mixer: Any) -> AbstractContextManager[Any]:
    """Within the block, the mixer's input projection gives only time steps that are within its limits."""
    low, high = getattr(mixer, "time_step_limit", None) or (0, math.inf)
    if low <= 0 and high == math.inf:
        return nullcontext()
    return mixer.in_proj.register_forward_hook(partial(_clamp, _before_softplus(low), _before_softplus(high), mixer))


def _before_softplus(step: float) -> float:
    return step + math.log(-math.expm1(-step)) if step > 0 else -math.inf


def _clamp(low: float, high: float, mixer: Any, _: Any, inputs: Any, projected: Tensor) -> Tensor:
    """The time steps are the projection's last columns, one for each head."""
    heads = len(mixer.dt_bias)
    factor = mixer.mup_vector[..., -heads:] if hasattr(mixer, "mup_vector") else 1  # as in Falcon-H1
    steps = projected[..., -heads:].clamp((low - mixer.dt_bias) / factor, (high - mixer.dt_bias) / factor)
    return torch.cat([projected[..., :-heads], steps.to(projected.dtype)], -1)
