"""Where a teacher or a reward model runs: beside the trainer, or in a Ray actor of its own."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from agentrl.models.hardware import ComputeThread
from agentrl.settings import Settings


class Scorer(Protocol):
    async def score(self, items: Any) -> Any:
        """What the model's own `score` returns."""
        ...

    async def aclose(self) -> None: ...


@dataclass(frozen=True)
class LocalScorer:
    model: Any
    compute: ComputeThread

    async def score(self, items: Any) -> Any:
        return await self.compute.run(self.model.score, items)

    async def aclose(self) -> None:
        """It holds nothing but memory."""


def portable(model: str) -> str:
    """An actor has another working directory."""
    return str(Path(model).absolute()) if Path(model).is_dir() else model


async def load_scorer(
    load: Callable[[str, Settings], Any], model: str, settings: Settings, compute: ComputeThread, gpus: int | None
) -> Scorer:
    """In an actor with this many GPUs, or in this process if `gpus` is None."""
    if gpus is None:
        return LocalScorer(await compute.run(load, model, settings), compute)
    from agentrl.trainers.frozen.actor import RemoteScorer

    job = pickle.dumps((load, portable(model), replace(settings, device="auto" if gpus else "cpu")))
    return await RemoteScorer.start(f"the replica of {model}", job, gpus)
