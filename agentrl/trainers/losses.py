"""Losses, one value per token.

Three policies meet here: the one that sampled, the one that the step began with (old), and the current one. A policy
loss keeps the current policy near the old one. `Objective` corrects for the distance from the sampler to the old one,
which is rounding in synchronous training, and staleness with lag or replay.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from agentrl.errors import ConfigError

LOG_RATIO_LIMIT = 20.0
"""Beyond this, `exp` would only overflow."""
KL_LIMIT = 100.0
"""Far below the reference, a token's estimate grows exponentially, and would swamp the mean that is logged."""


@dataclass(frozen=True, kw_only=True)
class Tokens:
    """What a policy loss gets. The tensors have one value per token, and only `logprobs` has a gradient."""

    logprobs: Tensor
    old_logprobs: Tensor
    advantages: Tensor
    sequences: Tensor
    """Which segment each token is from. A segment's tokens always come together."""
    low: float
    high: float
    """The range that the probability ratio should stay in."""
    columns: Mapping[str, Tensor] = field(default_factory=dict)
    """Every column of the batch, with `sampler_FIELD` for each per-token field of `Segment`."""

    @property
    def log_ratio(self) -> Tensor:
        return (self.logprobs - self.old_logprobs).clamp(max=LOG_RATIO_LIMIT)


PolicyLoss = Callable[[Tokens], Tensor]
_FLAT_LOSSES: list[PolicyLoss] = []


def flat_at_zero_advantage(loss: PolicyLoss) -> PolicyLoss:
    """Mark a policy loss that has no gradient where the advantage is 0. Such episodes then need no pass."""
    _FLAT_LOSSES.append(loss)
    return loss


def clipped_surrogate(ratio: Tensor, tokens: Tokens) -> Tensor:
    """PPO's loss for these probability ratios: the worse of the free and the clipped gain."""
    free = ratio * tokens.advantages
    clipped = ratio.clamp(tokens.low, tokens.high) * tokens.advantages
    return -torch.where(clipped < free, clipped, free)


@flat_at_zero_advantage
def clipped(tokens: Tokens) -> Tensor:
    return clipped_surrogate(tokens.log_ratio.exp(), tokens)


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """An estimate of KL(policy, reference) from the policy's own samples. It is never negative."""
    gap = (reference - logprobs).clamp(max=LOG_RATIO_LIMIT)
    return (gap.expm1() - gap).clamp(max=KL_LIMIT)


def kl_penalty(tokens: Tokens, reference: Tensor) -> Tensor:
    """The estimate, weighted by the ratio to the old policy, as in DeepSeek-V3.2 (arXiv:2512.02556).

    Without the ratio, the gradient would be that of KL(reference, policy). With it, the gradient is the ratio times
    `logprobs - reference`. That is computed directly, since autograd would get it as the difference of two huge terms.
    """
    logprobs = tokens.logprobs
    ratio = tokens.log_ratio.exp().detach()
    value = ratio * kl_estimate(logprobs.detach(), reference)
    slope = ratio * (logprobs.detach() - reference)
    return value + slope * (logprobs - logprobs.detach())


@dataclass(frozen=True, kw_only=True)
class Objective:
    """The whole loss of a token: the policy loss on sampled ones, and the likelihood on those of demonstrations."""

    policy_loss: PolicyLoss = clipped
    low: float = 0.8
    high: float = 1.2
    importance_cap: float = 2.0
    kl_coef: float = 0.0

    def is_flat_at_zero_advantage(self) -> bool:
        """Whether episodes with no advantage have no gradient. A subclass may add terms, so it must say so itself."""
        return type(self) is Objective and not self.kl_coef and self.policy_loss in _FLAT_LOSSES

    def __call__(self, logprobs: Tensor, columns: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        supplied = columns["supplied"].bool()
        losses = -logprobs
        if not supplied.any():  # the usual case, in which this is the only read from a GPU
            own, more = self.of_sampled(logprobs, columns)
            return own, {"data_loss": losses[:0]} | more
        metrics = {"data_loss": losses[supplied]}
        if supplied.all():
            return losses, metrics
        sampled = (~supplied).nonzero()[:, 0]
        own, more = self.of_sampled(logprobs[sampled], {name: column[sampled] for name, column in columns.items()})
        return losses.index_copy(0, sampled, own), metrics | more

    def of_sampled(self, logprobs: Tensor, columns: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        tokens = Tokens(
            logprobs=logprobs,
            old_logprobs=columns.get("old_logprobs", logprobs.detach()),
            advantages=columns["advantages"],
            sequences=columns["sequences"],
            low=self.low,
            high=self.high,
            columns=columns,
        )
        losses = self.policy_loss(tokens)
        if getattr(losses, "shape", None) != logprobs.shape:
            raise ConfigError("a loss function must return a tensor with one value for each token")
        drift = tokens.old_logprobs - columns["sampler_logprobs"]
        ratio = tokens.log_ratio.exp()
        correction = drift.exp().clamp(max=self.importance_cap)
        losses = losses * correction
        outside = ((ratio > self.high) & (tokens.advantages > 0)) | ((ratio < self.low) & (tokens.advantages < 0))
        metrics = {"logprob_gap": drift.abs(), "clip_fraction": outside.float(), "entropy": columns["entropy"]}
        if "ref_logprobs" in columns:
            metrics["kl"] = kl_estimate(logprobs, columns["ref_logprobs"])
            losses = losses + self.kl_coef * kl_penalty(tokens, columns["ref_logprobs"]) * correction
        return losses, metrics
