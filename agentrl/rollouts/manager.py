"""Groups of episodes on Ray: workers that run them, and engines that sample for them."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import cloudpickle
import ray

from agentrl.actors import Actor, Supervisor, Watched, answer, cancelling
from agentrl.concurrency import cancel_all, gather_or_cancel, uninterrupted
from agentrl.engines.remote import EngineActor, RemoteEngine, share_weights
from agentrl.rollouts.group import Group, Job
from agentrl.rollouts.parcel import Parcel
from agentrl.settings import Settings
from agentrl.store import Episodes
from agentrl.store.episode import EPISODES

if TYPE_CHECKING:
    from torch import Tensor

    from agentrl.rollouts.worker import AgentLoopWorker

CLOSE_SECONDS = 10


class WorkerActor(Watched):
    def __init__(self) -> None:
        super().__init__()
        self._workers: list[AgentLoopWorker] = []
        """One for each engine. They share everything else."""
        self._running: dict[str, asyncio.Task[Group]] = {}
        self._resources = AsyncExitStack()

    async def start(self, parcel: Parcel, engines: list[Any], episodes: Episodes, settings: Settings) -> None:
        if not self.started.is_set():
            from agentrl.rollouts.worker import AgentLoopWorker  # slow to import, so not before Ray can reach us

            chat_format, programs, host = parcel.open()
            for owner in (host, *programs.values()):
                self._resources.push_async_callback(owner.aclose)
            self._workers = [
                AgentLoopWorker(RemoteEngine(engine), chat_format, episodes, programs, settings, host)
                for engine in engines
            ]
            self.started.set()

    async def run_group(self, pickled_job: bytes, engine: int) -> Group:
        await self.started.wait()
        job = pickle.loads(pickled_job)
        if earlier := self._running.get(job.group):  # the driver lost its connection, and took us for dead
            await cancel_all([earlier])
        task = self._running[job.group] = asyncio.create_task(self._workers[engine].run_group(job))
        try:
            return await task
        finally:
            if self._running.get(job.group) is task:
                del self._running[job.group]

    async def close(self) -> None:
        await cancel_all(list(self._running.values()))
        await self._resources.aclose()


class AgentLoopManager:
    """Only jobs and tags pass through here. Episodes go from the workers to the store."""

    def __init__(self, load_engine: bytes, parcel: ray.ObjectRef, episodes: Episodes, settings: Settings) -> None:
        self._load_engine, self._parcel, self._episodes, self._settings = load_engine, parcel, episodes, settings
        self._supervisor = Supervisor()
        self.engines: list[Actor] = []
        self.workers: list[Actor] = []
        self._weights: tuple[Any, int] = None, 0

    @classmethod
    @asynccontextmanager
    async def start(
        cls,
        load_engine: Callable[[], Awaitable[Any]],
        parcel: Parcel,
        episodes: Episodes,
        settings: Settings,
        *,
        gpus_per_engine: int = 0,
    ) -> AsyncIterator[Self]:
        """`parcel` holds a worker's chat format, programs and host. `episodes` must be in a sharded store."""
        manager = cls(cloudpickle.dumps(load_engine), ray.put(parcel), episodes, settings)
        async with aclosing(manager._supervisor):
            await manager._spawn(gpus_per_engine)
            try:
                yield manager
            finally:
                closing = [worker.handle.close.remote() for worker in manager.workers if worker.up]
                with suppress(TimeoutError):
                    await asyncio.wait_for(asyncio.gather(*closing, return_exceptions=True), CLOSE_SECONDS)

    async def run_group(self, job: Job) -> Group:
        """A group stays with one engine, which caches its prompt, and one worker, in case it is what kills workers."""
        worker, engine = (min(each, key=lambda a: (not a.up, a.load)) for each in (self.workers, self.engines))

        async def attempt(number: int) -> Group:
            stored = await self._episodes.store.tags(EPISODES, job.keys) if number else job.stored
            # Ray's own pickler does not know which modules go by value.
            pickled = cloudpickle.dumps(replace(job, stored=stored))
            call = worker.handle.run_group.remote(pickled, self.engines.index(engine))
            with cancelling(call):
                return await answer(call)

        worker.load, engine.load = worker.load + job.size, engine.load + job.size
        try:
            return await self._supervisor.persist(worker, attempt)
        finally:
            worker.load, engine.load = worker.load - job.size, engine.load - job.size

    async def update_weights(self, weights: Mapping[str, Tensor], version: int) -> None:
        """Versions must rise. The newest weights stay in the object store, for any engine that restarts."""
        self._weights = await uninterrupted(asyncio.to_thread(share_weights, weights)), version
        await self._call_all(self.engines, self._start_engine)

    async def _spawn(self, gpus: int) -> None:
        spawn = self._supervisor.spawn
        for number in range(self._settings.engines):
            self.engines.append(spawn(f"engine {number}", EngineActor, self._start_engine, gpus))
        for number in range(self._settings.workers):
            self.workers.append(spawn(f"worker {number}", WorkerActor, self._start_worker))
        await gather_or_cancel(
            [self._call_all(self.engines, self._start_engine), self._call_all(self.workers, self._start_worker)]
        )

    def _start_engine(self, handle: Any) -> Any:
        return handle.start.remote(self._load_engine, *self._weights)

    def _start_worker(self, handle: Any) -> Any:
        engines = [engine.handle for engine in self.engines]
        return handle.start.remote(self._parcel, engines, self._episodes, self._settings)

    async def _call_all(self, actors: list[Actor], call: Callable[[Any], Any]) -> None:
        async def attempt(actor: Actor, _: int) -> None:
            await answer(call(actor.handle))

        await gather_or_cancel(self._supervisor.persist(actor, partial(attempt, actor)) for actor in actors)
