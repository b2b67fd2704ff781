"""A run that generates with vLLM: its servers, how they get weights, and whose turn it is on shared GPUs."""

import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from agentrl.engines.vllm import nccl
from agentrl.engines.vllm.client import Client
from agentrl.engines.vllm.engine import VllmEngine
from agentrl.engines.vllm.model import ModelFacts
from agentrl.engines.vllm.pool import Transfer
from agentrl.engines.vllm.server import LOOPBACK, Launch, start_replica
from agentrl.errors import ConfigError
from agentrl.models.hardware import ComputeThread
from agentrl.recipe import Recipe
from agentrl.rollouts.group import Group, Job, Rollouts
from agentrl.settings import Settings
from agentrl.trainers.frozen.host import portable

Loader = Callable[[], Awaitable[VllmEngine]]


@dataclass(frozen=True, kw_only=True)
class Servers:
    """Checked before anything slow begins."""

    model: ModelFacts
    transfer: str | None
    attached: list[Client]
    launch: Launch | None

    @classmethod
    def of(cls, recipe: Recipe, settings: Settings, processor: Any, *, train: bool) -> Self:
        model = ModelFacts.load(portable(recipe.model), processor, settings.max_tokens)
        transfer = settings.weight_transfer if train else None
        if transfer == "auto":
            transfer = "lora" if settings.lora_rank and not (settings.train_vision or recipe.backend) else "disk"
        attached = [Client(url, os.environ.get("AGENTRL_VLLM_KEY")) for url in settings.vllm_servers]
        if attached:
            return cls(model=model, transfer=transfer, attached=attached, launch=None)
        python = settings.vllm_python and str(Path(settings.vllm_python).expanduser())
        found = python and shutil.which(python)
        launch = Launch(
            model=model.name,
            python=str(Path(found).absolute()) if found else python,
            max_tokens=settings.max_tokens,
            dtype=settings.dtype,
            tensor_parallel=settings.tensor_parallel,
            cache_gb=settings.cache_gb,
            transfer=transfer,
            lora_rank=settings.lora_rank,
            colocated=settings.colocate,
            processor_kwargs=dict(recipe.processor_kwargs or {}),
            args=settings.vllm_args or "",
        )
        launch.check()
        if transfer == "nccl":  # the trainer's end is vLLM's code too
            replace(launch, python=None).check()
        return cls(model=model, transfer=transfer, attached=[], launch=launch)

    def connections(self) -> list[Loader]:
        return [partial(VllmEngine.connect, client, self.model, self.transfer) for client in self.attached]

    def replicas(self, gpus: list[str | None], cpu_threads: int, folder: Path | None) -> list[Loader]:
        """One for each item of `gpus`, or on the CPU if there are `cpu_threads`."""
        assert self.launch is not None
        if cpu_threads and self.transfer == "nccl":
            raise ConfigError("weight_transfer='nccl' needs GPUs; use disk")
        between = self.transfer == "nccl" and nccl.own_address() != LOOPBACK
        launch = replace(self.launch, threads=cpu_threads, nccl_between_nodes=between)
        launches = [
            replace(launch, gpus=ids, log=folder and folder / f"vllm-{number}.log") for number, ids in enumerate(gpus)
        ]
        return [partial(start_replica, each, self.model) for each in launches]

    @asynccontextmanager
    async def fed(
        self, rollouts: Rollouts, engines: Any, backend: Any, compute: ComputeThread, folder: Path | None
    ) -> AsyncIterator[Rollouts]:
        """The starting weights are sent at once. That replaces an earlier run's, and shows that the way works."""
        # Without a run folder, the working directory: other machines cannot see this one's temporary folder.
        here = Path.cwd() if os.access(".", os.W_OK) else None
        with nullcontext(folder) if folder else tempfile.TemporaryDirectory(prefix="agentrl-", dir=here) as path:
            transfer = Transfer(engines=engines, method=str(self.transfer), model=self.model.name, folder=Path(path))
            offload = partial(compute.run, backend.offload) if self.launch and self.launch.colocated else None
            with closing(transfer):
                await transfer.update_weights(await compute.run(backend.weights), 0)
                yield VllmRollouts(rollouts=rollouts, transfer=transfer, offload=offload)


@dataclass(frozen=True, kw_only=True)
class VllmRollouts:
    rollouts: Rollouts
    transfer: Transfer
    offload: Callable[[], Awaitable[None]] | None
    """Frees the trainer's GPUs, if the servers are on them too."""

    async def run_group(self, job: Job) -> Group:
        return await self.rollouts.run_group(job)

    async def update_weights(self, weights: Mapping[str, Tensor], version: int) -> None:
        await self.transfer.update_weights(weights, version)

    @asynccontextmanager
    async def trainer_turn(self) -> AsyncIterator[None]:
        """After an error the servers stay asleep, since the run is ending."""
        if self.offload:
            await self.transfer.engines.call_engines("sleep")
        yield
        if self.offload:
            await self.offload()
            await self.transfer.engines.call_engines("wake")
