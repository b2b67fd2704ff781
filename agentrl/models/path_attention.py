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


class _Kind(NamedTuple):
    """Layers of one kind see the same."""

    window: int | None
    skips_unread: bool


@dataclass(kw_only=True)
class PiecePlan(TreePlan):
    """The plan of a pass that goes on from the stacks."""

    sight: Sight
    """For a layer with no window, in which no token looks ahead."""
    stacks: dict[int, Stack]
    capacity: int
    _tiles: dict[tuple[_Kind, bool], list[tuple[Tile, Tensor | None]]] = field(default_factory=dict)
    _flex: dict[_Kind, FlexPiece] = field(default_factory=dict)

    def by_kernel(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, **extras: Any) -> Tensor:
        attend = self._by_flex if flex_suits(query, key, value, scale, **extras) else self._by_tiles
        return attend(layer, query, key, value, scale, **extras)

    def _by_flex(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, **extras: Any) -> Tensor:
        kind = self._kind(layer)
        if kind not in self._flex:
            self._flex[kind] = FlexPiece(self._sight(kind))
        kernel = self._flex[kind]
        own = [kernel.padded(key), kernel.padded(value)]
        if not (self.sight.stem or self.sight.start):
            return kernel(query, own[0], own[1], scale, **extras)
        call = self.next_call("attention")
        if call not in self.stacks:
            self.stacks[call] = Stack([part.new_empty(self.capacity + FEWEST_ROWS, *part.shape[1:]) for part in own])
        keys, values = _OnStack.apply(*own, self.stacks[call], kernel.first, self.sight)
        return kernel(query, keys, values, scale, **extras)

    def _by_tiles(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, **extras: Any) -> Tensor:
        key, value = (part.transpose(0, 1).contiguous() for part in (key, value))
        call = self.next_call("attention")
        if call not in self.stacks:
            self.stacks[call] = Stack(
                [Lasting.zeros(part, len(part), self.capacity, part.shape[2]).tensor() for part in (key, value)]
            )
        plain = PlainTiles(scale, extras.get("softcap", 0), wide=self.large_scores[layer])
        fused = not plain.softcap and fused_works(query.device, query.dtype, key.shape[2], value.shape[2])
        kind = self._kind(layer)
        if (kind, fused) not in self._tiles:
            sight = self._sight(kind)
            self._tiles[kind, fused] = [(tile, sight.hidden(tile)) for tile in sight.tiles(fused)]
        kernel = FusedTiles(scale) if fused else plain
        job = _LayerAttention(self.stacks[call], self.sight, self._tiles[kind, fused], kernel)
        # Query heads that share a key head become extra queries of it: `[key head, row, repeat, dim]`.
        query = query.unflatten(1, (len(key), -1)).transpose(0, 1).contiguous()
        return _TiledAttention.apply(query, key, value, extras.get("s_aux"), job).transpose(0, 1).flatten(1, 2)

    def _kind(self, layer: int) -> _Kind:
        skips_unread = self.read is not None and layer == self.read.layer and not self.read.mask.all()
        return _Kind(self.windows[layer], skips_unread)

    def _sight(self, kind: _Kind) -> Sight:
        reach = self.sight.reach.copy()
        horizon = self.sight.horizon.copy()
        for row, length, path in self.images if kind.window in self.looks_ahead else ():
            horizon[row : row + length] = row + length
            if row < self.sight.stem:
                reach[row : row + length] = len(path)
        read = self.read.mask if self.read and kind.skips_unread else None
        return replace(self.sight, reach=reach, horizon=horizon, window=kind.window, read=read)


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
    tiles: list[tuple[Tile, Tensor | None]]
    """Each with what its rows must not see."""
    kernel: PlainTiles | FusedTiles

    @property
    def stem(self) -> slice:
        """Where the piece's first rows go on the stack."""
        start = self.sight.start if self.sight.stem else 0
        return slice(start, start + self.sight.stem)

    def read(self, tile: Tile, own: list[Tensor]) -> list[Tensor]:
        """A tile's keys and values, from the stack or from the piece's own."""
        if isinstance(tile.keys, slice):
            return [part[:, tile.keys] for part in self.stack.parts]
        return [part.index_select(1, tile.keys) for part in own]

    def add_gradients(self, tile: Tile, of_own: list[Tensor], gradients: list[Tensor]) -> None:
        """Of a tile's keys and values."""
        for stacked, own, gradient in zip(self.stack.gradients, of_own, gradients, strict=True):
            if isinstance(tile.keys, slice):
                stacked[:, tile.keys].add_(gradient)
            else:
                own.index_add_(1, tile.keys, gradient.float())


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, job: _LayerAttention
    ) -> Tensor:
        for stacked, own in zip(job.stack.parts, (key, value), strict=True):
            stacked[:, job.stem] = own[:, : job.sight.stem]
        result = TileSum(query, value.shape[2], sinks)
        for tile, hidden in job.tiles:
            keys, values = job.read(tile, [key, value])
            result.add(tile.rows, *job.kernel.forward(query[:, tile.rows], keys, values, hidden))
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
        for tile, hidden in job.tiles:
            keys, values = job.read(tile, [key, value])
            by_row = (part[:, tile.rows] for part in (upstream, output, totals))
            of_rows, *of_keys = job.kernel.backward(query[:, tile.rows], keys, values, hidden, *by_row)
            of_query[:, tile.rows].add_(of_rows)
            job.add_gradients(tile, of_own, of_keys)
        for stacked, own in zip(job.stack.gradients, of_own, strict=True):
            own[:, : job.sight.stem] = stacked[:, job.stem]
            stacked[:, job.stem] = 0
        of_sinks = None
        if sinks is not None:
            shares = (sinks.view(len(key), 1, -1) - totals).exp()
            of_sinks = -(shares * (upstream.float() * output).sum(-1)).sum(1).flatten()
        return of_query, *of_own, of_sinks, None
