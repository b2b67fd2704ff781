"""GRPO (arXiv:2402.03300): an episode's advantage is its reward's standard score within its group."""

import math
import statistics
from collections.abc import Sequence

import torch

from agentrl.errors import ConfigError
from agentrl.rollouts.group import Group
from agentrl.trainers.algorithm import RewardAlgorithm
from agentrl.trainers.experience import Experience


class Grpo(RewardAlgorithm):
    compares_episodes = True
    judges_groups_alone = True

    def advantages(self, rewards: Sequence[float]) -> list[float]:
        """From the rewards of one group, or of one role in it."""
        spread = statistics.stdev(rewards) if len(rewards) > 1 else 0.0
        return [advantage / (spread + 1e-4) for advantage in centred(rewards)]

    async def prepare(self, experience: Experience) -> None:
        with experience.timed("advantage"):
            compared = [seats for group in experience.groups for seats in group.by_role().values() if seats.rewards]
            advantages = {key: value for seats in compared for key, value in self._of_group(seats).items()}
            if self.objective(experience.kl_coef).is_flat_at_zero_advantage():
                experience.train_only([key for key in experience.lengths if advantages[key]])
            await experience.put("advantages", [torch.full([n], advantages[k]) for k, n in experience.lengths.items()])
        await experience.add_reference_logprobs()
        await experience.add_old_logprobs()

    def _of_group(self, group: Group) -> dict[str, float]:
        limit = self.config.reward_clip or math.inf
        shaped = {
            key: min(max(reward, -limit), limit) + self.overlong_penalty(group.episodes[key])
            for key, reward in group.rewards.items()
        }
        rewards = list(group.counted_rewards(shaped).values())  # a penalty must not make failing pay
        values = [float(value) for value in (self.overrides.advantage or self.advantages)(rewards)]
        if len(values) != len(rewards) or not all(map(math.isfinite, values)):
            raise ConfigError(f"the advantage function must give one finite number for each of {rewards}: {values}")
        return dict(zip(shaped, values, strict=True))


def centred(rewards: Sequence[float]) -> list[float]:
    """Each reward less the mean. Equal rewards give exactly 0, however their mean rounds."""
    mean = statistics.fmean(rewards) if len(set(rewards)) > 1 else rewards[0]
    return [reward - mean for reward in rewards]


ALGORITHM = Grpo
