"""The torch backend on several ranks. The driver shares out keys, and puts the answers back in order."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from agentrl.errors import AgentRLError
from agentrl.models.hardware import ComputeThread
from agentrl.runs.backend_state import state_files
from agentrl.trainers.backend import Loss
from agentrl.trainers.stored_batch import StoredBatch
from agentrl.trainers.torch import balance, rank_process
from agentrl.trainers.torch.backend import TorchBackend
from agentrl.trainers.torch.export import TorchWeights
from agentrl.trainers.torch.rank_group import RankGroup

SAVE_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class RankLearner:
    """Each rank reads its own share of a batch from the store."""

    ranks: RankGroup
    compute: ComputeThread

    async def logprobs(self, batch: StoredBatch, reference: bool = False) -> Tensor:
        results, order = await self.compute.run(
            self._scatter, batch, partial(TorchBackend.logprobs, reference=reference)
        )
        return torch.cat(results)[order]

    async def logprobs_and_values(self, batch: StoredBatch) -> tuple[Tensor, Tensor]:
        results, order = await self.compute.run(self._scatter, batch, TorchBackend.logprobs_and_values)
        logprobs, values = (torch.cat(parts)[order] for parts in zip(*results, strict=True))
        return logprobs, values

    async def accumulate(self, batch: StoredBatch, loss: Loss) -> None:
        await self._on_shares(batch, partial(TorchBackend.accumulate, loss=loss))

    async def scale_accumulated(self, factor: float) -> None:
        await self.compute.run(self.ranks.run, partial(TorchBackend.scale_accumulated, factor=factor))

    async def update(self, batch: StoredBatch, loss: Loss) -> dict[str, float]:
        return await self._on_shares(batch, partial(TorchBackend.update, loss=loss))

    async def weights(self) -> TorchWeights:
        return TorchWeights(lambda job: self.ranks.run(lambda backend: job(backend.trained_model))[0])

    async def load(self, folder: Path) -> None:
        await self.compute.run(self.ranks.run, partial(TorchBackend.load, folder=folder.absolute()))

    async def offload(self) -> None:
        await self.compute.run(self.ranks.run, TorchBackend.offload)

    async def shares_prefixes(self) -> bool:
        return (await self.compute.run(self.ranks.run, lambda backend: backend.policy.shares_prefixes))[0]

    def start_save(self, folder: Path) -> Callable[[], None]:
        def finish() -> None:
            # A rank runs one job at a time, so it is asked, and not made to wait for its writer.
            while any(self.ranks.run(lambda backend: backend.optimizer.is_saving())):
                time.sleep(SAVE_POLL_SECONDS)
            self.ranks.run(lambda backend: backend.optimizer.finish_save())
            _check_shared(folder, all(path.exists() for path in state_files(folder, self.ranks.size)))

        absolute = folder.absolute()
        self.ranks.run(lambda backend: backend.optimizer.start_save(absolute))
        return finish

    def export(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)  # if a rank made it, NFS could go on saying that it is not here
        self.ranks.run(partial(TorchBackend.export, folder=folder.absolute()))
        _check_shared(folder, any(folder.iterdir()))

    def shares(self, batch: StoredBatch) -> list[balance.Share]:
        """The rows that each rank reads. The ranks measure the work, since the driver has only keys."""
        count = self.ranks.size // self.ranks.readers
        if count == 1:
            return [list(range(len(batch.rows)))]
        groups = balance.groups(batch.rows)
        turns = [groups[number :: self.ranks.size] for number in range(self.ranks.size)]
        measured = self.ranks.run(rank_process.measure, [[batch.select(group) for group in turn] for turn in turns])
        costs = dict(zip(chain(*chain(*turns)), chain(*measured), strict=True))
        shares = balance.balanced(groups, costs, count)
        return [sorted(share, key=lambda row: not batch.rows[row].key) for share in shares]  # as a batch has them

    async def _on_shares(self, batch: StoredBatch, job: Callable[..., Any]) -> Any:
        """The first rank's result of `job(backend, batch)`, which each runs on its own share."""
        parts = [batch.select(share) for share in await self.compute.run(self.shares, batch)]
        return (await self.compute.run(self.ranks.run_on_batch, partial(rank_process.on_batch, job), parts))[0]

    def _scatter(self, batch: StoredBatch, job: Callable[..., Any]) -> tuple[list[Any], Tensor]:
        """Each rank's result of `job(backend, segments)`, and the order that puts their tokens back as the batch's."""
        shares = self.shares(batch)
        parts = [batch.select(share) for share in shares]
        results = self.ranks.run_on_batch(partial(rank_process.on_segments, job), parts)
        return results, token_places(batch, list(chain(*shares))).argsort()


def token_places(batch: StoredBatch, indices: Sequence[int]) -> Tensor:
    """Where the tokens of some rows are among those of the whole batch."""
    sizes = [row.tokens for row in batch.rows]
    spans = torch.arange(sum(sizes)).split(sizes) if sizes else ()
    return torch.cat([torch.arange(0), *(spans[index] for index in indices)])


def _check_shared(folder: Path, arrived: bool) -> None:
    if not arrived:
        raise AgentRLError(f"what the ranks wrote to {folder} is not here: every node must share the run folder")
