"""What a kind of engine is. Each is a folder here, whose `provider.py` ends in `PROVIDER = ItsClass`."""

import importlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from agentrl.cluster.placement import EngineDemand, Places
from agentrl.engines.config import EngineConfig
from agentrl.engines.pool import EnginePool, Replica, Replicas
from agentrl.models.hardware import ComputeThread
from agentrl.models.policy import Policy
from agentrl.models.weights import Weights
from agentrl.sampling import Sampling

Loader = Callable[[], Awaitable[Replica]]
"""Makes one replica. It is pickled, and called in that replica's actor."""


class WeightSource(Protocol):
    """The trainer, as far as engines know it."""

    async def weights(self) -> Weights: ...

    async def offload(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class EngineSpec:
    """What a run asks of its engines."""

    model: str
    config: EngineConfig
    processor: Any
    processor_kwargs: Mapping[str, Any]
    max_tokens: int | None
    trains: bool
    lora_rank: int
    adapter_suffices: bool
    """Whether a LoRA adapter holds all that training changes."""
    sampling: Sampling = Sampling()  # noqa: RUF009 (frozen)
    """How episodes are sampled, unless an agent asks for something else."""


class EngineProvider:
    """Starts one kind of engine. A run calls these methods in their order here."""

    def __init__(self, spec: EngineSpec) -> None:
        """Refuse bad settings here. No model has loaded yet."""
        self.spec = spec

    @classmethod
    def check_training(cls, model: str, sampling: Sampling) -> None:
        """Refuse what this engine cannot train with. Call it from `__init__`; `agentrl plan` calls it too."""

    @classmethod
    def demand(cls, config: EngineConfig) -> EngineDemand:
        """The actors and GPUs that it needs. By default an actor for each replica, if there are workers."""
        return EngineDemand(actors=config.engines, gpus_each=1) if config.workers else EngineDemand(in_driver=True)

    async def connect(self) -> None:
        """Make any quick check that needs the network."""

    async def local_replica(self, compute: ComputeThread, like: Policy | None) -> Replica:
        """The one replica, if the demand has no actors. `like` is the trainer's policy, if that is in this process."""
        raise NotImplementedError

    def loaders(self, places: Places, threads: int, folder: Path | None) -> list[Loader]:
        """One for each actor of the demand. On a CPU, each may use so many threads."""
        raise NotImplementedError

    @asynccontextmanager
    async def pool(
        self, replicas: Replicas, compute: ComputeThread, trainer: WeightSource | None, folder: Path | None
    ) -> AsyncIterator[EnginePool]:
        """The pool of the running replicas, until the run ends."""
        yield EnginePool(replicas, compute)

    async def aclose(self) -> None:
        """Undo `connect`."""


def provider_named(name: str) -> type[EngineProvider]:
    return importlib.import_module(f"agentrl.engines.{name}.provider").PROVIDER
