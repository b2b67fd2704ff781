"""Groups of episodes on Ray: the worker actors, and the driver's side of them."""

import asyncio
import pickle
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import cloudpickle
import ray

from agentrl.cluster.shipped_code import ShippedCode
from agentrl.cluster.supervisor import Actor, Supervisor, Watched, answer, cancelling, least_loaded
from agentrl.concurrency import cancel_all
from agentrl.engines.ray_replicas import RemoteEngine
from agentrl.rollouts.config import EpisodeConfig
from agentrl.rollouts.group import Group, GroupRunner, Job
from agentrl.rollouts.summary import stored_group
from agentrl.store import Episodes

CLOSE_SECONDS = 10


class WorkerActor(Watched):
    def __init__(self) -> None:
        super().__init__()
        self._workers: list[GroupRunner] = []
        """One for each engine, which falls back on the engines after it. They share everything else."""
        self._running: dict[str, asyncio.Task[Group]] = {}
        self._resources = AsyncExitStack()

    async def start(self, code: ShippedCode, engines: list[Any], episodes: Episodes, config: EpisodeConfig) -> None:
        if self.started.is_set():
            return
        # These are slow to import, so not before Ray can reach this actor.
        from agentrl.rollouts.session import Session
        from agentrl.rollouts.worker import AgentLoopWorker

        chat_format, programs, host = code.load()
        for owner in (host, *programs.values()):
            self._resources.push_async_callback(owner.aclose)
        for first in range(len(engines)):
            new_session = partial(Session, RemoteEngine(*engines[first:], *engines[:first]), chat_format)
            self._workers.append(AgentLoopWorker(new_session, episodes, programs, config, host))
        self.started.set()

    async def run_group(self, pickled_job: bytes, engine: int) -> Group:
        await self.started.wait()
        job = pickle.loads(pickled_job)
        if earlier := self._running.get(job.group):  # the driver lost its connection, and took this actor for dead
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
    """Runs groups in worker actors. Only jobs and summaries pass through here; episodes go straight to the store."""

    def __init__(
        self,
        supervisor: Supervisor,
        workers: int,
        engines: Sequence[Actor],
        code: ShippedCode,
        episodes: Episodes,
        config: EpisodeConfig,
    ) -> None:
        """`code` holds a worker's chat format, programs and host. `episodes` must be in a sharded store."""
        self._supervisor = supervisor
        self._episodes = episodes
        self.engines = engines
        arguments = ray.put(code), [engine.handle for engine in engines], episodes, config
        self.workers = [
            supervisor.spawn(f"worker {number}", WorkerActor, lambda handle: handle.start.remote(*arguments))
            for number in range(workers)
        ]

    async def run_group(self, job: Job) -> Group:
        """A group stays with one engine, which caches its prompt, and one worker, in case it is what kills workers."""
        worker = least_loaded(self.workers)
        engine = least_loaded(self.engines)

        async def attempt(number: int) -> Group:
            stored = await stored_group(self._episodes, job.group) if number else job.stored
            pickled = cloudpickle.dumps(replace(job, stored=stored))  # Ray's pickler does not know what goes by value
            call = worker.handle.run_group.remote(pickled, self.engines.index(engine))
            with cancelling(call):
                return await answer(call)

        worker.load += job.size
        engine.load += job.size
        try:
            return await self._supervisor.persist(worker, attempt)
        finally:
            worker.load -= job.size
            engine.load -= job.size

    async def aclose(self) -> None:
        """Give the workers a moment to close their envs and tools."""
        closing = [worker.handle.close.remote() for worker in self.workers if worker.up]
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*closing, return_exceptions=True), CLOSE_SECONDS)
