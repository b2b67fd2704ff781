"""What an algorithm is. Each one is a file in `algorithms/`, which ends in `ALGORITHM = ItsClass`."""

import importlib
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from agentrl.config import Config
from agentrl.rollouts.group import Group
from agentrl.rollouts.summary import Summary
from agentrl.trainers import losses
from agentrl.trainers.backend import Needs
from agentrl.trainers.config import AlgorithmConfig, PolicyLossConfig, ReplayConfig, RewardConfig
from agentrl.trainers.experience import Experience
from agentrl.trainers.frozen.host import FrozenHost
from agentrl.trajectory import Segment

KL_GAIN = 0.1


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """A recipe's own functions, in place of the algorithm's."""

    advantage: Callable[[Sequence[float]], Sequence[float]] | None = None
    loss: losses.PolicyLoss | None = None
    keep_group: Callable[[Sequence[float]], bool] | None = None


@dataclass(kw_only=True)
class Algorithm:
    """Says what a step needs, adds the columns that its loss reads, and gives that loss. The loop does the rest."""

    config: AlgorithmConfig
    max_new_tokens: int
    overrides: Overrides = Overrides()

    reads: ClassVar[tuple[type[Config], ...]] = (PolicyLossConfig,)
    """The parts of `AlgorithmConfig` that have an effect."""
    samples: ClassVar[bool] = True
    learns_from_rewards: ClassVar[bool] = False
    compares_episodes: ClassVar[bool] = False
    """Whether an episode's advantage comes from the others of its group."""
    judges_groups_alone: ClassVar[bool] = False
    """Whether a group's columns depend on no other group. `prepare` may then get a step's groups a few at a time."""
    clip: ClassVar[float] = 0.2
    clip_high: ClassVar[float | None] = None

    @staticmethod
    @losses.flat_at_zero_advantage
    def policy_loss(tokens: losses.Tokens) -> Tensor:
        return losses.clipped(tokens)

    @classmethod
    def has_own_signal(cls) -> bool:
        """Whether it judges samples by itself, as a teacher does, so that episodes need no reward."""
        return cls.samples and not cls.learns_from_rewards

    def needs(self) -> Needs:
        """What the backend must hold besides the policy."""
        return Needs(reference=self.config.kl_coef > 0)

    def started(self, host: FrozenHost, tokenizer: Any) -> AbstractAsyncContextManager[None]:
        """Hold any other models, for as long as the run trains."""
        return nullcontext()

    def keeps(self, group: Group) -> bool:
        """Whether to train on a group. If not, the step takes another."""
        keep = self.overrides.keep_group
        by_role = (list(seats.rewards.values()) for seats in group.by_role().values())
        return keep is None or any(keep(rewards) for rewards in by_role if rewards)

    async def prepare(self, experience: Experience) -> None:
        """Add the columns that the loss reads: `advantages`, and any others."""
        raise NotImplementedError

    def objective(self, kl_coef: float) -> losses.Objective:
        """The loss of each token."""
        clip = self.config.clip or self.clip
        return losses.Objective(
            policy_loss=self.overrides.loss or self.policy_loss,
            low=1 - clip,
            high=1 + (self.config.clip_high or self.clip_high or clip),
            importance_cap=self.config.importance_cap,
            kl_coef=kl_coef,
        )

    def token_weight(self, length: int, episodes: int, tokens: int) -> float:
        """The weight of each token of an episode of this length, in an update of so many episodes and tokens.

        The update's size must scale every length's weight alike, since it may be known only after some passes.
        """
        return 1 / tokens

    async def held_out_loss(self, segments: Sequence[Segment]) -> float | None:
        """The loss on held-out episodes, for an algorithm that does not learn from their rewards."""
        return None

    def next_kl_coef(self, coef: float, kl: float | None) -> float:
        """Ziegler et al.'s controller (arXiv:1909.08593, section 2.2), which moves by at most 2% a step."""
        target = self.config.kl_target
        if not (target and kl and math.isfinite(kl)):
            return coef
        return coef * (1 + KL_GAIN * min(max(kl / target - 1, -0.2), 0.2))


class RewardAlgorithm(Algorithm):
    """An algorithm that learns from rewards."""

    reads: ClassVar[tuple[type[Config], ...]] = (PolicyLossConfig, RewardConfig, ReplayConfig)
    learns_from_rewards = True
    overlong: ClassVar[float] = 0.0

    def overlong_penalty(self, episode: Summary) -> float:
        """Falls from 0 to -1 as a reply fills the last `overlong` share of its limit."""
        share = self.overlong if self.config.overlong is None else self.config.overlong
        used = episode.get("fullest_reply", episode["longest_turn"] / self.max_new_tokens)
        return -min(1.0, max(0.0, 1 + (used - 1) / share)) if share else 0.0


def algorithm_named(name: str) -> type[Algorithm]:
    return importlib.import_module(f"agentrl.trainers.algorithms.{name}").ALGORITHM
