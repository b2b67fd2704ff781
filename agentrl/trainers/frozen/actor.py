"""A frozen model in a Ray actor. It has no state, so after a death its work is simply repeated."""

import pickle
from collections.abc import Callable
from typing import Any

from agentrl.cluster.supervisor import Supervisor, Watched
from agentrl.models.hardware import ComputeThread, pick_device
from agentrl.models.process import tune_actor


class FrozenActor(Watched):
    async def start(self, load: bytes, threads: int | None) -> None:
        tune_actor(pick_device())
        self._compute = ComputeThread(threads)
        self._model = await self._compute.run(pickle.loads(load))
        self.started.set()

    async def run(self, items: Any) -> Any:
        await self.started.wait()
        return await self._compute.run(self._model, items)


class RemoteModel:
    def __init__(self, name: str, load: Callable[[], Any], gpus: int, threads: int | None) -> None:
        pickled = pickle.dumps(load)
        self.supervisor = Supervisor()
        self.actor = self.supervisor.spawn(
            f"the replica of {name}", FrozenActor, lambda handle: handle.start.remote(pickled, threads), gpus
        )

    async def __call__(self, items: Any) -> Any:
        return await self.supervisor.call(self.actor, lambda handle: handle.run.remote(items))

    async def aclose(self) -> None:
        await self.supervisor.aclose()
