"""What this machine can do at best: its matrix rate and memory bandwidth, and the least time for a model's work."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from agentrl.models.hardware import pick_dtype
from agentrl.models.pieces import grow_tree
from agentrl.models.pretrained import decoder_layers, load_model
from agentrl.models.tree import node_keys
from agentrl.trajectory import Segment, Trajectory

OPTIMIZER_BYTES = 28
"""AdamW reads a weight, its gradient and two moments, and writes three of them."""


def count_parameters(model: str) -> int:
    return load_model(model, "auto").num_parameters()


def distinct_depths(trajectories: Iterable[Trajectory]) -> np.ndarray:
    """The depth of each node of one prefix tree over them all."""
    root, _ = grow_tree(node_keys(s.ids, s.images) for each in trajectories for s in each.segments)
    return np.concatenate([np.arange(limb.start, limb.end) for limb in root.subtree()])


def forward_operations(model: Any, segments: Iterable[Segment]) -> float:
    """What one forward pass of a dense model needs, over a prefix tree. With the backward pass it is three times this.

    Each token that leads to a sampled one is multiplied by the layers' matrices, and attends to its ancestors. The last
    layer and the output projection count only at the tokens that predict a sampled one.
    """
    sampled = [(each.ids, depths) for each in segments if (depths := each.sampled_positions())]
    root, lasts = grow_tree(ids[: depths[-1]] for ids, depths in sampled)
    predicting = set()
    for (_, depths), limb in zip(sampled, lasts, strict=True):
        for depth in reversed(depths):
            while limb.start >= depth:
                limb = limb.parent
            predicting.add((limb, depth))
    lengths = [length for limb in root.subtree() for length in range(limb.start + 1, limb.end + 1)]
    layers = decoder_layers(model)
    matrices = sum(weight.numel() for weight in layers[0].parameters() if weight.ndim > 1)
    per_key = 2 * model.config.num_attention_heads * model.config.head_dim

    def in_a_layer(path_lengths: list[int]) -> int:
        return matrices * len(path_lengths) + per_key * sum(path_lengths)

    at_the_end = in_a_layer([depth for _, depth in predicting])
    at_the_end += model.get_output_embeddings().weight.numel() * len(predicting)
    return 2 * ((len(layers) - 1) * in_a_layer(lengths) + at_the_end)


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

    def step_seconds(self, operations: float, passes: float, parameters: float) -> float:
        """Generation, the update's forward and backward pass, and AdamW. `operations` are those of a forward pass."""
        reading = passes * parameters * self.dtype.itemsize / self.bandwidth
        update = 3 * operations / self.flops + OPTIMIZER_BYTES * parameters / self.bandwidth
        return max(reading, operations / self.flops) + update

    def __str__(self) -> str:
        return f"machine: {self.flops / 1e9:.0f} GFLOP/s in {self.dtype}, {self.bandwidth / 1e9:.0f} GB/s"
