"""A teacher or a reward model in a Ray actor. It has no state, so after a death its work is simply repeated."""

import asyncio
import pickle
from dataclasses import dataclass
from typing import Any, Self

import torch
from transformers.utils import logging

from agentrl.cluster.supervisor import Actor, Supervisor, Watched, answer
from agentrl.models.hardware import ComputeThread


class ScorerActor(Watched):
    async def start(self, job: bytes, threads: int) -> None:
        logging.disable_progress_bar()
        self._compute = ComputeThread()
        await self._compute.run(torch.set_num_threads, threads)
        self._model = await self._compute.run(*pickle.loads(job))
        self.started.set()

    async def ready(self) -> None:
        await self.started.wait()

    async def score(self, items: Any) -> Any:
        await self.started.wait()
        return await self._compute.run(self._model.score, items)


@dataclass(frozen=True)
class RemoteScorer:
    supervisor: Supervisor
    actor: Actor

    @classmethod
    async def start(cls, name: str, job: bytes, gpus: int) -> Self:
        """`job` is a pickled loader and its arguments. Returns once the model has loaded."""
        supervisor, threads = Supervisor(), await asyncio.to_thread(torch.get_num_threads)  # the loop has one
        actor = supervisor.spawn(name, ScorerActor, lambda handle: handle.start.remote(job, threads), gpus)
        try:
            await supervisor.persist(actor, lambda _: answer(actor.handle.ready.remote()))
        except BaseException:
            await supervisor.aclose()
            raise
        return cls(supervisor, actor)

    async def score(self, items: Any) -> Any:
        return await self.supervisor.persist(self.actor, lambda _: answer(self.actor.handle.score.remote(items)))

    async def aclose(self) -> None:
        await self.supervisor.aclose()
