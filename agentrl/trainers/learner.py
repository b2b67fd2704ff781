"""A backend as the loop calls it: from the event loop, with batches that are still in the store."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Protocol, cast

from torch import Tensor

from agentrl.models.hardware import ComputeThread
from agentrl.models.pretrained import model_skeleton
from agentrl.models.weights import PlainWeights, Weights
from agentrl.trainers.backend import (
    AccumulatingBackend,
    Backend,
    CriticBackend,
    Loss,
    OffloadingBackend,
    check_reads_allowed,
)
from agentrl.trainers.stored_batch import StoredBatch


class Learner(Protocol):
    """The methods are those of `Backend`. `start_save` and `export` block, and run on the compute thread."""

    @property
    def compute(self) -> ComputeThread: ...

    async def logprobs(self, batch: StoredBatch, reference: bool = False) -> Tensor: ...
    async def logprobs_and_values(self, batch: StoredBatch) -> tuple[Tensor, Tensor]: ...
    async def accumulate(self, batch: StoredBatch, loss: Loss) -> None: ...
    async def scale_accumulated(self, factor: float) -> None: ...
    async def update(self, batch: StoredBatch, loss: Loss) -> dict[str, float]: ...
    async def weights(self) -> Weights: ...
    async def load(self, folder: Path) -> None: ...
    async def offload(self) -> None: ...
    def export(self, folder: Path) -> None: ...

    async def shares_prefixes(self) -> bool | None:
        """Whether shared tokens are computed once. None if the backend is the user's own."""
        ...

    def start_save(self, folder: Path) -> Callable[[], None]:
        """Save the present state while training goes on. What it returns waits for the files, on any thread."""
        ...


class LocalLearner:
    """Reads each batch in this process, and runs the backend on the compute thread."""

    def __init__(self, backend: Backend, compute: ComputeThread, model: str) -> None:
        self.backend = backend
        self.compute = compute
        self._skeleton = cache(partial(model_skeleton, model))
        self._check_reads_allowed = cache(partial(check_reads_allowed, backend))

    async def logprobs(self, batch: StoredBatch, reference: bool = False) -> Tensor:
        return await self.compute.run(self.backend.logprobs, await batch.segments(), reference)

    async def logprobs_and_values(self, batch: StoredBatch) -> tuple[Tensor, Tensor]:
        return await self.compute.run(cast(CriticBackend, self.backend).logprobs_and_values, await batch.segments())

    async def accumulate(self, batch: StoredBatch, loss: Loss) -> None:
        await self.compute.run(cast(AccumulatingBackend, self.backend).accumulate, await batch.read(), loss)

    async def scale_accumulated(self, factor: float) -> None:
        await self.compute.run(cast(AccumulatingBackend, self.backend).scale_accumulated, factor)

    async def update(self, batch: StoredBatch, loss: Loss) -> dict[str, float]:
        read = await batch.read()
        if any(any(segment.sampled("allowed")) for segment in read.segments):
            await self.compute.run(self._check_reads_allowed)
        return await self.compute.run(self.backend.update, read, loss)

    async def shares_prefixes(self) -> bool | None:
        return None

    async def weights(self) -> Weights:
        weights = await self.compute.run(self.backend.weights)
        return weights if isinstance(weights, Weights) else PlainWeights(weights, self._skeleton)

    async def load(self, folder: Path) -> None:
        await self.compute.run(self.backend.load, folder)

    async def offload(self) -> None:
        await self.compute.run(cast(OffloadingBackend, self.backend).offload)

    def start_save(self, folder: Path) -> Callable[[], None]:
        self.backend.save(folder)
        return lambda: None

    def export(self, folder: Path) -> None:
        self.backend.export(folder)
