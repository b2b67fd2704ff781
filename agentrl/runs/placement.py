"""Putting a model on its share of the hardware, in the driver or in an engine's own process."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from agentrl.cluster import ray_cluster
from agentrl.engines.embedded import EmbeddedEngine
from agentrl.errors import ConfigError, import_extra
from agentrl.models.hardware import ComputeThread, keep_freed_memory, pick_device, pick_dtype
from agentrl.models.policy import Policy
from agentrl.settings import Settings


async def compute_thread(threads: int) -> ComputeThread:
    compute = ComputeThread()
    await compute.run(torch.get_num_threads)  # a thread's first use of torch resets its count to the process's
    await compute.run(torch.set_num_threads, threads)
    return compute


def load_policy(model: str, settings: Settings) -> Policy:
    device = pick_device(settings.device)
    if device.type == "cpu":
        keep_freed_memory()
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


@contextmanager
def sheltered_ray(address: str | None) -> Iterator[None]:
    """`timeout` signals a whole process group. A private Ray stays out of ours, since saving needs the store."""
    with ExitStack() as stack:
        services = import_extra("ray", "ray")._private.services
        popen = services.ConsolePopen
        if sys.platform == "linux":  # elsewhere the group is how Ray ends its processes when we die
            services.ConsolePopen = partial(popen, process_group=0)
        try:
            stack.enter_context(ray_cluster(address))
        finally:
            services.ConsolePopen = popen
        yield


@contextmanager
def gpus_per_engine(settings: Settings, trainer: torch.device | None) -> Iterator[int]:
    """Ray does not know of the trainer's GPU. While the cluster has enough others, engines are kept off it."""
    ray = import_extra("ray", "ray")
    gpus = 0 if settings.device == "cpu" else int(ray.cluster_resources().get("GPU", 0))
    if gpus < settings.engines and (gpus or (trainer and trainer.type == "cuda")):
        raise ConfigError(f"engines={settings.engines} needs a GPU for each, and the Ray cluster has {gpus}")
    if gpus <= settings.engines or not trainer or trainer.type != "cuda":
        yield min(gpus, 1)
        return
    here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), True)
    # Ray hands out a node's GPUs in order, so this one is cuda:0.
    holder = ray.remote(num_cpus=0, num_gpus=1, scheduling_strategy=here)(_Holder).remote()
    try:
        ray.get(holder.__ray_ready__.remote())
        yield 1
    finally:
        ray.kill(holder)


class _Holder:
    pass
