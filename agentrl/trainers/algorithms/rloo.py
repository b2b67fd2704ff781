"""RLOO (arXiv:2402.14740): an episode's advantage is its reward less the mean of the others in its group."""

from collections.abc import Sequence

from agentrl.trainers.algorithms.grpo import Grpo, centred


class Rloo(Grpo):
    def advantages(self, rewards: Sequence[float]) -> list[float]:
        return [advantage * len(rewards) / max(len(rewards) - 1, 1) for advantage in centred(rewards)]

    def token_weight(self, length: int, episodes: int, tokens: int) -> float:
        return 1 / episodes


ALGORITHM = Rloo
