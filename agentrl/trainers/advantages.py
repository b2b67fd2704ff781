"""From rewards to advantages. Each rule for a group gives exactly 0 for equal rewards, however their mean rounds."""

import statistics
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from agentrl.trajectory import Trajectory

KL_GAIN = 0.1


def centred(rewards: Sequence[float]) -> list[float]:
    if not differ(rewards):
        return [0.0] * len(rewards)
    mean = statistics.fmean(rewards)
    return [reward - mean for reward in rewards]


def standardized(rewards: Sequence[float]) -> list[float]:
    spread = statistics.stdev(rewards) if differ(rewards) else 0.0
    return [advantage / (spread + 1e-4) for advantage in centred(rewards)]


def leave_one_out(rewards: Sequence[float]) -> list[float]:
    """Each reward against the mean of the others."""
    return [advantage * len(rewards) / max(len(rewards) - 1, 1) for advantage in centred(rewards)]


def differ(rewards: Sequence[float]) -> bool:
    return len(set(rewards)) > 1


def overlong_penalty(used: float, fraction: float) -> float:
    """For a reply that used this share of its limit. It falls from 0 to -1 over the last `fraction` of the limit."""
    return -min(1.0, max(0.0, 1 + (used - 1) / fraction)) if fraction else 0.0


def whitened(values: Tensor) -> Tensor:
    return (values - values.mean()) / (values.std() + 1e-8) if len(values) > 1 else values


def sampling_order(trajectory: Trajectory) -> Tensor:
    """The places of an episode's sampled tokens, in the order of its turns. Segments may interleave in time."""
    places, taken = [], 0
    for segment in trajectory.segments:
        mask = torch.tensor(segment.mask)
        places.append(taken + mask.cumsum(0) - 1)
        taken += int(mask.sum())
    return torch.cat([places[turn.segment][turn.start : turn.end] for turn in trajectory.turns])


def token_rewards(trajectory: Trajectory, total: float, limit: float) -> Tensor:
    """In sampling order. A turn's reward falls on its last token, and the rest of the total on the episode's last."""
    given = [turn.reward or 0.0 for turn in trajectory.turns]
    given[-1] += total - sum(given)
    lengths = torch.tensor([turn.end - turn.start for turn in trajectory.turns])
    ends = (lengths.cumsum(0) - 1).clamp(min=0)
    return torch.zeros(int(lengths.sum())).index_add_(0, ends, torch.tensor(given).clamp(-limit, limit))


def generalized_advantages(rewards: Tensor, values: Tensor, discount: float, decay: float) -> Tensor:
    """GAE over one episode's sampled tokens. Observations are not among them, so they add no decay and no value."""
    errors = rewards + discount * torch.cat([values[1:], values.new_zeros(1)]) - values
    advantages = accumulate(errors.flip(0).tolist(), lambda later, error: error + discount * decay * later)
    return torch.tensor(list(advantages)).flip(0)


def adapted_kl_coef(coef: float, kl: float, target: float) -> float:
    """Ziegler et al.'s controller (arXiv:1909.08593, section 2.2). It moves the coefficient by at most 2% a step."""
    return coef * (1 + KL_GAIN * min(max(kl / target - 1, -0.2), 0.2))
