"""Dr. GRPO (arXiv:2503.20783): GRPO without its divisions by a group's spread and by the sampled length."""

from collections.abc import Sequence

from agentrl.trainers.algorithms.grpo import Grpo, centred


class DrGrpo(Grpo):
    def advantages(self, rewards: Sequence[float]) -> list[float]:
        return centred(rewards)

    def token_weight(self, length: int, episodes: int, tokens: int) -> float:
        return 1 / (episodes * self.max_new_tokens)


ALGORITHM = DrGrpo
