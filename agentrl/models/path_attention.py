"""Attention for one piece of a tree, whose earlier tokens are keys and values on a stack.

Scores exist a tile at a time, and are merged by their log-sum-exp, as in ring attention. Nothing is copied or kept that
grows with the path. The backward pass adds the earlier tokens' gradient to the stack, where their own piece finds it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from agentrl.models.attention import TreePlan
from agentrl.models.tile_kernels import FusedTiles, PlainTiles, fused_works

TILE = {"cpu": 256, "cuda": 1024}
"""The queries in a tile. It has twice as many keys."""
FUSED_KEYS = 16
"""A fused kernel keeps no scores, so it takes this many times more keys than a tile has queries."""


class Stack:
    """One layer's keys and values along the current path, each `[head, depth, dim]`, and their gradient."""

    def __init__(self, capacity: int, like: tuple[Tensor, Tensor]) -> None:
        self.parts = [part.new_empty(len(part), capacity, part.shape[2]) for part in like]

    @cached_property
    def gradients(self) -> list[Tensor]:
        return [torch.zeros_like(part) for part in self.parts]


class Tile(NamedTuple):
    rows: slice
    keys: slice
    on_stack: bool
    """Whether the keys are depths on the stack, or else rows of the piece."""
    masked: bool


@dataclass(frozen=True, kw_only=True)
class Sight:
    """What each row of a piece sees. The first `stem` rows go on the stack. The others are whole subtrees."""

    stem: int
    depths: np.ndarray
    reach: np.ndarray
    """How many of the stack's tokens."""
    horizon: np.ndarray
    """The row after the last that it sees."""
    ends: np.ndarray
    """The row after its subtree."""
    device: torch.device
    window: int | None = None

    @cached_property
    def _on_device(self) -> Tensor:
        return torch.from_numpy(np.stack([self.depths, self.reach, self.horizon, self.ends])).to(self.device)

    def hidden(self, tile: Tile) -> Tensor | None:
        """`[row, key]`: what a row must not see."""
        if not tile.masked:
            return None
        depths, reach, horizon, ends = self._on_device
        keys = torch.arange(tile.keys.start, tile.keys.stop, device=self.device)
        if tile.on_stack:
            key_depths = keys
            hidden = keys >= reach[tile.rows, None]
        else:
            key_depths = depths[tile.keys]
            rows = torch.arange(tile.rows.start, tile.rows.stop, device=self.device)
            hidden = (keys >= horizon[tile.rows, None]) | (rows[:, None] >= ends[tile.keys])
        return hidden | (key_depths <= depths[tile.rows, None] - self.window) if self.window else hidden

    def tiles(self, fused: bool) -> Iterator[Tile]:
        size = TILE.get(self.device.type, TILE["cuda"])
        count = len(self.depths)
        window = self.window or int(self.depths.max()) + 1
        widest = size * (FUSED_KEYS if fused else 2)
        # Without a window, all rows see the start of the stack, and a fused kernel takes them together.
        common = int(self.reach.min()) if fused and not self.window else 0
        yield from (Tile(slice(0, count), keys, True, False) for keys in _slices(0, common, widest))
        for rows in (*_slices(0, self.stem, size), *_slices(self.stem, count, size)):
            first = max(common, int(self.depths[rows].min()) - window + 1)
            last = int(self.reach[rows].max())
            open_from = min(last, max(first, int(self.depths[rows].max()) - window + 1))
            open_to = max(open_from, int(self.reach[rows].min()))
            yield from (Tile(rows, keys, True, False) for keys in _slices(open_from, open_to, widest))
            for start, stop in ((first, open_from), (open_to, last)):
                yield from (Tile(rows, keys, True, True) for keys in _slices(start, stop, 2 * size))
            if rows.start >= self.stem:
                yield from self._own_tiles(rows, window, 2 * size)

    def _own_tiles(self, rows: slice, window: int, width: int) -> Iterator[Tile]:
        depths = self.depths[rows]
        earlier = slice(self.stem, rows.start)
        seen = (self.ends[earlier] > rows.start) & (self.depths[earlier] > depths.min() - window)
        for keys in _slices(self.stem + int(seen.argmax()), rows.start, width) if seen.any() else ():
            if self.ends[keys].max() > rows.start:
                by_all = self.ends[keys].min() >= rows.stop and self.depths[keys].min() > depths.max() - window
                yield Tile(rows, keys, False, not by_all)
        yield from (Tile(rows, keys, False, True) for keys in _slices(rows.start, self.horizon[rows].max(), width))


def _slices(start: int, stop: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, int(stop))) for first in range(start, stop, size)]


@dataclass(kw_only=True)
class PiecePlan(TreePlan):
    """The plan of a pass that goes on from the stacks."""

    sight: Sight
    """For a layer with no window, in which no token looks ahead."""
    stacks: dict[int, Stack]
    capacity: int
    _sights: dict[tuple[int | None, bool], tuple[Sight, list[Tile]]] = field(default_factory=dict)

    def by_kernel(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, **extras: Any) -> Tensor:
        key, value = key.transpose(0, 1), value.transpose(0, 1)
        call = self.next_call("attention")
        if call not in self.stacks:
            self.stacks[call] = Stack(self.capacity, (key, value))
        plain = PlainTiles(scale, extras.get("softcap", 0), wide=self.large_scores[layer])
        fused = not plain.softcap and fused_works(query.device, query.dtype, key.shape[2], value.shape[2])
        window = self.windows[layer]
        if (window, fused) not in self._sights:
            sight = self._sight(window)
            self._sights[window, fused] = sight, list(sight.tiles(fused))
        job = _LayerAttention(
            self.stacks[call], *self._sights[window, fused], plain, FusedTiles(scale) if fused else plain
        )
        # Query heads that share a key head become extra queries of it: `[key head, row, repeat, dim]`.
        query = query.unflatten(1, (len(key), -1)).transpose(0, 1).contiguous()
        return _TiledAttention.apply(query, key, value, extras.get("s_aux"), job).transpose(0, 1).flatten(1, 2)

    def _sight(self, window: int | None) -> Sight:
        reach = self.sight.reach.copy()
        horizon = self.sight.horizon.copy()
        for row, length, path in self.images if window in self.looks_ahead else ():
            horizon[row : row + length] = row + length
            if row < self.sight.stem:
                reach[row : row + length] = len(path)
        return replace(self.sight, reach=reach, horizon=horizon, window=window)


class _LayerAttention(NamedTuple):
    stack: Stack
    sight: Sight
    tiles: list[Tile]
    masked: PlainTiles
    unmasked: PlainTiles | FusedTiles

    @property
    def stem(self) -> slice:
        """Where the piece's first rows go on the stack."""
        start = int(self.sight.depths[0]) if self.sight.stem else 0
        return slice(start, start + self.sight.stem)

    def kernel(self, tile: Tile) -> PlainTiles | FusedTiles:
        return self.masked if tile.masked else self.unmasked

    def keys(self, tile: Tile, stacked: list[Tensor], own: list[Tensor]) -> list[Tensor]:
        return [part[:, tile.keys] for part in (stacked if tile.on_stack else own)]


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, job: _LayerAttention
    ) -> Tensor:
        for stacked, own in zip(job.stack.parts, (key, value), strict=True):
            stacked[:, job.stem] = own[:, : job.sight.stem]
        output = query.new_zeros(*query.shape[:3], value.shape[2], dtype=torch.float32)
        totals = output.new_full(query.shape[:3], -torch.inf)  # the log-sum-exp of each query's scores so far
        if sinks is not None:
            totals[:] = sinks.view(len(key), 1, -1)
        for tile in job.tiles:
            keys, values = job.keys(tile, job.stack.parts, [key, value])
            part, total = job.kernel(tile).forward(query[:, tile.rows], keys, values, job.sight.hidden(tile))
            joined = torch.logaddexp(totals[:, tile.rows], total)
            output[:, tile.rows].lerp_(part.float(), (total - joined).exp_()[..., None])
            totals[:, tile.rows] = joined
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, sinks, output, totals)
        ctx.job = job
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, totals = ctx.saved_tensors
        job: _LayerAttention = ctx.job
        upstream = gradients[0].contiguous()
        of_query, *of_own = (torch.zeros_like(part, dtype=torch.float32) for part in (query, key, value))
        for tile in job.tiles:
            keys, values = job.keys(tile, job.stack.parts, [key, value])
            by_row = (part[:, tile.rows] for part in (upstream, output, totals))
            found = job.kernel(tile).backward(query[:, tile.rows], keys, values, job.sight.hidden(tile), *by_row)
            sums = [of_query[:, tile.rows], *job.keys(tile, job.stack.gradients, of_own)]
            for total, part in zip(sums, found, strict=True):
                total += part
        for stacked, own in zip(job.stack.gradients, of_own, strict=True):
            own[:, : job.sight.stem] = stacked[:, job.stem]
            stacked[:, job.stem] = 0
        of_sinks = None
        if sinks is not None:
            shares = (sinks.view(len(key), 1, -1) - totals).exp()
            of_sinks = -(shares * (upstream.float() * output).sum(-1)).sum(1).flatten()
        return of_query, *of_own, of_sinks, None
