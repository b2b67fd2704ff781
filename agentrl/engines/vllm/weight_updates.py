"""New weights on their way to a server: small records that say where to get them, and the calls that do so."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentrl.engines.vllm.client import Client
from agentrl.errors import ConfigError

PACK_BYTES = 2**28
"""Tensors travel in buffers of about this size."""


@dataclass(frozen=True)
class Checkpoint:
    """A folder of safetensors files."""

    folder: Path

    async def load(self, client: Client, label: str) -> None:
        body = {"method": "reload_weights", "kwargs": {"weights_path": _visible(self.folder)}}
        await client.post("/collective_rpc", body)


@dataclass(frozen=True)
class Adapter:
    """A peft folder. Each version is served under a name of its own, its label."""

    folder: Path

    async def load(self, client: Client, label: str) -> None:
        if label not in [card["id"] for card in (await client.get("/v1/models"))["data"]]:
            # In peft's layout, all experts of a layer are one tensor.
            body = {"lora_name": label, "lora_path": _visible(self.folder), "is_3d_lora_weight": True}
            await client.post("/v1/load_lora_adapter", body)


@dataclass(frozen=True, kw_only=True)
class NcclGroup:
    """The trainer is rank 0, and each server's workers follow."""

    host: str
    port: int
    size: int
    offsets: dict[str, int]
    """The first rank of each engine, by its id. An engine that has restarted since has another id."""

    def init_info(self, engine: str) -> dict[str, Any]:
        packing = {"packed": True, "packed_buffer_size_bytes": PACK_BYTES}
        return self.rendezvous | {"rank_offset": self.offsets[engine]} | packing

    @property
    def rendezvous(self) -> dict[str, Any]:
        return {"master_address": self.host, "master_port": self.port, "world_size": self.size}

    async def join(self, client: Client, engine: str, *, leave_first: bool) -> None:
        if leave_first:
            await client.post("/shutdown_weight_transfer_engine")
        await client.post("/init_weight_transfer_engine", {"init_info": self.init_info(engine)})


@dataclass(frozen=True, kw_only=True)
class Broadcast:
    """Tensors that the trainer is sending at this moment, once."""

    group: NcclGroup
    update_info: dict[str, list[Any]]
    """`names`, `dtype_names` and `shapes`, in the order of sending."""

    async def load(self, client: Client, label: str) -> None:
        await client.post("/start_weight_update")
        await client.post("/update_weights", {"update_info": self.update_info})
        await client.post("/finish_weight_update")


@dataclass(frozen=True)
class HandedOver:
    """Tensors that the trainer has just given to one engine's server, by IPC."""

    engine: str

    async def load(self, client: Client, label: str) -> None:
        """They are there already."""


WeightUpdate = Checkpoint | Adapter | Broadcast | HandedOver


def reaches(update: WeightUpdate, engine: str) -> bool:
    """Files can be read by anyone. What goes from memory to memory misses an engine that has restarted since."""
    if isinstance(update, Broadcast):
        return engine in update.group.offsets
    return update.engine == engine if isinstance(update, HandedOver) else True


def advice_on_failure(update: WeightUpdate) -> str:
    if isinstance(update, Broadcast | HandedOver):
        return "Try --weight-transfer disk"
    advice = f"The server must see {update.folder} at that path"
    if isinstance(update, Adapter):
        advice += ", and needs --enable-lora, a --max-lora-rank that fits and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
        advice += ". --weight-transfer disk needs none of those three"
    return advice


def _visible(folder: Path) -> str:
    """The folder's path, if this machine sees weights there. vLLM dies when told to load a path that is missing."""
    if not any(folder.glob("*.safetensors")):
        raise ConfigError(f"an engine finds no weights in {folder}: the run folder must be on storage that all share")
    return str(folder)
