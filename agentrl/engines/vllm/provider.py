"""Starting vLLM servers for a run, or connecting to the user's own."""

import asyncio
import logging
import os
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from agentrl.cluster.placement import EngineDemand, Places
from agentrl.concurrency import cancel_all
from agentrl.engines.config import EngineConfig
from agentrl.engines.pool import EnginePool, Replicas
from agentrl.engines.protocol import Request
from agentrl.engines.provider import EngineProvider, EngineSpec, Loader, WeightSource
from agentrl.engines.vllm import nccl
from agentrl.engines.vllm.allowed_tokens import MOST_KEPT
from agentrl.engines.vllm.client import Client
from agentrl.engines.vllm.engine import VllmEngine
from agentrl.engines.vllm.health import OUTAGE_SECONDS
from agentrl.engines.vllm.model_facts import ModelFacts
from agentrl.engines.vllm.pool import VllmPool
from agentrl.engines.vllm.probes import probe_prompt
from agentrl.engines.vllm.server import LOOPBACK, Launch, start_replica
from agentrl.errors import AgentRLError, ConfigError
from agentrl.models.hardware import ComputeThread
from agentrl.models.policy import Policy
from agentrl.models.pretrained import load_config, model_skeleton, portable_name, quantization_of
from agentrl.models.routers import expert_count
from agentrl.sampling import Sampling

logger = logging.getLogger(__name__)

SLOW_CORE_FLOPS = 1e10


class VllmProvider(EngineProvider):
    def __init__(self, spec: EngineSpec) -> None:
        super().__init__(spec)
        if spec.trains:
            self.check_training(spec.model, spec.sampling)
        self.model = ModelFacts.load(portable_name(spec.model), spec.processor, spec.max_tokens)
        if spec.trains and spec.config.router_replay and expert_count(load_config(spec.model)) > 1:
            self.model = replace(self.model, reports_experts=True)
        self.transfer = spec.config.weight_transfer if spec.trains else None
        if self.transfer == "auto":
            self.transfer = "lora" if spec.adapter_suffices and _takes_adapter(spec.model) else "disk"
        self._clients = [Client(url, os.environ.get("AGENTRL_VLLM_KEY")) for url in spec.config.vllm_servers]
        self._connected: list[VllmEngine] = []
        self.launch = None if self._clients else self._checked_launch()

    @classmethod
    def check_training(cls, model: str, sampling: Sampling) -> None:
        if sampling.top_k > MOST_KEPT:
            raise ConfigError(f"training on vLLM takes a top_k of at most {MOST_KEPT}, not {sampling.top_k}")
        if method := quantization_of(load_config(model)):
            raise ConfigError(
                f"{model!r} is quantized with {method}, so vLLM would expect packed weights from the trainer. "
                "Train an unquantized copy (see docs/models.md), or use engine='embedded'"
            )

    @classmethod
    def demand(cls, config: EngineConfig) -> EngineDemand:
        if config.vllm_urls:
            return EngineDemand(actors=len(config.vllm_servers) if config.workers else 0)
        return EngineDemand(
            actors=config.engines,
            gpus_each=config.tensor_parallel or 1,
            fills_gpus=True,
            colocated=bool(config.colocate),
        )

    async def connect(self) -> None:
        for client in self._clients:
            self._connected.append(await VllmEngine.connect(client, self.model, self.transfer))
            if self.spec.trains and self.spec.sampling.is_truncated:  # A server that cannot list them refuses this.
                sampling = replace(self.spec.sampling, max_new_tokens=1)
                await self._connected[-1].generate(Request(prompt=probe_prompt(self.model), sampling=sampling))

    async def local_replica(self, compute: ComputeThread, like: Policy | None) -> VllmEngine:
        return self._connected[0]

    def loaders(self, places: Places, threads: int, folder: Path | None) -> list[Loader]:
        if self.launch is None:
            return [partial(VllmEngine.connect, client, self.model, self.transfer) for client in self._clients]
        self.transfer = self._transfer_between(places, self.launch)
        between_nodes = self.transfer == "nccl" and nccl.own_address() != LOOPBACK
        launch = replace(self.launch, transfer=self.transfer, nccl_between_nodes=between_nodes)
        if not places.on_gpus:
            repacks = self.spec.trains and expert_count(load_config(self.spec.model)) > 1
            seconds = self._cpu_pass_seconds(threads)
            launch = replace(launch, threads=threads, pass_seconds=seconds, repacks_experts=repacks)
        return [
            partial(start_replica, replace(launch, gpus=ids, log=folder and folder / f"vllm-{number}.log"), self.model)
            for number, ids in enumerate(places.engine_gpus)
        ]

    @asynccontextmanager
    async def pool(
        self, replicas: Replicas, compute: ComputeThread, trainer: WeightSource | None, folder: Path | None
    ) -> AsyncIterator[EnginePool]:
        if trainer is None:
            yield EnginePool(replicas, compute)
            return
        async with AsyncExitStack() as stack:
            if self._clients:
                stack.push_async_callback(_unload_adapters, replicas)
            if folder is None:
                # In the working directory, since other machines cannot see this one's temporary folder.
                here = Path.cwd() if os.access(".", os.W_OK) else None
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="agentrl-", dir=here)))
            colocated = trainer if self.spec.config.colocate else None
            pool = VllmPool(replicas, compute, str(self.transfer), self.model.name, folder, colocated)
            stack.enter_context(closing(pool))
            # This replaces the weights of an earlier run, and shows that the transfer works.
            await pool.update_weights(await trainer.weights(), 0)
            if self.transfer in ("nccl", "ipc"):
                watch = asyncio.create_task(pool.serve_restarted(trainer))
                watch.add_done_callback(_report_failure)
                stack.push_async_callback(cancel_all, [watch])
            yield pool

    async def aclose(self) -> None:
        for engine in self._connected:
            await engine.aclose()

    def _transfer_between(self, places: Places, launch: Launch) -> str | None:
        """How weights will travel, now that it is known where the trainer and the servers are."""
        config = self.spec.config
        engine_gpus = len(places.engines) * launch.tensor_parallel
        on_one_gpu = bool(config.colocate) and engine_gpus == 1 and len(places.ranks) <= 1
        if self.transfer in ("nccl", "ipc") and not places.on_gpus:
            raise ConfigError(f"weight_transfer={self.transfer!r} needs GPUs; use disk")
        if self.transfer == "ipc" and not on_one_gpu:
            raise ConfigError("weight_transfer='ipc' needs colocate, with the trainer and one server on one GPU")
        if self.transfer == "disk" and config.weight_transfer == "auto" and places.on_gpus:
            if on_one_gpu:
                return "ipc"
            if not config.colocate and not launch.python:  # the trainer's end is vLLM's code too
                return "nccl"
        return self.transfer

    def _cpu_pass_seconds(self, threads: int) -> float:
        """On a CPU, a server takes a whole context in one pass."""
        parameters = model_skeleton(self.model.name).num_parameters()
        return 2 * parameters * (self.model.context or 0) / (threads * SLOW_CORE_FLOPS)

    def _checked_launch(self) -> Launch:
        config = self.spec.config
        python = config.vllm_python and str(Path(config.vllm_python).expanduser())
        found = python and shutil.which(python)
        launch = Launch(
            model=self.model.name,
            python=str(Path(found).absolute()) if found else python,
            max_tokens=self.spec.max_tokens,
            dtype=config.dtype,
            tensor_parallel=config.tensor_parallel or 1,
            cache_gb=config.cache_gb,
            transfer=self.transfer,
            lora_rank=self.spec.lora_rank,
            reports_experts=self.model.reports_experts,
            colocated=bool(config.colocate),
            processor_kwargs=self.spec.processor_kwargs,
            args=config.vllm_args or "",
        )
        launch.check()
        if self.transfer == "nccl":  # the trainer's end is vLLM's code too
            replace(launch, python=None).check()
        return launch


def _takes_adapter(model: str) -> bool:
    """vLLM adapts experts only as a gated pair of stacks. Other mixtures, such as Nemotron-H, are sent merged."""
    parameters = model_skeleton(model).named_parameters()
    stacks = {name.rpartition(".")[2] for name, each in parameters if each.ndim == 3 and "expert" in name}
    return stacks in (set(), {"gate_up_proj", "down_proj"})


def _report_failure(watch: asyncio.Task[None]) -> None:
    if not watch.cancelled():
        logger.error("a restarted vLLM gets no weights before the next step: %s", watch.exception())


async def _unload_adapters(replicas: Replicas) -> None:
    """The user's own servers outlast the run."""
    with suppress(AgentRLError, TimeoutError):
        await asyncio.wait_for(replicas.on_each(_close_quietly), OUTAGE_SECONDS)


async def _close_quietly(engine: VllmEngine) -> None:
    with suppress(AgentRLError):  # one server's failure must not cancel the unloading on the others
        await engine.aclose()


PROVIDER = VllmProvider
