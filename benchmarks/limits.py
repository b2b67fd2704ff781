"""What this machine can do at best: its matrix rate and memory bandwidth, and the least time for a model's work."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from agentrl.models.hardware import pick_dtype
from agentrl.models.pieces import grow_tree
from agentrl.models.pretrained import load_model
from agentrl.models.tree import node_keys
from agentrl.trajectory import Trajectory

OPTIMIZER_BYTES = 28
"""AdamW reads a weight, its gradient and two moments, and writes three of them."""


def count_parameters(model: str) -> int:
    return load_model(model, "auto").num_parameters()


def distinct_depths(trajectories: Iterable[Trajectory]) -> np.ndarray:
    """The depth of each node of one prefix tree over them all."""
    root, _ = grow_tree(node_keys(s.ids, s.images) for each in trajectories for s in each.segments)
    return np.concatenate([np.arange(limb.start, limb.end) for limb in root.subtree()])


def _best_seconds(job: Callable[[], object], device: torch.device, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        job()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


@dataclass(frozen=True)
class Machine:
    flops: float
    bandwidth: float
    dtype: torch.dtype

    @classmethod
    def measure(cls, device: torch.device) -> Self:
        dtype, side = pick_dtype(device), 8192 if device.type == "cuda" else 2048
        matrix, block = torch.randn(side, side, device=device).to(dtype), torch.ones(2**28, device=device)
        flops = 2 * side**3 / _best_seconds(lambda: matrix @ matrix.T, device, 20)
        return cls(flops, block.nbytes / _best_seconds(block.sum, device, 5), dtype)

    def generation_seconds(self, distinct_tokens: float, passes: float, parameters: float) -> float:
        """Each pass reads the weights, and each token is multiplied by them. Attention is taken as free."""
        reading = passes * parameters * self.dtype.itemsize / self.bandwidth
        return max(reading, 2 * parameters * distinct_tokens / self.flops)

    def update_seconds(self, distinct_tokens: float, parameters: float) -> float:
        return 6 * parameters * distinct_tokens / self.flops + OPTIMIZER_BYTES * parameters / self.bandwidth

    def __str__(self) -> str:
        return f"machine: {self.flops / 1e9:.0f} GFLOP/s in {self.dtype}, {self.bandwidth / 1e9:.0f} GB/s"
