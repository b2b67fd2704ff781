"""Which queries of a prefix tree attend together, and to which keys.

Each node of the tree has a slot, which holds its key and value. Queries that share most of their ancestors form a
block, which gathers those ancestors once and attends under a small mask. Blocks of similar size run as one padded
batch. So the cost follows the tree's paths, not the square of the packed row or the size of the cache.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

Paths = Sequence[tuple[np.ndarray, int]]
"""For each span of tokens in the packed row: the slots from the root to the span's end, and the span's length."""

GATHER_COST = 16
"""Fetching a key costs about as much as this many queries attending to it."""
PIECE = 128
"""A long span is cut into pieces so that most of the masked upper triangle is never computed."""
BATCH_PAIRS = 2**21
"""A batch has about this many pairs of query and key at most, which bounds the memory of its scores."""


class Blocks(NamedTuple):
    """Each is `[block, query]` or `[block, key]`. A block's keys are in depth-first order.

    Padding repeats a real slot, so it never reads memory that nothing wrote.
    """

    query_rows: Tensor
    query_columns: Tensor
    """Where a query's own key is."""
    key_slots: Tensor
    key_ends: Tensor
    """Where a key's subtree ends."""
    key_depths: Tensor

    def visible(self, window: int | None) -> Tensor:
        """`[block, query, key]`."""
        own = self.query_columns[:, :, None]
        visible = (torch.arange(self.key_ends.shape[1], device=own.device) <= own) & (own < self.key_ends[:, None])
        if window is not None:
            visible &= self.key_depths[:, None] > self.key_depths.gather(1, self.query_columns)[:, :, None] - window
        return visible


class BlockLayout(NamedTuple):
    batches: list[Blocks]
    places: Tensor
    """Where each token of the row is among the batches' queries, laid end to end."""


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    shortest = min(len(first), len(second))
    differences = np.flatnonzero(first[:shortest] != second[:shortest])
    return int(differences[0]) if len(differences) else shortest


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def lay_out(paths: Paths, window: int | None) -> BlockLayout:
    """Group the queries into batches of blocks."""
    similar: dict[tuple[int, int], list[_Block]] = defaultdict(list)
    for block in _blocks(_pieces(paths, window)):
        similar[power_of_two(block.queries), power_of_two(block.keys)].append(block)
    batches = []
    places = np.empty(sum(length for _, length in paths), np.int64)
    offset = 0
    for size, alike in sorted(similar.items()):
        most = max(1, BATCH_PAIRS // math.prod(size))
        for blocks in (alike[first : first + most] for first in range(0, len(alike), most)):
            queries = max(block.queries for block in blocks)
            # oneDNN compiles a kernel for each shape, and whole vectors of keys are faster.
            keys = math.ceil(max(block.keys for block in blocks) / 32) * 32
            batches.append(_pad(blocks, queries, keys))
            for index, block in enumerate(blocks):
                places[block.rows] = offset + index * queries + np.arange(block.queries)
            offset += len(blocks) * queries
    return BlockLayout(batches, torch.from_numpy(places))


@dataclass
class _Block:
    first_query: int
    queries: int = 0
    keys: int = 0
    pieces: list[tuple[np.ndarray, int, int]] = field(default_factory=list)
    """(path, how many of its last nodes are queries, how many of its first are shared with the piece before)."""

    @property
    def rows(self) -> np.ndarray:
        return self.first_query + np.arange(self.queries)


def _pieces(paths: Paths, window: int | None) -> Iterator[tuple[np.ndarray, int]]:
    for path, queries in paths:
        start = len(path) - queries
        while start < len(path):
            # Keys before the window go in whole steps, so that neighbours still begin alike and can share.
            first = max(0, start - window) // PIECE * PIECE if window else 0
            end = min(len(path), start + PIECE)
            yield path[first:end], end - start
            start = end


def _blocks(pieces: Iterable[tuple[np.ndarray, int]]) -> list[_Block]:
    def cost(queries: int, keys: int) -> int:
        return (queries + GATHER_COST) * keys

    blocks = [_Block(0)]
    for path, queries in pieces:
        block = blocks[-1]
        shared = common_length(block.pieces[-1][0], path) if block.pieces else 0
        together = cost(block.queries + queries, block.keys + len(path) - shared)
        apart = cost(block.queries, block.keys) + cost(queries, len(path))
        if block.pieces and (together > apart or block.queries + queries > 2 * PIECE):
            block = _Block(block.first_query + block.queries)
            shared = 0
            blocks.append(block)
        block.pieces.append((path, queries, shared))
        block.queries += queries
        block.keys += len(path) - shared
    return blocks


def _pad(blocks: list[_Block], queries: int, keys: int) -> Blocks:
    count = len(blocks)
    query_rows, query_columns = np.zeros((2, count, queries), np.int64)
    key_slots, key_ends, key_depths = np.zeros((3, count, keys), np.int64)
    key_slots[:] = blocks[0].pieces[0][0][0]
    key_ends[:, 0] = 1  # a padding query sees the first key
    for index, block in enumerate(blocks):
        query_rows[index, : block.queries] = block.rows
        columns = np.empty(0, np.int64)
        row = column = 0
        for path, rows, shared in block.pieces:
            key_ends[index, columns[shared:]] = column
            fresh = slice(column, column + len(path) - shared)
            columns = np.concatenate([columns[:shared], np.arange(fresh.start, fresh.stop)])
            key_slots[index, fresh] = path[shared:]
            key_depths[index, fresh] = np.arange(shared, len(path))
            query_columns[index, row : row + rows] = columns[-rows:]
            row += rows
            column = fresh.stop
        key_ends[index, columns] = column
    return Blocks(*map(torch.from_numpy, (query_rows, query_columns, key_slots, key_ends, key_depths)))
