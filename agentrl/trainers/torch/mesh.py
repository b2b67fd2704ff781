"""The ranks as two grids, and the block of a sharded parameter that each rank holds."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

Block = tuple[slice, ...]


class Mesh:
    """Neighbouring ranks split the matrices, or the experts. FSDP shards each such part over the ranks that hold it.

    With 4 ranks and a `tp` of 2, ranks 0 and 1 read one batch, and ranks 0 and 2 share the first half of a matrix.
    """

    def __init__(self, device: torch.device, tensor_parallel: int, expert_parallel: int) -> None:
        self._device = device
        self.fsdp, self.tp = self._grid(tensor_parallel, "fsdp", "tp")
        if tensor_parallel > 1 or expert_parallel > 1:
            self.expert_fsdp, self.ep = self._grid(expert_parallel, "expert_fsdp", "ep")
        self._strides = {"fsdp": tensor_parallel, "tp": 1, "expert_fsdp": expert_parallel, "ep": 1}
        """How far apart the ranks along each axis are."""

    def block(self, parameter: DTensor, rank: int) -> Block:
        """Cuts are made as by `torch.chunk`, so the last ranks may have less, or nothing. FSDP's cut comes last."""
        spans = [range(size) for size in parameter.shape]
        grid = parameter.device_mesh
        cuts: list[Any] = list(zip(grid.mesh_dim_names or (), grid.shape, parameter.placements, strict=True))
        for name, count, placement in reversed(cuts):
            if not placement.is_replicate():
                index = rank // self._strides[name] % count
                size = math.ceil(len(spans[placement.dim]) / count)
                spans[placement.dim] = spans[placement.dim][index * size : (index + 1) * size]
        return tuple(slice(span.start, span.stop) for span in spans)

    def is_copied(self, parameter: DTensor) -> bool:
        """Whether the ranks that read one batch all hold the same block."""
        grid = parameter.device_mesh
        return self.tp.size() > 1 and (grid.ndim == 1 or parameter.placements[-1].is_replicate())

    def _grid(self, width: int, *names: str) -> list[Any]:
        grid = init_device_mesh(self._device.type, (dist.get_world_size() // width, width), mesh_dim_names=names)
        return [grid[name] for name in names]
