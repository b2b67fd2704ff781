"""Engines in Ray actors: the actor, the client that sessions call, and the driver's hold on them all."""

from __future__ import annotations

import asyncio
import pickle
import time
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import cloudpickle
import ray

from agentrl.cluster.supervisor import DEATHS, Supervisor, Watched, answer, cancelling, least_loaded, revived
from agentrl.concurrency import gather_or_cancel, uninterrupted
from agentrl.engines.protocol import EngineUnavailable, Generation, Request, Token
from agentrl.engines.waiting import listening, report_waiting
from agentrl.errors import EngineError

if TYPE_CHECKING:
    from torch import Tensor

    from agentrl.engines.provider import Loader

STREAM_SECONDS = 0.02
BACKUP_SECONDS = 1.0
"""Tokens that nobody waits for are still sent this often, so that an engine's death costs little of a long reply."""


def share_weights(weights: Mapping[str, Tensor]) -> ray.ObjectRef:
    """As arrays of bytes, which Ray's object store hands to every engine on a node without a copy."""
    import torch

    return ray.put(
        {name: (t.cpu().flatten().view(torch.uint8).numpy(), t.dtype, t.shape) for name, t in weights.items()}
    )


def _tensors(shared: dict[str, Any]) -> dict[str, Tensor]:
    import torch

    with warnings.catch_warnings(action="ignore"):  # that the arrays are read-only; they are only read
        return {name: torch.from_numpy(data).view(dtype).view(shape) for name, (data, dtype, shape) in shared.items()}


class _Starting(Exception):
    pass


class EngineActor(Watched):
    """A new process serves nothing until `start` has told it which weights are current."""

    def __init__(self) -> None:
        super().__init__()
        self._version = -1
        self._engine: Any = None
        self._changing = asyncio.Lock()

    async def start(self, load: bytes, weights: Any, version: int) -> None:
        """Also the way to update. Calls may repeat or overtake each other: the newest version wins.

        `weights` are shared tensors, or the record that tells a vLLM server where to get them."""
        async with self._changing:
            self._engine = self._engine or await pickle.loads(load)()
            if weights is not None and version > self._version:
                await self._engine.update_weights(_tensors(weights) if isinstance(weights, dict) else weights, version)
                self._version = version
        self.started.set()

    async def run(self, job: Callable[[Any], Awaitable[Any]]) -> Any:
        await self.started.wait()
        return await job(self._engine)

    async def generate(
        self, request: Request, seconds: float
    ) -> AsyncIterator[tuple[list[Token], Literal["stop", "length"] | None]]:
        """Yields new tokens, and at last why the reply ended. Neither means that the request waits for its turn."""
        if not self.started.is_set():
            raise _Starting
        unsent: list[Token] = []
        waiting = asyncio.Event()
        sent_at = time.monotonic()
        with listening(waiting.set):
            work = asyncio.create_task(self._engine.generate(request, unsent.append))
        try:
            while not (await asyncio.wait([work], timeout=seconds))[0]:
                # The newest token may be the last, and a client must never hold that without knowing it.
                tokens = unsent[:-1]
                del unsent[:-1]
                if tokens or (waiting.is_set() and time.monotonic() - sent_at >= BACKUP_SECONDS):
                    waiting.clear()
                    sent_at = time.monotonic()
                    yield tokens, None
            yield unsent, work.result().finish
        finally:
            work.cancel()


class RemoteEngine:
    """Asks the first replica that can serve. If that one fails, the reply goes on from the tokens that have arrived."""

    def __init__(self, *actors: Any) -> None:
        self._actors = actors

    async def generate(self, request: Request, on_token: Callable[[Token], None] | None = None) -> Generation:
        tokens: list[Token] = []
        while True:
            coming_back = []
            for actor in self._actors:
                try:
                    return await self._ask(actor, request, tokens, on_token)
                except (*DEATHS, _Starting):
                    coming_back.append(actor)
                except EngineUnavailable:
                    if actor is self._actors[-1] and not coming_back:
                        raise
            await revived(coming_back[0])
            with suppress(*DEATHS):
                await coming_back[0].ready.remote()

    async def _ask(
        self, actor: Any, request: Request, tokens: list[Token], on_token: Callable[[Token], None] | None
    ) -> Generation:
        seconds = STREAM_SECONDS if on_token and request.streamed else BACKUP_SECONDS
        stream = actor.generate.remote(request.after(tokens), seconds)
        with cancelling(stream):
            async for reply in stream:
                fresh, finish = await answer(reply)
                if not (fresh or finish):
                    report_waiting()
                tokens += fresh
                if on_token:
                    for token in fresh:
                        on_token(token)
                if finish:
                    return Generation(tokens=tokens, finish=finish)
        raise EngineError("the engine ended a reply without finishing it")


class RayReplicas:
    """Starts an actor for each loader, with the Ray options of its place. The supervisor knows when they are ready."""

    def __init__(self, supervisor: Supervisor, loaders: Sequence[Loader], places: Sequence[Mapping[str, Any]]) -> None:
        self._supervisor = supervisor
        self._weights: Any = None
        self._version = 0
        self.actors = [
            supervisor.spawn(f"engine {number}", EngineActor, partial(self._start, cloudpickle.dumps(load)), **place)
            for number, (load, place) in enumerate(zip(loaders, places, strict=True))
        ]
        self.engine = self

    async def generate(self, request: Request, on_token: Callable[[Token], None] | None = None) -> Generation:
        actor = least_loaded(self.actors)
        return await self._supervisor.persist(actor, lambda _: RemoteEngine(actor.handle).generate(request, on_token))

    async def update_weights(self, weights: Any, version: int) -> None:
        """The newest weights stay in the object store, for any engine that restarts."""
        if isinstance(weights, Mapping):
            weights = await uninterrupted(asyncio.to_thread(share_weights, weights))
        self._weights = weights
        self._version = version
        await gather_or_cancel(self._supervisor.call(actor, actor.start) for actor in self.actors)

    async def on_each(self, job: Callable[[Any], Awaitable[Any]]) -> list[Any]:
        calls = (self._supervisor.call(actor, lambda handle: handle.run.remote(job)) for actor in self.actors)
        return await gather_or_cancel(calls)

    def _start(self, load: bytes, handle: Any) -> Any:
        return handle.start.remote(load, self._weights, self._version)
