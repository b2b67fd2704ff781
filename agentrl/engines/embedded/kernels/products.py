"""Matrix products that read the next weights from memory while they multiply by these."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from agentrl.engines.embedded.kernels.lanes import (
    HAS_PAIR_PRODUCTS,
    LANES,
    add_products,
    at,
    load,
    next_task,
    prefetch,
    store,
    terms_at_once,
)
from agentrl.engines.embedded.kernels.launch import CpuKernel, Floats, Singles, helper, inlined
from agentrl.engines.embedded.packed_linear import PackedLinear

TILE_ROWS = 8 if LANES == 32 else 6
"""Their sums fill 16 of the 32 registers that AVX-512 has, or 12 of AVX2's 16."""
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
    f = load(start[0], min(5, last) * start[1])
    g = load(start[0], min(6, last) * start[1])
    h = load(start[0], last * start[1])
    for k in range(0, depth, terms_at_once(first)):
        prefetch(ahead[0], k * ahead[1])
        vector = at(right[0], k * right[1])
        a = add_products(a, at(first, k), vector)
        b = add_products(b, at(first, k + min(1, last) * stride), vector)
        c = add_products(c, at(first, k + min(2, last) * stride), vector)
        d = add_products(d, at(first, k + min(3, last) * stride), vector)
        e = add_products(e, at(first, k + min(4, last) * stride), vector)
        f = add_products(f, at(first, k + min(5, last) * stride), vector)
        g = add_products(g, at(first, k + min(6, last) * stride), vector)
        h = add_products(h, at(first, k + last * stride), vector)
    for row, sums in enumerate((a, b, c, d, e, f, g, h)):
        if row < count:
            store(output[0], row * output[1], sums)


@helper
def multiply_tile(count: int, depth: int, left: Rows, right: Rows, start: Rows, output: Rows, ahead: Rows) -> None:
    """`output = start + left @ right`, for `count` rows of one vector each. Meanwhile it fetches `depth` rows `ahead`.

    Each branch is compiled for its own count, without the rows that it does not store.
    """
    if TILE_ROWS == 8 and count == 8:
        _tile(8, depth, left, right, start, output, ahead)
    elif TILE_ROWS == 8 and count == 7:
        _tile(7, depth, left, right, start, output, ahead)
    elif count == 6:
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
    inputs: Floats
    panels: Floats
    start: Singles
    """What the products are added to, before they are rounded."""
    output: Floats
    start_stride: int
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
                    (at(job.start, row * job.start_stride + panel * LANES), job.start_stride),
                    (at(job.output, row * job.width + panel * LANES), job.width),
                    (at(weights, depth * LANES + tile * depth * LANES // tiles), step),
                )


class Panels:
    """A linear layer's weight in the order in which it is read: `[panel, input, lane, term]`. See `add_products`."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._width, self._depth = weight.shape
        terms = 1 if weight.dtype == torch.float32 else 2
        self.weight = weight.new_empty(self._width // LANES, self._depth // terms, LANES, terms)
        self.write(weight, bias)

    def write(self, weight: Tensor, bias: Tensor | None) -> None:
        # Seen as float32, two bfloat16 move as one, which is faster.
        grouped = weight.contiguous().view(torch.float32).unflatten(0, (-1, LANES))
        self.weight.view(torch.float32).squeeze(3).copy_(grouped.mT)
        self._bias = torch.zeros(self._width) if bias is None else bias.float().contiguous()

    @staticmethod
    def suits(linear: PackedLinear) -> bool:
        """Where the processor has matrix tiles, bfloat16 stays with oneDNN, which uses them."""
        if sum(linear.widths) % LANES:
            return False
        if linear.weight.dtype == torch.float32:
            return True
        has_tiles = torch.cpu.get_capabilities().get("amx_tile")
        return HAS_PAIR_PRODUCTS and not has_tiles and linear.in_features % 2 == 0

    def unpacked(self) -> tuple[Tensor, Tensor | None]:
        return self.weight.transpose(1, 2).reshape(self._width, self._depth), self._bias.to(self.weight.dtype)

    def __call__(self, inputs: Tensor, addend: Tensor | None) -> Tensor:
        *leading, depth = inputs.shape
        if depth != self._depth:
            raise ValueError(f"a linear layer of {self._depth} inputs was given {depth}")
        output = inputs.new_empty((*leading, self._width))
        job = _Product(
            inputs=inputs.contiguous(),
            panels=self.weight,
            start=self._bias if addend is None else (addend + self._bias).contiguous(),
            output=output,
            start_stride=0 if addend is None else self._width,
            rows=inputs.numel() // depth,
            depth=depth,
            width=self._width,
            shares=torch.get_num_threads(),
        )
        _multiply(job, self.weight.dtype, depth * self._width)
        return output
