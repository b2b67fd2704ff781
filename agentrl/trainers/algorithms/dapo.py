"""DAPO (arXiv:2503.14476): GRPO with a higher upper clip, a length penalty, and only groups whose rewards differ."""

from agentrl.rollouts.group import Group
from agentrl.trainers.algorithms.grpo import Grpo


class Dapo(Grpo):
    clip_high = 0.28
    overlong = 0.2

    def keeps(self, group: Group) -> bool:
        return super().keeps(group) if self.overrides.keep_group else group.rewards_differ


ALGORITHM = Dapo
