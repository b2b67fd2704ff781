"""PPO (arXiv:1707.06347): advantages by GAE from a critic, which is trained beside the policy."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from agentrl.rollouts.group import Group
from agentrl.store import Episode
from agentrl.trainers.algorithm import RewardAlgorithm
from agentrl.trainers.backend import Needs
from agentrl.trainers.config import CriticConfig
from agentrl.trainers.experience import Experience
from agentrl.trainers.losses import Objective
from agentrl.trajectory import Trajectory


@dataclass(frozen=True, kw_only=True)
class PpoObjective(Objective):
    """Adds the clipped value loss."""

    value_clip: float
    value_coef: float

    def of_sampled(self, logprobs: Tensor, columns: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        losses, metrics = super().of_sampled(logprobs, columns)
        change = (columns["values"] - columns["old_values"]).clamp(-self.value_clip, self.value_clip)
        errors = [values - columns["returns"] for values in (columns["values"], columns["old_values"] + change)]
        value_loss = torch.maximum(errors[0] ** 2, errors[1] ** 2) / 2
        return losses + self.value_coef * value_loss, metrics | {"value_loss": value_loss}


class Ppo(RewardAlgorithm):
    reads = (*RewardAlgorithm.reads, CriticConfig)

    def needs(self) -> Needs:
        return Needs(reference=self.config.kl_coef > 0, critic=self.config)

    def objective(self, kl_coef: float) -> Objective:
        policy_part = super().objective(kl_coef=0.0)  # the KL penalty is in the rewards
        return PpoObjective(**vars(policy_part), value_clip=self.config.value_clip, value_coef=self.config.value_coef)

    async def prepare(self, experience: Experience) -> None:
        await experience.add_reference_logprobs()
        with experience.timed("old_logprob"):
            logprobs, values = await experience.learner.logprobs_and_values(experience.batch())
            await experience.put("old_logprobs", logprobs)
            await experience.put("old_values", values)
        with experience.timed("advantage"):
            advantages = await self._advantages(experience)
            await experience.put("returns", advantages + values.cpu())
            await experience.put("advantages", _whitened(advantages, experience) if self.config.whiten else advantages)

    async def _advantages(self, experience: Experience) -> Tensor:
        episodes = await experience.episodes.get(experience.lengths)
        values = await experience.column("old_values")
        old = await experience.column("old_logprobs")
        reference = await experience.column("ref_logprobs") if experience.kl_coef else old
        advantages = [torch.empty(0)]
        for at, rewards in enumerate(self._rewards(experience.groups, episodes)):
            order = sampling_order(episodes[at].trajectory)
            rewards -= experience.kl_coef * (old[at] - reference[at])[order]
            in_order = generalized_advantages(rewards, values[at][order], self.config.discount, self.config.gae_lambda)
            advantages.append(torch.empty_like(in_order).index_copy_(0, order, in_order))
        return torch.cat(advantages)

    def _rewards(self, groups: Sequence[Group], episodes: Sequence[Episode]) -> list[Tensor]:
        """Each episode's reward by token. A critic compares across tasks, so failures rank against the whole step."""
        step = Group.joined(groups)
        earned = step.rewards
        rewards = {}
        for episode in episodes:
            key = episode.key
            rewards[key] = token_rewards(episode.trajectory, earned[key], self.config.reward_clip or math.inf)
            rewards[key][-1] += self.overlong_penalty(step.episodes[key])
        totals = {key: each.sum().item() for key, each in rewards.items()}
        for key, counted in step.counted_rewards(totals).items():
            rewards[key][-1] += counted - totals[key]
        return list(rewards.values())


def _whitened(advantages: Tensor, experience: Experience) -> Tensor:
    """Each token's standard score among the tokens of its role."""
    lengths = torch.tensor(list(experience.lengths.values()), dtype=torch.long)
    whitened = advantages.clone()
    for seats in Group.joined(experience.groups).by_role().values():
        is_in_role = torch.tensor([key in seats.episodes for key in experience.lengths], dtype=torch.bool)
        tokens = is_in_role.repeat_interleave(lengths)
        own = advantages[tokens]
        if len(own) > 1:
            whitened[tokens] = (own - own.mean()) / (own.std() + 1e-8)
    return whitened


def sampling_order(trajectory: Trajectory) -> Tensor:
    """The places of an episode's sampled tokens, in the order of its turns. Segments may interleave in time."""
    positions = ((at, position) for at, each in enumerate(trajectory.segments) for position in each.sampled_positions())
    places = {position: place for place, position in enumerate(positions)}
    order = [places[turn.segment, position] for turn in trajectory.turns for position in range(turn.start, turn.end)]
    return torch.tensor(order, dtype=torch.long)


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


ALGORITHM = Ppo
