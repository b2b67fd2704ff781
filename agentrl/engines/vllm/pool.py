"""The pool of vLLM servers, and how it gets the trainer's weights: by a folder, as an adapter, by NCCL or by IPC."""

import asyncio
import secrets
import shutil
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate, chain
from pathlib import Path
from typing import TypeVar

from safetensors import SafetensorError
from torch import Tensor

from agentrl.concurrency import gather_or_cancel, uninterrupted
from agentrl.engines.pool import EnginePool, Replicas
from agentrl.engines.provider import WeightSource
from agentrl.engines.vllm import ipc, nccl
from agentrl.engines.vllm.engine import VllmEngine
from agentrl.engines.vllm.weight_updates import Adapter, Broadcast, Checkpoint, HandedOver, NcclGroup, WeightUpdate
from agentrl.errors import AgentRLError, EngineError
from agentrl.models.checkpoint import published_buffers, write_checkpoint
from agentrl.models.pretrained import model_skeleton
from agentrl.models.weights import NamedTensors, Weights
from agentrl.private_apis.transformers import as_in_checkpoint

T = TypeVar("T")

PREFIX = "agentrl-weights-"
RESTART_POLL_SECONDS = 2
HEADLESS = ("gemma2", "gemma3n_text")
"""vLLM builds these without an output projection, and dies if it is sent one."""


@dataclass
class VllmPool(EnginePool):
    replicas: Replicas[WeightUpdate]
    transfer: str
    model: str
    folder: Path
    colocated_with: WeightSource | None = None
    """The trainer, if it shares the servers' GPUs."""
    _current: Path | None = None
    _broadcast: Broadcast | None = None
    _members: list[tuple[str, int]] = field(default_factory=list)
    _trainer_free: asyncio.Lock = field(default_factory=asyncio.Lock)

    @asynccontextmanager
    async def trainer_turn(self) -> AsyncIterator[None]:
        """Colocated servers sleep meanwhile. After an error they stay asleep, since the run is ending."""
        async with self._trainer_free:
            if self.colocated_with:
                await self.replicas.on_each(VllmEngine.sleep)
            yield
            if self.colocated_with:
                await self.colocated_with.offload()
                await self.replicas.on_each(VllmEngine.wake)

    async def serve_restarted(self, trainer: WeightSource) -> None:
        """Until cancelled, write the weights to disk for any server that restarted after the last transfer."""
        while True:
            await asyncio.sleep(RESTART_POLL_SECONDS)
            if not any(await self.replicas.on_each(VllmEngine.awaits_weights)):
                continue
            async with self._trainer_free:
                if any(await self.replicas.on_each(VllmEngine.awaits_weights)):  # a transfer may just have ended
                    update = await self.compute.run(self._write, await trainer.weights(), self.version)
                    await self.replicas.on_each(partial(VllmEngine.catch_up, update=update, version=self.version))
                    self._sweep(keep=None)

    async def _send(self, weights: Weights, version: int) -> None:
        async with self._trainer_free:
            if self.transfer == "nccl":
                await self._by_nccl(weights, version)
            elif self.transfer == "ipc":
                await self._by_ipc(weights, version)
            else:
                update = await uninterrupted(asyncio.to_thread(self._write, weights, version))
                await self.replicas.update_weights(update, version)

    def close(self) -> None:
        nccl.close()
        self._sweep(keep=None)

    def _write(self, weights: Weights, version: int) -> Checkpoint | Adapter:
        """The version in use stays until the next but one, for a server that is starting."""
        self._sweep(keep=self._current)
        # A name is never used twice, since a network file system may remember what it held.
        folder = self.folder / f"{PREFIX}{version}-{secrets.token_hex(4)}"
        try:
            folder.mkdir(parents=True)
            if self.transfer == "lora":
                weights.save_adapter(folder)
            else:
                self._pass_to(weights, partial(write_checkpoint, folder))
        except (OSError, SafetensorError) as error:
            raise AgentRLError(f"cannot write the weights to {folder}: {error}") from error
        self._current = folder
        return Adapter(folder) if self.transfer == "lora" else Checkpoint(folder)

    def _sweep(self, keep: Path | None) -> None:
        for old in set(self.folder.glob(f"{PREFIX}*")) - {keep}:
            shutil.rmtree(old, ignore_errors=True)

    async def _by_nccl(self, weights: Weights, version: int) -> None:
        members = await self.replicas.on_each(VllmEngine.membership)
        if self._broadcast is None or members != self._members:
            host, port, update_info = await uninterrupted(asyncio.to_thread(self._pass_to, weights, nccl.describe))
            *offsets, size = accumulate((ranks for _, ranks in members), initial=1)
            group = NcclGroup(host=host, port=port, size=size, offsets=dict(zip(dict(members), offsets, strict=True)))
            self._broadcast = Broadcast(group=group, update_info=update_info)
            self._members = members
        sending = asyncio.to_thread(self._pass_to, weights, partial(nccl.broadcast, self._broadcast.group))
        await gather_or_cancel([self.replicas.update_weights(self._broadcast, version), sending])

    async def _by_ipc(self, weights: Weights, version: int) -> None:
        [(engine, client)] = await self.replicas.on_each(VllmEngine.hand_over)
        try:
            await uninterrupted(asyncio.to_thread(self._pass_to, weights, partial(ipc.send, client)))
        except EngineError as error:
            raise AgentRLError(f"{error}. Try --weight-transfer disk") from error
        await self.replicas.update_weights(HandedOver(engine), version)

    def _pass_to(self, weights: Weights, function: Callable[[NamedTensors], T]) -> T:
        """Run `function` where the weights are, on every name that vLLM must be sent."""
        return weights.send(partial(_completed, function, self._tied, self._buffers))

    @cached_property
    def _buffers(self) -> dict[str, Tensor]:
        """vLLM holds some as parameters, and reloading empties those."""
        return published_buffers(model_skeleton(self.model))

    @cached_property
    def _tied(self) -> dict[str, list[str]]:
        """The other names of each tensor that has several."""
        skeleton = model_skeleton(self.model)
        if skeleton.config.get_text_config().model_type in HEADLESS:
            return {}
        names = defaultdict(list)
        for name, parameter in skeleton.named_parameters(remove_duplicate=False):
            names[parameter].append(name)
        groups = [as_in_checkpoint(skeleton, dict.fromkeys(each, p)) for p, each in names.items() if each[1:]]
        return {name: [other for other in group if other != name] for group in groups for name in group}


def _completed(
    function: Callable[[NamedTensors], T], tied: dict[str, list[str]], buffers: dict[str, Tensor], tensors: NamedTensors
) -> T:
    """On a CPU, vLLM keeps a packed copy of a tied output projection, and renews it only if it is sent by name."""
    parameters = ((each, tensor) for name, tensor in tensors for each in (name, *tied.get(name, ())))
    return function(chain(parameters, buffers.items()))
