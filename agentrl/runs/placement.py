"""Putting a model on its share of the hardware, in the driver or in an engine's own process."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from agentrl.cluster import ray_cluster
from agentrl.cluster.placement import Places
from agentrl.engines.embedded.engine import EmbeddedEngine
from agentrl.errors import ConfigError
from agentrl.models.hardware import ComputeThread, keep_freed_memory, pick_device, pick_dtype
from agentrl.models.policy import Policy
from agentrl.settings import Settings
from agentrl.trainers.torch.layers import load_frozen


@contextmanager
def placed(model: str, settings: Settings, *, train: bool, built_in: bool) -> Iterator[Places]:
    """Be on Ray, if the run needs it, and hold the run's GPUs."""
    if not (settings.workers or settings.shards or settings.ranks or settings.starts_vllm):
        if settings.ray_address:
            raise ConfigError("ray_address needs workers or shards, or ranks or vLLM: nothing else runs on Ray")
        yield Places()
        return
    with ray_cluster(settings.ray_address):
        from agentrl.cluster.reservation import cluster_layout, reserve

        with reserve(settings, cluster_layout(model, settings, train=train, built_in=built_in)) as places:
            yield places


_loop = threading.local()


@contextmanager
def serial_loop() -> Iterator[int]:
    """Yields torch's number of threads, and leaves this thread one. Runs on one loop may overlap.

    A single parallel operation here would start a second OpenMP team, and with more threads than cores, those of the
    busy team go to sleep after every operation.
    """
    if not getattr(_loop, "runs", 0):
        _loop.runs, _loop.threads = 0, torch.get_num_threads()
    _loop.runs += 1
    torch.set_num_threads(1)
    try:
        yield _loop.threads
    finally:
        _loop.runs -= 1
        if not _loop.runs:
            torch.set_num_threads(_loop.threads)


def share_threads(threads: int, settings: Settings, *, train: bool) -> tuple[int, int]:
    """The trainer's, and each engine's. Only asynchronous training has both at work together, each on half."""
    together = train and settings.max_lag > 0
    trainer = max(1, threads // 2) if together else threads
    return trainer, max(1, (threads - trainer * together) // settings.engines)


async def compute_thread(threads: int) -> ComputeThread:
    compute = ComputeThread()
    await compute.run(torch.get_num_threads)  # a thread's first use of torch resets its count to the process's
    await compute.run(torch.set_num_threads, threads)
    return compute


def load_policy(model: str, settings: Settings) -> Policy:
    device = pick_device(settings.device)
    if device.type == "cpu":
        keep_freed_memory()
    if settings.lora_rank and settings.engine == "vllm" and settings.critic != "separate":  # only adapters learn
        return load_frozen(model, device, pick_dtype(device, settings.dtype), train_vision=settings.train_vision)
    return Policy.load(model, device, train_vision=settings.train_vision)


async def load_engine(model: str, settings: Settings, compute: ComputeThread, like: Policy | None) -> EmbeddedEngine:
    """`like` is the trainer's policy, if it is here, before its backend changes it. Copying beats loading."""

    def load() -> EmbeddedEngine:
        dtype = pick_dtype(pick_device(settings.device), settings.dtype)
        policy = like.copy(dtype) if like else load_policy(model, settings)
        policy.cast(dtype)
        return EmbeddedEngine.of(policy, cache_gb=settings.cache_gb, compute=compute)

    return await compute.run(load)


async def load_replica(model: str, settings: Settings, threads: int) -> EmbeddedEngine:
    from transformers.utils import logging

    logging.disable_progress_bar()
    return await load_engine(model, settings, await compute_thread(threads), None)
