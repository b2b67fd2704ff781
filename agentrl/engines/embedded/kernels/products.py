"""Matrix products in float32 that read the next weights from memory while they multiply by these."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from agentrl.engines.embedded.kernels.lanes import LANES, at, load, next_task, prefetch, store
from agentrl.engines.embedded.kernels.launch import CpuKernel, Singles, helper, inlined
from agentrl.engines.embedded.packed_linear import PackedLinear

TILE_ROWS = 6
"""Their sums fill 12 of the 16 registers that AVX2 has."""
BLOCK_ROWS = 96
"""These inputs stay in the cache while the weights go by."""

Rows = tuple[Any, int]
"""A pointer to the first row, and the distance between rows."""


@inlined
def _tile(count: int, depth: int, left: Rows, right: Rows, start: Rows, output: Rows, ahead: Rows) -> None:
    first, stride = left
    last = count - 1
    a = load(start[0], 0)
    b = load(start[0], min(1, last) * start[1])
    c = load(start[0], min(2, last) * start[1])
    d = load(start[0], min(3, last) * start[1])
    e = load(start[0], min(4, last) * start[1])
    f = load(start[0], last * start[1])
    for k in range(depth):
        prefetch(ahead[0], k * ahead[1])
        vector = load(right[0], k * right[1])
        a = a + first[k] * vector
        b = b + first[k + min(1, last) * stride] * vector
        c = c + first[k + min(2, last) * stride] * vector
        d = d + first[k + min(3, last) * stride] * vector
        e = e + first[k + min(4, last) * stride] * vector
        f = f + first[k + last * stride] * vector
    for row, sums in enumerate((a, b, c, d, e, f)):
        if row < count:
            store(output[0], row * output[1], sums)


@helper
def multiply_tile(count: int, depth: int, left: Rows, right: Rows, start: Rows, output: Rows, ahead: Rows) -> None:
    """`output = start + left @ right`, for `count` rows of one vector each. Meanwhile it fetches `depth` rows `ahead`.

    Each branch is compiled for its own count, without the rows that it does not store.
    """
    if count == 6:
        _tile(6, depth, left, right, start, output, ahead)
    elif count == 5:
        _tile(5, depth, left, right, start, output, ahead)
    elif count == 4:
        _tile(4, depth, left, right, start, output, ahead)
    elif count == 3:
        _tile(3, depth, left, right, start, output, ahead)
    elif count == 2:
        _tile(2, depth, left, right, start, output, ahead)
    else:
        _tile(1, depth, left, right, start, output, ahead)


class _Product(NamedTuple):
    inputs: Singles
    panels: Singles
    bias: Singles
    output: Singles
    rows: int
    depth: int
    width: int
    shares: int
    """Into how many tasks the panels are divided, for each block of rows."""


@CpuKernel
def _multiply(job: _Product) -> None:
    depth = job.depth
    panels = job.width // LANES
    blocks = (job.rows + BLOCK_ROWS - 1) // BLOCK_ROWS
    while True:
        task = next_task(job)
        if task >= blocks * job.shares:
            return
        block = task // job.shares
        share = task % job.shares
        first = block * job.rows // blocks
        rows = (block + 1) * job.rows // blocks - first
        tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
        step = (LANES + tiles - 1) // tiles  # each tile fetches its part of the next panel
        for panel in range(share * panels // job.shares, (share + 1) * panels // job.shares):
            weights = at(job.panels, panel * depth * LANES)
            for tile in range(tiles):
                row = first + tile * rows // tiles
                multiply_tile(
                    first + (tile + 1) * rows // tiles - row,
                    depth,
                    (at(job.inputs, row * depth), depth),
                    (weights, LANES),
                    (at(job.bias, panel * LANES), 0),
                    (at(job.output, row * job.width + panel * LANES), job.width),
                    (at(weights, depth * LANES + tile * depth * LANES // tiles), step),
                )


class Panels:
    """A linear layer's weight in the order in which it is read: `[panel, input, lane]`."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._width, self._depth = weight.shape
        self.weight = weight.new_empty(self._width // LANES, self._depth, LANES)
        self.write(weight, bias)

    def write(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight.copy_(weight.unflatten(0, (-1, LANES)).mT)
        self._bias = weight.new_zeros(self._width) if bias is None else bias.contiguous()

    @staticmethod
    def suits(linear: PackedLinear) -> bool:
        """bfloat16 stays with oneDNN, which uses the processor's own instructions for it."""
        return linear.weight.dtype == torch.float32 and sum(linear.widths) % LANES == 0

    def unpacked(self) -> tuple[Tensor, Tensor | None]:
        return self.weight.mT.flatten(0, 1), self._bias

    def __call__(self, inputs: Tensor, addend: Tensor | None) -> Tensor:
        *leading, depth = inputs.shape
        if depth != self._depth:
            raise ValueError(f"a linear layer of {self._depth} inputs was given {depth}")
        output = inputs.new_empty((*leading, self._width))
        job = _Product(
            inputs=inputs.contiguous(),
            panels=self.weight,
            bias=self._bias,
            output=output,
            rows=inputs.numel() // depth,
            depth=depth,
            width=self._width,
            shares=torch.get_num_threads(),
        )
        _multiply(job, torch.float32, depth * self._width)
        return output if addend is None else output.add_(addend)
