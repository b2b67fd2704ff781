"""One rank's process: it joins the others, loads its part of the backend, and runs the driver's jobs on it."""

import asyncio
import ipaddress
import os
import pickle
import socket
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import ray
import torch
import torch.distributed as dist
from transformers.utils import logging

from agentrl.cluster.shipped_code import ShippedCode
from agentrl.models.layerwise_loading import load_large
from agentrl.models.process import tune_actor
from agentrl.trainers.backend import Needs
from agentrl.trainers.stored_batch import StoredBatch
from agentrl.trainers.torch.backend import TorchBackend
from agentrl.trainers.torch.balance import RowCost, TokenCost
from agentrl.trainers.torch.config import TorchConfig
from agentrl.trainers.torch.fsdp import Fsdp
from agentrl.trajectory import Segment

TIMEOUT = timedelta(hours=1)
"""Of a collective. A rank may wait that long for another to load or write a model; Ray reports a death at once."""


class Rank:
    def listen(self) -> tuple[str, int]:
        """The first rank's rendezvous. Left to itself, torch would open it on every interface."""
        host = ray.util.get_node_ip_address()
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        self._server = dist.TCPStore(
            host, port, is_master=True, timeout=TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return host, port

    def join(self, address: tuple[str, int], rank: int, ranks: int, gpu: bool, threads: int, code: ShippedCode) -> None:
        code.load()
        logging.disable_progress_bar()
        torch.set_num_threads(threads)
        _choose_interface(ray.util.get_node_ip_address())
        device = torch.device("cuda:0" if gpu else "cpu")  # Ray shows an actor only its own GPU
        if gpu:
            torch.cuda.set_device(device)
        store = dist.TCPStore(*address, timeout=TIMEOUT)
        kind = "nccl" if gpu else "gloo"
        dist.init_process_group(
            kind, store=store, rank=rank, world_size=ranks, timeout=TIMEOUT, device_id=device if gpu else None
        )
        self._device = device

    def load(self, model: str, config: TorchConfig, needs: Needs) -> None:
        if self._device.type == "cuda":
            tune_actor(self._device)  # loading tries out the attention kernels
        sharding = Fsdp(self._device, config)
        policy = load_large(model, self._device, train_vision=config.train_vision)
        self._backend = TorchBackend.of(policy, config, needs, sharding)
        tune_actor(self._device)  # on a CPU only now, so that what loading has freed goes back to the system

    def run(self, job: bytes, *share: Any) -> Any:
        return pickle.loads(job)(self._backend, *share)


def _choose_interface(host: str) -> None:
    """gloo and NCCL listen where Ray does. Otherwise they guess, from the host's name or the first interface."""
    import psutil  # Ray brings its own copy

    if ipaddress.ip_address(host).is_loopback:
        name = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(GLOO_SOCKET_IFNAME=name, NCCL_SOCKET_IFNAME=name)
        return
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == host for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", name)


def measure(backend: TorchBackend, groups: Sequence[StoredBatch]) -> list[RowCost]:
    """The work of each row, group after group."""
    cost = TokenCost.of(backend.policy.model, backend.policy.shares_prefixes)
    return [row for group in groups for row in cost.of_group(asyncio.run(_segments_by_row(group)))]


async def _segments_by_row(batch: StoredBatch) -> list[list[Segment]]:
    return await asyncio.gather(*(batch.select([index]).segments() for index in range(len(batch.rows))))


def on_segments(job: Callable[..., Any], backend: TorchBackend, share: StoredBatch) -> Any:
    return job(backend, asyncio.run(share.segments()))


def on_batch(job: Callable[..., Any], backend: TorchBackend, share: StoredBatch) -> Any:
    return job(backend, asyncio.run(share.read()))
