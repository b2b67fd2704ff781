"""Where a frozen model (a teacher or a reward model) runs: beside the trainer, or in a Ray actor of its own."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from agentrl.models.config import DeviceConfig
from agentrl.models.hardware import ComputeThread
from agentrl.models.pretrained import portable_name

In = TypeVar("In")
Out = TypeVar("Out")


@dataclass(frozen=True)
class FrozenHost:
    config: DeviceConfig
    compute: ComputeThread
    gpus: int | None = None
    """For an actor. None keeps the model in this process."""

    @asynccontextmanager
    async def load(
        self, load: Callable[[str, DeviceConfig], Callable[[In], Out]], model: str
    ) -> AsyncIterator[Callable[[In], Awaitable[Out]]]:
        """`load` gives a model as a blocking function. This gives it as one to await."""
        if self.gpus is None:
            yield partial(self.compute.run, await self.compute.run(load, model, self.config))
            return
        from agentrl.trainers.frozen.actor import RemoteModel

        config = replace(self.config, device="auto" if self.gpus else "cpu")
        load_there = partial(load, portable_name(model), config)
        async with aclosing(RemoteModel(model, load_there, self.gpus, self.compute.threads)) as remote:
            await remote.supervisor.call(remote.actor, lambda handle: handle.ready.remote())
            yield remote
