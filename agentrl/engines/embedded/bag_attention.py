"""Attention that reads the cache in place with `embedding_bag`, which is torch's one fast kernel for that on a CPU.

A bag is a weighted sum of rows that stay where they are. A page's keys are stored with a row for each dimension, so a
bag weighted by the query gives the page's scores. Its values have a row for each token, and a bag weighted by the
softmax gives the output.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from agentrl.engines.embedded.pages import PageStore, PageTable, PathPiece, side_by_side
from agentrl.engines.embedded.tiled_attention import TiledPiece
from agentrl.models.attention import BlockAttention, Kernel
from agentrl.models.sight import LONGEST_GATHER

WIDELY_SHARED = 8
"""If a page has this many readers on average, copying it once for a matrix product beats reading it for each."""
BATCH_COST = 32
"""Another batch of rows costs about as much as reading this many pages of padding."""
FEWEST_TILED = 32
"""Shorter pieces are gathered together, so that a prefix which they share is read once."""


@dataclass(frozen=True)
class Paged:
    """One layer's keys or values."""

    stored: Tensor
    axes: tuple[int, int, int, int]
    """Those of its page, token, head and dim."""

    @property
    def by_token(self) -> Tensor:
        return self.stored.permute(self.axes)

    def __getitem__(self, slots: Tensor) -> Tensor:
        return self.by_token[self.places(slots)]

    def places(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        page_size = self.stored.shape[self.axes[1]]
        return slots // page_size, slots % page_size


class BagStore(PageStore):
    """Works on any device, in any type, and with pages of any size."""

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Paged, Paged]:
        stored_keys, stored_values = self._layer(layer, key, value)
        keys = Paged(stored_keys, (0, 3, 1, 2))
        values = Paged(stored_values, (0, 2, 1, 3))
        self._put(keys, values, slots, key, value)
        return keys, values

    def _put(self, keys: Paged, values: Paged, slots: Tensor, key: Tensor, value: Tensor) -> None:
        places = keys.places(slots)
        keys.by_token.index_put_(places, key)
        values.by_token.index_put_(places, value)

    def _page_shapes(self, heads: int, key_dim: int, value_dim: int) -> list[tuple[int, ...]]:
        return [(heads, key_dim, self.page_size), (heads, self.page_size, value_dim)]

    def _decoding_kernel(self, pieces: Sequence[PathPiece], window: int | None) -> Kernel:
        read = np.concatenate([piece.columns(window)[0] for piece in pieces])
        if len(read) >= WIDELY_SHARED * len(np.unique(read)):
            return _Gathered(self, pieces, window)
        return _InPlace(self, pieces, window)

    def _prompt_kernel(self, pieces: Sequence[PathPiece], window: int | None) -> Kernel:
        def is_large(piece: PathPiece) -> bool:
            return len(piece) >= FEWEST_TILED and min(piece.end, window or piece.end) > LONGEST_GATHER

        parts: list[tuple[Kernel, int]] = []
        for large, group in groupby(pieces, is_large):
            alike = list(group)
            if large:
                parts += [(TiledPiece(piece, window, self.device), len(piece)) for piece in alike]
            else:
                parts.append((_Gathered(self, alike, window), sum(map(len, alike))))
        return side_by_side(parts)


class _Gathered:
    """For many queries of the same pages: copies those pages out, and multiplies matrices."""

    def __init__(self, store: BagStore, pieces: Sequence[PathPiece], window: int | None) -> None:
        size = store.page_size
        pages = np.unique(np.concatenate([piece.columns(window)[0] for piece in pieces])).astype(np.int64)
        # A page before the window is masked, so any copied page can stand in for it.
        copied_to = np.zeros(store.allocated, np.int64)
        copied_to[pages] = np.arange(len(pages))
        # Neighbours in the tree become neighbours in the row, where their common prefix is read once.
        order = sorted(range(len(pieces)), key=lambda index: pieces[index].path.table[0].tobytes())
        firsts = np.cumsum([0, *map(len, pieces)])
        rows = np.concatenate([np.arange(firsts[index], firsts[index + 1]) for index in order])
        self._rows = torch.from_numpy(rows).to(store.device)
        self._places = self._rows.argsort()
        paths = []
        for piece in (pieces[index] for index in order):
            page, offset = np.divmod(piece.path.slots[: piece.end], size)
            paths.append((copied_to[page] * size + offset, len(piece)))
        self._pages = torch.from_numpy(pages).to(store.device)
        self._kernel = BlockAttention.of(paths, window, store.device)

    def __call__(self, query: Tensor, keys: Paged, values: Paged, scale: float, **extras: Any) -> Tensor:
        key, value = (part.by_token.index_select(0, self._pages).flatten(0, 1) for part in (keys, values))
        output = self._kernel(query.index_select(0, self._rows), key, value, scale, **extras)
        return output.index_select(0, self._places)


class _InPlace:
    """For pieces of one token. Those of similar length go together, since a batch is padded to its longest."""

    def __init__(self, store: BagStore, pieces: Sequence[PathPiece], window: int | None) -> None:
        self._store = store
        self._pieces = pieces
        self._window = window
        batches = list(_similar([piece.columns(window).shape[1] for piece in pieces]))
        tables = [PageTable.of([pieces[row] for row in rows], window).to(store.device) for rows in batches]
        self._batches = [_Bags(table, store.page_size, window) for table in tables]
        self._sizes = [len(rows) for rows in batches]
        self._order = torch.tensor([row for rows in batches for row in rows], device=store.device)
        self._places = self._order.argsort()

    def __call__(self, query: Tensor, keys: Paged, values: Paged, scale: float, **extras: Any) -> Tensor:
        if extras.pop("wide", False) and query.dtype != torch.float32:  # a bag's sum is rounded to the cache's type
            return self._gathered(query, keys, values, scale, wide=True, **extras)
        if len(self._batches) == 1:
            return self._batches[0](query, keys.stored, values.stored, scale, **extras)
        parts = zip(self._batches, query.index_select(0, self._order).split(self._sizes), strict=True)
        outputs = [batch(part, keys.stored, values.stored, scale, **extras) for batch, part in parts]
        return torch.cat(outputs).index_select(0, self._places)

    @cached_property
    def _gathered(self) -> _Gathered:
        return _Gathered(self._store, self._pieces, self._window)


def _similar(widths: list[int]) -> Iterator[list[int]]:
    """Batches of rows, each in rising order."""
    order = sorted(range(len(widths)), key=lambda row: -widths[row])
    first = 0
    for place, row in enumerate(order):
        padding = widths[order[first]] - widths[row]
        if 4 * padding > widths[row] and padding * (len(order) - place) > BATCH_COST:
            yield sorted(order[first:place])
            first = place
    yield sorted(order[first:])


class _Bags:
    """One batch of rows. All layers of one shape share its indices."""

    def __init__(self, table: PageTable, page_size: int, window: int | None) -> None:
        self._pages = table.pages
        offsets = _count(page_size, table.pages)
        depths = table.depths[..., None] + offsets
        own = table.starts[:, None, None]
        hidden = (offsets >= table.counts[..., None]) | (depths > own)
        if window:
            hidden |= depths <= own - window
        self._hidden = hidden.view(len(hidden), 1, 1, -1)
        self._bags: dict[tuple[int, ...], list[tuple[Tensor, Tensor]]] = {}

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float, **extras: Any) -> Tensor:
        rows, heads, dim = query.shape
        width = self._pages.shape[1]
        shape = (heads, *keys.shape[1:])
        if shape not in self._bags:
            self._bags[shape] = self._lay_out(*shape)
        key_bags, value_bags = self._bags[shape]
        scores = _sum_bags(keys, key_bags, (query * scale)[:, :, None].expand(rows, heads, width, dim))
        if softcap := extras.get("softcap"):
            scores = torch.tanh(scores / softcap) * softcap
        scores = scores.view(rows, heads, 1, -1).masked_fill_(self._hidden, -torch.inf)
        weights = scores.softmax(-1)
        if (sinks := extras.get("s_aux")) is not None:  # they take the rest of each head's attention
            weights = weights * torch.sigmoid(scores.float().logsumexp(-1, keepdim=True) - sinks[:, None, None])
        return _sum_bags(values, value_bags, weights.to(values.dtype)).view(rows, heads, -1)

    def _lay_out(self, heads: int, key_heads: int, dim: int, page_size: int) -> list[tuple[Tensor, Tensor]]:
        """For keys, then values: the rows of every bag, and where each bag begins."""
        key_head = _count(heads, self._pages) // (heads // key_heads)
        blocks = (self._pages[:, None] * key_heads + key_head[:, None])[..., None]
        key_rows = (blocks * dim + _count(dim, blocks)).view(-1, dim)
        value_rows = (blocks * page_size + _count(page_size, blocks)).view(len(blocks) * heads, -1)
        return [(rows.view(-1), _count(len(rows) + 1, rows) * rows.shape[1]) for rows in (key_rows, value_rows)]


def _count(stop: int, like: Tensor) -> Tensor:
    return torch.arange(stop, dtype=like.dtype, device=like.device)


def _sum_bags(stored: Tensor, bags: tuple[Tensor, Tensor], weights: Tensor) -> Tensor:
    rows, starts = bags
    table = stored.view(-1, stored.shape[-1])
    return embedding_bag(
        rows, table, starts, mode="sum", per_sample_weights=weights.flatten(), include_last_offset=True
    )
