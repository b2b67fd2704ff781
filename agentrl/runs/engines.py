"""What generates for a run: an endpoint, the embedded engine or vLLM, in this process or in Ray actors."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from agentrl.cluster.placement import Places, replica_count
from agentrl.cluster.shipped_code import Parcel
from agentrl.models.hardware import ComputeThread
from agentrl.models.policy import Policy
from agentrl.recipe import Recipe
from agentrl.rollouts.endpoint import Endpoint
from agentrl.rollouts.schedule import Plan
from agentrl.runs.placement import compute_thread, load_engine, load_replica
from agentrl.settings import Settings
from agentrl.store import Episodes
from agentrl.trainers.frozen.host import portable

if TYPE_CHECKING:
    from agentrl.engines.vllm.provider import Servers


@dataclass(kw_only=True)
class Engines:
    model: str
    settings: Settings
    resources: AsyncExitStack
    servers: "Servers | None" = None
    here: Any = None
    """The engine, if it is in this process."""

    @classmethod
    @asynccontextmanager
    async def prepare(
        cls, recipe: Recipe, settings: Settings, processor: Any, plans: list[Plan], *, train: bool
    ) -> AsyncIterator[Self]:
        """Does what is quick, so that a wrong address is refused before any model is loaded."""
        async with AsyncExitStack() as stack:
            engines = cls(model=recipe.model, settings=settings, resources=stack)
            if settings.endpoint:
                engines.here = await stack.enter_async_context(
                    Endpoint.connect(recipe.model, settings, plans[0].sampling)
                )
            elif settings.engine == "vllm":
                from agentrl.engines.vllm.provider import Servers

                engines.servers = Servers.of(recipe, settings, processor, train=train)
                for connect in engines.servers.connections():
                    engine = await stack.enter_async_context(aclosing(await connect()))
                    engines.here = None if settings.workers else engine
            yield engines

    async def load_here(self, compute: ComputeThread, threads: int, like: Policy | None) -> None:
        if self.here or replica_count(self.settings):
            return
        if self.settings.max_lag:
            compute = self.resources.enter_context(closing(await compute_thread(threads)))
        self.here = await load_engine(self.model, self.settings, compute, like)

    @asynccontextmanager
    async def start(
        self, parcel: Parcel | None, episodes: Episodes, places: Places, threads: int, folder: Path | None
    ) -> AsyncIterator[Any]:
        """Gives the engine of this process, or the manager of the actors."""
        if self.here:
            yield self.here
            return
        from agentrl.rollouts.manager import AgentLoopManager

        load: Any
        if self.servers is None:
            settings = replace(self.settings, device="auto" if places.on_gpus else "cpu")
            load = partial(load_replica, portable(self.model), settings, threads)
        else:
            cpu_threads = 0 if places.on_gpus else threads
            load = self.servers.connections() or self.servers.replicas(places.engine_gpus, cpu_threads, folder)
        async with AgentLoopManager.start(load, parcel, episodes, self.settings, places=places.engines) as manager:
            yield manager
