"""GRPO (arXiv:2402.03300): an episode's advantage is its reward's standard score within its group."""

import math
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from agentrl.errors import ConfigError
from agentrl.rollouts.group import Group
from agentrl.trainers.algorithm import RewardAlgorithm
from agentrl.trainers.config import TurnCreditConfig
from agentrl.trainers.experience import Experience
from agentrl.trainers.turn_credit import moves_of, turn_advantages
from agentrl.trajectory import Trajectory

Columns = dict[str, Tensor]
"""One episode's, by name."""


class Grpo(RewardAlgorithm):
    reads = (*RewardAlgorithm.reads, TurnCreditConfig)
    compares_episodes = True
    judges_groups_alone = True

    def advantages(self, rewards: Sequence[float]) -> list[float]:
        """From the rewards of one group, or of one role in it."""
        spread = statistics.stdev(rewards) if len(rewards) > 1 else 0.0
        return [advantage / (spread + 1e-4) for advantage in centred(rewards)]

    async def prepare(self, experience: Experience) -> None:
        with experience.timed("advantage"):
            compared = [seats for group in experience.groups for seats in group.by_role().values() if seats.rewards]
            columns: dict[str, Columns] = {}
            for seats in compared:
                columns |= (
                    await self._by_turn(seats, experience) if self.config.turn_credit else self._by_episode(seats)
                )
            if self.objective(experience.kl_coef).is_flat_at_zero_advantage():
                experience.train_only([key for key in experience.lengths if columns[key]["advantages"].any()])
            for name in ("advantages", "shared") if self.config.turn_credit else ("advantages",):
                await experience.put(name, [columns[key][name] for key in experience.lengths])
        await experience.add_reference_logprobs()
        await experience.add_old_logprobs()

    def _by_episode(self, group: Group) -> dict[str, Columns]:
        scores = self._scores(self._shaped_rewards(group))
        return {key: {"advantages": torch.full([group.episodes[key]["sampled_tokens"]], scores[key])} for key in scores}

    async def _by_turn(self, group: Group, experience: Experience) -> dict[str, Columns]:
        rewards = self._shaped_rewards(group)
        played = {episode.key: episode.trajectory for episode in await experience.episodes.get(rewards)}
        moves = {key: moves_of(played[key], rewards[key], self.config.reward_clip or math.inf) for key in played}
        advantages = turn_advantages(moves, self._scores(rewards), self._compare, self.config.turn_discount)
        return {
            key: {
                "advantages": _by_token(trajectory, advantages[key]),
                "shared": _by_token(trajectory, [turn.shared for turn in trajectory.turns]),
            }
            for key, trajectory in played.items()
        }

    def _shaped_rewards(self, group: Group) -> dict[str, float]:
        limit = self.config.reward_clip or math.inf
        shaped = {
            key: min(max(reward, -limit), limit) + self.overlong_penalty(group.episodes[key])
            for key, reward in group.rewards.items()
        }
        return group.counted_rewards(shaped)  # a penalty must not make failing pay

    def _scores(self, rewards: dict[str, float]) -> dict[str, float]:
        return dict(zip(rewards, self._compare(list(rewards.values())), strict=True))

    def _compare(self, rewards: Sequence[float]) -> list[float]:
        values = [float(value) for value in (self.overrides.advantage or self.advantages)(rewards)]
        if len(values) != len(rewards) or not all(map(math.isfinite, values)):
            raise ConfigError(f"the advantage function must give one finite number for each of {rewards}: {values}")
        return values


def _by_token(trajectory: Trajectory, values: Sequence[float]) -> Tensor:
    """A column from a value for each turn. It goes segment by segment, which may not be the order of the turns."""
    spans = sorted(zip(trajectory.turns, values, strict=True), key=lambda pair: pair[0].segment)
    return torch.cat([torch.full([turn.end - turn.start], float(value)) for turn, value in spans])


def centred(rewards: Sequence[float]) -> list[float]:
    """Each reward less the mean. Equal rewards give exactly 0, however their mean rounds."""
    mean = statistics.fmean(rewards) if len(set(rewards)) > 1 else rewards[0]
    return [reward - mean for reward in rewards]


ALGORITHM = Grpo
