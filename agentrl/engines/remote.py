"""An engine in a Ray actor, and the client that sessions call."""

from __future__ import annotations

import asyncio
import pickle
import warnings
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import ray

from agentrl.actors import DEATHS, Watched, answer, cancelling, revived
from agentrl.engines.protocol import Generation, Request, Token
from agentrl.errors import EngineError
from agentrl.sampling import derive_seed

if TYPE_CHECKING:
    from torch import Tensor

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


class EngineActor(Watched):
    """A new process serves nothing until `start` has told it which weights are current."""

    def __init__(self) -> None:
        super().__init__()
        self._version = 0
        self._engine: Any = None
        self._changing = asyncio.Lock()

    async def start(self, load: bytes, weights: dict[str, Any] | None, version: int) -> None:
        """Also the way to update. Calls may repeat or overtake each other: the newest version wins."""
        async with self._changing:
            self._engine = self._engine or await pickle.loads(load)()
            if weights is not None and version > self._version:
                await self._engine.update_weights(_tensors(weights), version)
                self._version = version
        self.started.set()

    async def generate(
        self, request: Request, seconds: float
    ) -> AsyncIterator[tuple[list[Token], Literal["stop", "length"] | None]]:
        await self.started.wait()
        unsent: list[Token] = []
        work = asyncio.create_task(self._engine.generate(request, unsent.append))
        try:
            while not (await asyncio.wait([work], timeout=seconds))[0]:
                # The newest token may be the last, and a client must never hold that without knowing it.
                tokens, unsent[:-1] = unsent[:-1], []
                if tokens:
                    yield tokens, None
            yield unsent, work.result().finish
        finally:
            work.cancel()


class RemoteEngine:
    """If the actor dies, a reply goes on from the tokens that have arrived, once the actor is back."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    async def generate(self, request: Request, on_token: Callable[[Token], None] | None = None) -> Generation:
        tokens: list[Token] = []
        while True:
            stream = self._actor.generate.remote(_rest(request, tokens), STREAM_SECONDS if on_token else BACKUP_SECONDS)
            try:
                with cancelling(stream):
                    async for reply in stream:
                        fresh, finish = await answer(reply)
                        tokens += fresh
                        if on_token:
                            for token in fresh:
                                on_token(token)
                        if finish:
                            break
                    else:
                        raise EngineError("the engine ended a reply without finishing it")
                return Generation(tokens=tokens, finish=finish)
            except DEATHS:
                await revived(self._actor)


def _rest(request: Request, tokens: list[Token]) -> Request:
    if not tokens:
        return request
    sampling = request.sampling
    # With the old seed, the rest would repeat the random draws of the beginning.
    seed = None if sampling.seed is None else derive_seed(sampling.seed, len(tokens))
    sampling = replace(sampling, max_new_tokens=sampling.max_new_tokens - len(tokens), seed=seed)
    return replace(request, prompt=[*request.prompt, *(token.id for token in tokens)], sampling=sampling)
