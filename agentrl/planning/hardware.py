"""The devices that a plan is made for."""

import os
import re
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from typing import Self

import torch

from agentrl.cluster import ray_cluster
from agentrl.models.hardware import pick_device, pick_dtype
from agentrl.settings import Settings

OLDEST_VLLM = (0, 32)


@dataclass(frozen=True, kw_only=True)
class Hardware:
    nodes: tuple[int, ...]
    """The number of GPUs on each node, the driver's first."""
    gpu_bytes: float
    has_vllm: bool = True
    dtype: torch.dtype = torch.bfloat16
    """What `dtype="auto"` means there."""
    host_bytes: float | None = None
    """Known only for a run on this machine alone."""

    @property
    def gpus(self) -> int:
        return sum(self.nodes)

    @classmethod
    def found(cls, settings: Settings) -> Self:
        """What a run would get. It has no GPUs if this process has none, since Ray does not tell their memory."""
        device = pick_device(settings.device)
        dtype = pick_dtype(device)
        if device.type == "cpu":
            return cls(nodes=(0,), gpu_bytes=0, dtype=dtype)
        # A run that names its GPU keeps to that one, whereas Ray would choose for itself.
        on_ray = device.index is None and bool(find_spec("ray"))
        nodes: tuple[int, ...] = (torch.cuda.device_count() if on_ray else 1,)
        if settings.ray_address:
            with ray_cluster(settings.ray_address):
                from agentrl.cluster.reservation import gpus_by_node

                nodes = gpus_by_node()
        return cls(
            nodes=nodes,
            gpu_bytes=torch.cuda.get_device_properties(device).total_memory,
            has_vllm=on_ray and _has_vllm(),
            dtype=dtype,
            host_bytes=None if nodes[1:] else os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        )


def _has_vllm() -> bool:
    """An older one, which many environments hold for other work, lacks the routes that agentrl uses."""
    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        return False
    return tuple(map(int, re.findall(r"\d+", version)[:2])) >= OLDEST_VLLM
