"""Attention for one piece of a tree, whose earlier tokens are keys and values on a stack.

On a GPU, one call of FlexAttention reads the stack in place. Otherwise scores exist a tile at a time, and are merged by
their log-sum-exp, as in ring attention. Nothing is copied or kept that grows with the path. The backward pass adds the
earlier tokens' gradient to the stack, where their own piece finds it.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from agentrl.models.attention import TreePlan
from agentrl.models.flex_kernel import FEWEST_ROWS, FlexPiece, flex_suits
from agentrl.models.lasting import Lasting
from agentrl.models.sight import Sight, Tile
from agentrl.models.tile_kernels import FusedTiles, PlainTiles, TileSum, fused_works


class Stack:
    """One layer's keys and values along the current path, and their gradient.

    Each is `[head, depth, dim]` for tiles, and `[depth, head, dim]` for FlexAttention.
    """

    def __init__(self, parts: list[Tensor]) -> None:
        self.parts = parts

    @cached_property
    def gradients(self) -> list[Tensor]:
        return [Lasting.zeros(part, *part.shape).tensor() for part in self.parts]


@dataclass(kw_only=True)
class PiecePlan(TreePlan):
    """The plan of a pass that goes on from the stacks."""

    sight: Sight
    """For a layer with no window, in which no token looks ahead."""
    stacks: dict[int, Stack]
    capacity: int
    _sights: dict[tuple[int | None, bool], tuple[Sight, list[Tile]]] = field(default_factory=dict)
    _flex: dict[int | None, FlexPiece] = field(default_factory=dict)

    def by_kernel(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, **extras: Any) -> Tensor:
        attend = self._by_flex if flex_suits(query, key, value, scale, **extras) else self._by_tiles
        return attend(layer, query, key, value, scale, **extras)

    def _by_flex(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, **extras: Any) -> Tensor:
        window = self.windows[layer]
        if window not in self._flex:
            self._flex[window] = FlexPiece(self._sight(window))
        kernel = self._flex[window]
        own = [kernel.padded(key), kernel.padded(value)]
        if not (self.sight.stem or self.sight.start):
            return kernel(query, own[0], own[1], scale, **extras)
        call = self.next_call("attention")
        if call not in self.stacks:
            self.stacks[call] = Stack([part.new_empty(self.capacity + FEWEST_ROWS, *part.shape[1:]) for part in own])
        keys, values = _OnStack.apply(*own, self.stacks[call], kernel.first, self.sight)
        return kernel(query, keys, values, scale, **extras)

    def _by_tiles(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, **extras: Any) -> Tensor:
        key, value = key.transpose(0, 1), value.transpose(0, 1)
        call = self.next_call("attention")
        if call not in self.stacks:
            self.stacks[call] = Stack(
                [Lasting.zeros(part, len(part), self.capacity, part.shape[2]).tensor() for part in (key, value)]
            )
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


class _OnStack(torch.autograd.Function):
    """Writes a piece's keys and values after its path, and gives both from depth `first` on, without a copy.

    Later pieces write over its twigs, and keep its stem.
    """

    @staticmethod
    def forward(ctx: Any, key: Tensor, value: Tensor, stack: Stack, first: int, sight: Sight) -> tuple[Tensor, ...]:
        end = sight.start + len(key)
        for stacked, own in zip(stack.parts, (key, value), strict=True):
            stacked[sight.start : end] = own
        ctx.place = stack, first, sight
        return tuple(stacked[first:end].detach() for stacked in stack.parts)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        stack, first, sight = ctx.place
        stem = slice(sight.start, sight.start + sight.stem)
        of_own = []
        for stacked, gradient in zip(stack.gradients, gradients, strict=True):
            stacked[first : sight.start].add_(gradient[: sight.start - first])
            of_own.append(gradient[sight.start - first :].clone())
            of_own[-1][: sight.stem].add_(stacked[stem])
            stacked[stem] = 0
        return *of_own, None, None, None


class _LayerAttention(NamedTuple):
    stack: Stack
    sight: Sight
    tiles: list[Tile]
    masked: PlainTiles
    unmasked: PlainTiles | FusedTiles

    @property
    def stem(self) -> slice:
        """Where the piece's first rows go on the stack."""
        start = self.sight.start if self.sight.stem else 0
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
        result = TileSum(query, value.shape[2], sinks)
        for tile in job.tiles:
            keys, values = job.keys(tile, job.stack.parts, [key, value])
            result.add(tile.rows, *job.kernel(tile).forward(query[:, tile.rows], keys, values, job.sight.hidden(tile)))
        output = result.output.to(query.dtype)
        ctx.save_for_backward(query, key, value, sinks, output, result.totals)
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
