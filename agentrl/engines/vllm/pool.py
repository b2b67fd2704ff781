"""Getting the trainer's weights to the servers: by a folder, as an adapter, or by NCCL."""

import asyncio
import secrets
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from agentrl.concurrency import gather_or_cancel, uninterrupted
from agentrl.engines.vllm import nccl
from agentrl.engines.vllm.shipments import Adapter, Broadcast, Checkpoint, NcclGroup
from agentrl.errors import AgentRLError, ConfigError, EngineError
from agentrl.models.skeleton import model_skeleton

SHARD_BYTES = 2 * 10**9
"""Writing holds this much in host memory."""
PREFIX = "agentrl-weights-"
HEADLESS = ("gemma2", "gemma3n_text")
"""vLLM builds these without an output projection, and dies if it is sent one."""

Tensors = Iterator[tuple[str, Tensor]]


@dataclass(kw_only=True)
class Transfer:
    engines: Any
    """One `VllmEngine`, or the manager of several."""
    method: str
    model: str
    folder: Path
    _current: Path | None = None
    _broadcast: Broadcast | None = None
    _members: list[tuple[str, int]] = field(default_factory=list)

    async def update_weights(self, weights: Mapping[str, Tensor], version: int) -> None:
        if self.method == "nccl":
            await self._by_nccl(weights, version)
        else:
            shipment = await uninterrupted(asyncio.to_thread(self._write, weights, version))
            await self.engines.update_weights(shipment, version)

    def close(self) -> None:
        nccl.close()
        self._sweep(keep=None)

    def _write(self, weights: Any, version: int) -> Checkpoint | Adapter:
        """The version in use stays until the next but one, for a server that is starting."""
        self._sweep(keep=self._current)
        if self.method == "lora" and not getattr(weights, "has_adapter", False):
            raise ConfigError("this backend gives no adapter: use --weight-transfer disk")
        # A name is never used twice, since a network file system may remember what it held.
        folder = self.folder / f"{PREFIX}{version}-{secrets.token_hex(4)}"
        try:
            folder.mkdir(parents=True)
            if self.method == "lora":
                weights.save_adapter(folder)
            else:
                self._send(weights, partial(write_shards, folder))
        except (OSError, SafetensorError) as error:
            raise AgentRLError(f"cannot write the weights to {folder}: {error}") from error
        self._current = folder
        return Adapter(folder) if self.method == "lora" else Checkpoint(folder)

    def _sweep(self, keep: Path | None) -> None:
        for old in set(self.folder.glob(f"{PREFIX}*")) - {keep}:
            shutil.rmtree(old, ignore_errors=True)

    async def _by_nccl(self, weights: Mapping[str, Tensor], version: int) -> None:
        members = await self.engines.call_engines("membership")
        if self._broadcast is None or members != self._members:
            host, port, update_info = await uninterrupted(asyncio.to_thread(self._send, weights, nccl.describe))
            *offsets, size = accumulate((ranks for _, ranks in members), initial=1)
            group = NcclGroup(host=host, port=port, size=size, offsets=dict(zip(dict(members), offsets, strict=True)))
            self._broadcast, self._members = Broadcast(group=group, update_info=update_info), members
        sending = asyncio.to_thread(self._send, weights, partial(nccl.broadcast, self._broadcast.group))
        await gather_or_cancel([self.engines.update_weights(self._broadcast, version), sending])

    def _send(self, weights: Any, function: Callable[[Tensors], Any]) -> Any:
        """The built-in backends run `function` where their weights are. Another backend gives a plain mapping."""
        receiver = partial(_with_tied, function, self._tied)
        if hasattr(weights, "send"):
            return weights.send(receiver)
        for name, parameter in self._skeleton.named_parameters():
            # vLLM would only log a warning.
            if name not in weights or weights[name].shape != parameter.shape:
                raise EngineError(f"the new weights have no tensor {name!r} of shape {list(parameter.shape)}")
        return receiver(iter(self._as_stored({name: weights[name] for name, _ in self._skeleton.named_parameters()})))

    @cached_property
    def _skeleton(self) -> Any:
        return model_skeleton(self.model)

    @cached_property
    def _tied(self) -> dict[str, list[str]]:
        """The other names of each tensor that has several."""
        if self._skeleton.config.get_text_config().model_type in HEADLESS:
            return {}
        names = defaultdict(list)
        for name, parameter in self._skeleton.named_parameters(remove_duplicate=False):
            names[parameter].append(name)
        tied = (self._as_stored(dict.fromkeys(each, p)) for p, each in names.items() if len(each) > 1)
        groups = [[name for name, _ in stored] for stored in tied]
        return {name: [other for other in group if other != name] for group in groups for name in group}

    def _as_stored(self, tensors: dict[str, Tensor]) -> Iterable[tuple[str, Tensor]]:
        return revert_weight_conversion(self._skeleton, tensors).items()


def _with_tied(function: Callable[[Tensors], Any], tied: dict[str, list[str]], tensors: Tensors) -> Any:
    """On a CPU, vLLM keeps a packed copy of a tied output projection, and renews it only if it is sent by name."""
    return function((each, tensor) for name, tensor in tensors for each in (name, *tied.get(name, ())))


def write_shards(folder: Path, tensors: Tensors) -> None:
    shard: dict[str, Tensor] = {}
    number = size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            save_file(shard, folder / f"model-{number:05}.safetensors")
            shard, number, size = {}, number + 1, 0
        # A copy, since safetensors refuses tensors that share memory.
        shard[name], size = tensor.detach().to("cpu", copy=True).contiguous(), size + tensor.nbytes
    save_file(shard, folder / f"model-{number:05}.safetensors")
