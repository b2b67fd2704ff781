"""CISPO (arXiv:2506.13585): GRPO with the ratio as a bounded weight, so that no token loses its gradient."""

from torch import Tensor

from agentrl.trainers.algorithms.grpo import Grpo
from agentrl.trainers.losses import Tokens, flat_at_zero_advantage


class Cispo(Grpo):
    clip_high = 4.0

    @staticmethod
    @flat_at_zero_advantage
    def policy_loss(tokens: Tokens) -> Tensor:
        return -tokens.log_ratio.exp().clamp(max=tokens.high).detach() * tokens.advantages * tokens.logprobs


ALGORITHM = Cispo
