"""The engines of a run, as the trainer and the workers see them."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from agentrl.engines.protocol import Engine
from agentrl.models.hardware import ComputeThread
from agentrl.models.weights import Weights

T = TypeVar("T")
Sent = TypeVar("Sent", contravariant=True)
"""What a pool sends its replicas: a mapping of tensors, or a dataclass that says where to get them."""


class Replica(Engine, Protocol[Sent]):
    """An engine whose weights can change."""

    async def update_weights(self, weights: Sent, version: int) -> None:
        """Returns once it samples with them."""
        ...


class Replicas(Protocol[Sent]):
    """Where a run's replicas are: one in this process, or any number in Ray actors."""

    @property
    def engine(self) -> Engine:
        """For this process's own requests."""
        ...

    async def update_weights(self, weights: Sent, version: int) -> None:
        """Returns once every replica samples with them. Versions must rise."""
        ...

    async def on_each(self, job: Callable[[Any], Awaitable[T]]) -> list[T]:
        """Run `job(replica)` where each replica is."""
        ...


@dataclass(frozen=True)
class LocalReplica(Generic[Sent]):
    engine: Replica[Sent]

    async def update_weights(self, weights: Sent, version: int) -> None:
        await self.engine.update_weights(weights, version)

    async def on_each(self, job: Callable[[Any], Awaitable[T]]) -> list[T]:
        return [await job(self.engine)]


@dataclass
class EnginePool:
    """Sends its replicas the weights as tensors. An engine that takes them in another way has a subclass."""

    replicas: Replicas
    compute: ComputeThread
    version: int = field(default=0, init=False)
    """Of the weights that are live."""

    @property
    def engine(self) -> Engine:
        return self.replicas.engine

    async def update_weights(self, weights: Weights, version: int) -> None:
        await self._send(weights, version)
        self.version = version

    def trainer_turn(self) -> AbstractAsyncContextManager[None]:
        """Held while the backend computes, so that engines on the same devices can make room."""
        return nullcontext()

    async def _send(self, weights: Weights, version: int) -> None:
        await self.replicas.update_weights(await self.compute.run(weights.changed), version)
