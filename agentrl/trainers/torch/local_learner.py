"""The torch backend in this process, as the loop calls it."""

from collections.abc import Callable
from pathlib import Path

from agentrl.trainers.learner import LocalLearner
from agentrl.trainers.torch.backend import TorchBackend


class TorchLearner(LocalLearner):
    """Uses what the built-in backend can do beyond `Backend`."""

    backend: TorchBackend

    async def shares_prefixes(self) -> bool:
        return self.backend.policy.shares_prefixes

    def start_save(self, folder: Path) -> Callable[[], None]:
        self.backend.optimizer.start_save(folder)
        return self.backend.optimizer.finish_save
