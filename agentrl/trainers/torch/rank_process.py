"""One rank's process: it joins the others, loads its part of the backend, and runs the driver's jobs on it."""

import asyncio
import ipaddress
import os
import pickle
import socket
import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import ray
import torch
import torch.distributed as dist
from transformers.utils import logging

from agentrl.cluster.shipped_code import Parcel
from agentrl.models.hardware import keep_freed_memory, pick_dtype
from agentrl.settings import Settings
from agentrl.trainers.backend import Batch, Loss
from agentrl.trainers.stored_batch import Rows
from agentrl.trainers.torch.backend import TorchBackend
from agentrl.trainers.torch.balance import distinct_tokens
from agentrl.trainers.torch.fsdp import Fsdp
from agentrl.trainers.torch.layers import load_large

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

    def join(self, address: tuple[str, int], rank: int, ranks: int, gpu: bool, threads: int, code: Parcel) -> None:
        code.open()
        logging.disable_progress_bar()
        torch.set_num_threads(threads)
        _choose_interface(ray.util.get_node_ip_address())
        device = torch.device("cuda:0" if gpu else "cpu")  # Ray shows an actor only its own GPU
        if gpu:
            torch.cuda.set_device(device)
        store, kind = dist.TCPStore(*address, timeout=TIMEOUT), "nccl" if gpu else "gloo"
        dist.init_process_group(
            kind, store=store, rank=rank, world_size=ranks, timeout=TIMEOUT, device_id=device if gpu else None
        )
        self._device = device

    def load(self, model: str, settings: Settings) -> None:
        sharding = Fsdp(self._device)
        policy = load_large(model, self._device, train_vision=settings.train_vision)
        self._backend = TorchBackend.of(policy, pick_dtype(self._device, settings.dtype), settings, sharding)
        if self._device.type == "cpu":
            keep_freed_memory()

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


def measure(backend: TorchBackend, pieces: Sequence[Rows]) -> list[int]:
    return [distinct_tokens(asyncio.run(piece.segments())) for piece in pieces]


def score(method: str, options: dict[str, Any], backend: TorchBackend, rows: Rows) -> Any:
    return getattr(backend, method)(asyncio.run(rows.segments()), **options)


def update(loss: Loss, backend: TorchBackend, share: Rows | Batch) -> dict[str, float]:
    return backend.update(asyncio.run(share.batch()) if isinstance(share, Rows) else share, loss)


def on_model(method: str, args: Sequence[Any], backend: TorchBackend) -> Any:
    return backend.trained_model(method, *args)
