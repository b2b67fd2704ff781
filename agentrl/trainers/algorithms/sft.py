"""Supervised fine-tuning: nothing is sampled, and each step learns from demonstrations alone."""

from agentrl.trainers.algorithm import Algorithm
from agentrl.trainers.experience import Experience


class Sft(Algorithm):
    reads = ()
    samples = False

    async def prepare(self, experience: Experience) -> None:
        """The update adds the demonstrations, as it does for every algorithm."""


ALGORITHM = Sft
