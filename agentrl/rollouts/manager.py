"""Groups of episodes on Ray: workers that run them, and engines that sample for them."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import cloudpickle
import ray

from agentrl.cluster.shipped_code import Parcel
from agentrl.cluster.supervisor import Actor, Supervisor, Watched, answer, cancelling
from agentrl.concurrency import cancel_all, gather_or_cancel, uninterrupted
from agentrl.engines.protocol import Generation, Request, Token
from agentrl.engines.ray_replicas import EngineActor, RemoteEngine, share_weights
from agentrl.rollouts.group import Group, Job
from agentrl.settings import Settings
from agentrl.store import Episodes
from agentrl.store.episode import EPISODES

if TYPE_CHECKING:
    from agentrl.rollouts.worker import AgentLoopWorker

CLOSE_SECONDS = 10

Loader = Callable[[], Awaitable[Any]]


class WorkerActor(Watched):
    def __init__(self) -> None:
        super().__init__()
        self._workers: list[AgentLoopWorker] = []
        """One for each engine, which falls back on the engines after it. They share everything else."""
        self._running: dict[str, asyncio.Task[Group]] = {}
        self._resources = AsyncExitStack()

    async def start(self, parcel: Parcel, engines: list[Any], episodes: Episodes, settings: Settings) -> None:
        if not self.started.is_set():
            from agentrl.rollouts.worker import AgentLoopWorker  # slow to import, so not before Ray can reach us

            chat_format, programs, host = parcel.open()
            for owner in (host, *programs.values()):
                self._resources.push_async_callback(owner.aclose)
            replicas = [RemoteEngine(*engines[first:], *engines[:first]) for first in range(len(engines))]
            self._workers = [AgentLoopWorker(e, chat_format, episodes, programs, settings, host) for e in replicas]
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

    def __init__(self, parcel: ray.ObjectRef, episodes: Episodes, settings: Settings) -> None:
        self._parcel, self._episodes, self._settings = parcel, episodes, settings
        self._supervisor = Supervisor()
        self.engines: list[Actor] = []
        self.workers: list[Actor] = []
        self._loaders: list[bytes] = []
        self._weights: tuple[Any, int] = None, 0

    @classmethod
    @asynccontextmanager
    async def start(
        cls,
        load_engine: Loader | Sequence[Loader],
        parcel: Parcel | None,
        episodes: Episodes,
        settings: Settings,
        *,
        places: Sequence[Mapping[str, Any]] = (),
    ) -> AsyncIterator[Self]:
        """`parcel` holds a worker's chat format, programs and host. `episodes` must be in a sharded store.

        `load_engine` is for all engines, or one for each. `places` has each engine's Ray options."""
        loaders = [load_engine] * settings.engines if callable(load_engine) else load_engine
        manager = cls(ray.put(parcel), episodes, settings)
        async with aclosing(manager._supervisor):
            await manager._spawn(loaders, places or [{}] * len(loaders))
            try:
                yield manager
            finally:
                closing = [worker.handle.close.remote() for worker in manager.workers if worker.up]
                if settings.vllm_urls:  # those servers go on without us
                    closing += [engine.handle.call.remote("aclose") for engine in manager.engines if engine.up]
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

    async def generate(self, request: Request, on_token: Callable[[Token], None] | None = None) -> Generation:
        """For the driver's own requests: its episodes, when there are no workers, and checks of the weights."""
        engine = min(self.engines, key=lambda each: (not each.up, each.load))
        return await self._supervisor.persist(engine, lambda _: RemoteEngine(engine.handle).generate(request, on_token))

    async def update_weights(self, weights: Any, version: int) -> None:
        """Versions must rise. The newest weights stay in the object store, for any engine that restarts."""
        if isinstance(weights, Mapping):
            weights = await uninterrupted(asyncio.to_thread(share_weights, weights))
        self._weights = weights, version
        await self._start_engines()

    async def call_engines(self, method: str) -> list[Any]:
        return await self._call_all({e: lambda handle: handle.call.remote(method) for e in self.engines})

    async def _spawn(self, loaders: Sequence[Loader], places: Sequence[Mapping[str, Any]]) -> None:
        spawn, self._loaders = self._supervisor.spawn, [cloudpickle.dumps(load) for load in loaders]
        for number, place in enumerate(places):
            self.engines.append(spawn(f"engine {number}", EngineActor, partial(self._start_engine, number), **place))
        for number in range(self._settings.workers):
            self.workers.append(spawn(f"worker {number}", WorkerActor, self._start_worker))
        await gather_or_cancel([self._start_engines(), self._call_all(dict.fromkeys(self.workers, self._start_worker))])

    async def _start_engines(self) -> list[Any]:
        return await self._call_all({e: partial(self._start_engine, number) for number, e in enumerate(self.engines)})

    def _start_engine(self, number: int, handle: Any) -> Any:
        return handle.start.remote(self._loaders[number], *self._weights)

    def _start_worker(self, handle: Any) -> Any:
        engines = [engine.handle for engine in self.engines]
        return handle.start.remote(self._parcel, engines, self._episodes, self._settings)

    async def _call_all(self, calls: Mapping[Actor, Callable[[Any], Any]]) -> list[Any]:
        async def attempt(actor: Actor, _: int) -> Any:
            return await answer(calls[actor](actor.handle))

        return await gather_or_cancel(self._supervisor.persist(actor, partial(attempt, actor)) for actor in calls)
