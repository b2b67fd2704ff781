"""GSPO (arXiv:2507.18071): GRPO with one probability ratio for each sequence."""

from torch import Tensor

from agentrl.trainers.algorithm import RewardAlgorithm
from agentrl.trainers.algorithms.grpo import Grpo
from agentrl.trainers.losses import Tokens, clipped_surrogate, flat_at_zero_advantage


class Gspo(Grpo):
    reads = RewardAlgorithm.reads  # no turn credit: one ratio would spread it over the whole sequence
    clip = 3e-4
    clip_high = 4e-4

    @staticmethod
    @flat_at_zero_advantage
    def policy_loss(tokens: Tokens) -> Tensor:
        """Every token of a sequence takes the geometric mean of its ratios."""
        _, index, lengths = tokens.sequences.unique(return_inverse=True, return_counts=True)
        means = tokens.logprobs.new_zeros(len(lengths)).index_add(0, index, tokens.log_ratio) / lengths
        return clipped_surrogate(means.exp()[index], tokens)

    def token_weight(self, length: int, episodes: int, tokens: int) -> float:
        return 1 / (episodes * length)


ALGORITHM = Gspo
