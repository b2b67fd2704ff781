"""GRPO: an episode's advantage is its reward against its group's, and the loss is clipped token by token."""

import statistics
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

LOG_RATIO_LIMIT = 20.0
"""Beyond this, `exp` would only overflow."""


def group_advantages(rewards: Sequence[float]) -> list[float]:
    """Standard scores of one group's valid rewards. Equal rewards give exactly 0, however their mean rounds."""
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean, spread = statistics.fmean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (spread + 1e-4) for reward in rewards]


def clipped_loss(
    logprobs: Tensor, columns: Mapping[str, Tensor], *, clip: float, kl_coef: float, importance_cap: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """Three policies meet here: the one that sampled, the one that the step began with (old), and the current one.

    The clip keeps the current policy near the old one. A capped weight corrects for the distance from the sampler to
    the old one, which is rounding in synchronous training and staleness in asynchronous training.
    """
    advantages = columns["advantages"]
    old = columns.get("old_logprobs", logprobs.detach())
    drift = old - columns["sampler_logprobs"]
    ratio = (logprobs - old).clamp(max=LOG_RATIO_LIMIT).exp()
    free, clipped = ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages
    losses = -torch.where(clipped < free, clipped, free) * drift.exp().clamp(max=importance_cap)
    metrics = {"logprob_gap": drift.abs(), "clip_fraction": (clipped < free).float()}
    if kl_coef:
        gap = (columns["ref_logprobs"] - logprobs).clamp(max=LOG_RATIO_LIMIT)
        metrics["kl"] = gap.expm1() - gap
        losses = losses + kl_coef * metrics["kl"]
    return losses, metrics
