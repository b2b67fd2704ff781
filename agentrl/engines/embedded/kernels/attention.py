"""Attention that reads the cache's pages where they lie, once for all the queries that share one.

Scores exist for one page at a time, and are merged by a running maximum, as in FlashAttention. They are in float32,
and in units of log 2. The pages are laid out as `BagStore` has them.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from agentrl.engines.embedded.kernels.lanes import (
    LANES,
    LOG2_E,
    at,
    exp2,
    larger,
    largest,
    load,
    next_task,
    scratch,
    spread,
    store,
    total,
)
from agentrl.engines.embedded.kernels.launch import CpuKernel, Floats, Integers, Singles, dense_rows, helper, inlined
from agentrl.engines.embedded.kernels.products import TILE_ROWS, multiply_tile
from agentrl.engines.embedded.pages import PageTable, PathPiece

TASK_QUERIES = 96
"""The most queries of one key head that a task takes. They and their sums stay in the cache."""
FEWEST_TASKS = 4
"""For each thread, if there are enough tokens, so that the threads end together."""
LOWEST = -1e30
"""Finite, since a query may see none of a page's keys."""


class _Write(NamedTuple):
    key: Floats
    value: Floats
    keys: Floats
    values: Floats
    slots: Integers
    tokens: int
    heads: int
    key_dim: int
    value_dim: int
    page_size: int
    key_stride: int
    key_head_stride: int
    value_stride: int
    value_head_stride: int


@CpuKernel
def _write(job: _Write) -> None:
    while True:
        task = next_task(job)
        if task >= 2 * job.heads:
            return
        head = task // 2
        for token in range(task % 2 * job.tokens // 2, (task % 2 + 1) * job.tokens // 2):
            block = job.slots[token] // job.page_size * job.heads + head
            offset = job.slots[token] % job.page_size
            key = at(job.key, token * job.key_stride + head * job.key_head_stride)
            keys = at(job.keys, block * job.key_dim * job.page_size + offset)
            for i in range(job.key_dim):
                keys[i * job.page_size] = key[i]
            value = at(job.value, token * job.value_stride + head * job.value_head_stride)
            for i in range(0, job.value_dim, LANES):
                store(job.values, (block * job.page_size + offset) * job.value_dim + i, load(value, i))


def write(keys: Tensor, values: Tensor, slots: Tensor, key: Tensor, value: Tensor) -> None:
    """Store `[token, head, dim]` at `slots`."""
    key, value = dense_rows(key), dense_rows(value)
    _, heads, key_dim, page_size = keys.shape
    sizes = len(slots), heads, key_dim, values.shape[3], page_size
    job = _Write(key, value, keys, values, slots.int(), *sizes, *key.stride()[:2], *value.stride()[:2])
    _write(job, keys.dtype, 16 * key.numel())  # each element of a key lies in another line of the cache


class _Attention(NamedTuple):
    query: Floats
    keys: Floats
    values: Floats
    output: Floats
    sinks: Singles
    """For each head, the score of its sink."""
    tokens: Integers
    """The pass's rows, ordered so that those which share pages are neighbours. The next two are in this order."""
    pieces: Integers
    positions: Integers
    bounds: Integers
    """Where each group of tokens begins. A task is one key head of one group."""
    pages: Integers
    counts: Integers
    depths: Integers
    """These three are a `PageTable`'s."""
    groups: int
    most_queries: int
    columns: int
    window: int
    page_size: int
    key_heads: int
    repeats: int
    key_dim: int
    value_dim: int
    token_stride: int
    head_stride: int
    scale: float
    softcap: float


@inlined
def _seen(job: _Attention, token: int, column: int) -> tuple[int, int]:
    """The range of a page's slots that a token sees."""
    cell = job.pieces[token] * job.columns + column
    own = job.positions[token] - job.depths[cell]
    return max(0, own + 1 - job.window), max(0, min(job.counts[cell], own + 1))


@inlined
def _weigh(job: _Attention, scores: Any, width: int, seen: tuple[int, int], state: Any) -> None:
    """Turn one query's scores into weights, and bring its sums to their scale."""
    if job.softcap:
        cap = job.softcap * LOG2_E
        for i in range(0, width, LANES):
            store(scores, i, cap - 2 * cap / (1.0 + exp2(load(scores, i) * (2 / job.softcap))))
    for i in range(min(seen[0], width)):
        scores[i] = -math.inf
    for i in range(seen[1], width):
        scores[i] = -math.inf
    highest = load(state, 0)
    for i in range(0, width, LANES):
        highest = larger(highest, load(scores, i))
    peak = largest(highest)
    if peak > state[0]:
        shrink = exp2(load(state, 0) - peak)
        store(state, 0, spread(peak))
        for i in range(LANES, 2 * LANES + job.value_dim, LANES):
            store(state, i, load(state, i) * shrink)
    weights = load(state, LANES)
    for i in range(0, width, LANES):
        weight = exp2(load(scores, i) - peak)
        store(scores, i, weight)
        weights = weights + weight
    store(state, LANES, weights)


@helper
def _read_page(job: _Attention, first: int, last: int, column: int, head: int, room: Any) -> None:
    """For the tokens from `first` to `last`, which have the same page in this column."""
    queries, states, scores, zeros = room
    size = job.page_size
    state_size = 2 * LANES + job.value_dim
    cell = job.pieces[first] * job.columns + column
    block = job.pages[cell] * job.key_heads + head
    keys = at(job.keys, block * job.key_dim * size)
    values = at(job.values, block * size * job.value_dim)
    following = job.pages[cell + 1 if column + 1 < job.columns else cell] * job.key_heads + head
    next_keys = at(job.keys, following * job.key_dim * size)
    count = (last - first) * job.repeats
    tiles = (count + TILE_ROWS - 1) // TILE_ROWS
    for tile in range(tiles):
        row = tile * count // tiles
        rows = (tile + 1) * count // tiles - row
        used = 0
        for each in range(row, row + rows):
            used = max(used, _seen(job, first + each // job.repeats, column)[1])
        width = (used + LANES - 1) // LANES * LANES
        own = at(queries, row * job.key_dim), job.key_dim
        for i in range(0, width, LANES):
            ahead = at(values, i * job.value_dim), LANES if tile == 0 else 0
            multiply_tile(rows, job.key_dim, own, (at(keys, i), size), (zeros, 0), (at(scores, i), size), ahead)
        for each in range(rows):
            seen = _seen(job, first + (row + each) // job.repeats, column)
            _weigh(job, at(scores, each * size), width, seen, at(states, (row + each) * state_size))
        for i in range(0, job.value_dim, LANES):
            sums = at(states, row * state_size + 2 * LANES + i), state_size
            ahead = at(next_keys, i * size), LANES if tile == tiles - 1 else 0
            multiply_tile(rows, used, (scores, size), (at(values, i), job.value_dim), sums, sums, ahead)


@CpuKernel
def _attend(job: _Attention) -> None:
    # A query's state is a vector of its highest score, a vector of the sums of its weights, and its weighted values.
    state_size = 2 * LANES + job.value_dim
    queries = scratch(job.most_queries * job.key_dim)
    states = scratch(job.most_queries * state_size)
    scores = scratch(TILE_ROWS * job.page_size)
    zeros = scratch(LANES)
    store(zeros, 0, spread(0.0))
    while True:
        task = next_task(job)
        if task >= job.groups * job.key_heads:
            return
        group = job.groups - 1 - task // job.key_heads  # a prompt's last tokens take longest
        key_head = task % job.key_heads
        first = np.int64(job.bounds[group])
        last = np.int64(job.bounds[group + 1])
        for row in range((last - first) * job.repeats):
            head = key_head * job.repeats + row % job.repeats
            query = at(job.query, job.tokens[first + row // job.repeats] * job.token_stride + head * job.head_stride)
            for i in range(0, job.key_dim, LANES):
                store(queries, row * job.key_dim + i, load(query, i) * (job.scale * LOG2_E))
            store(states, row * state_size, spread(job.sinks[head] * LOG2_E))
            for i in range(LANES, state_size, LANES):
                store(states, row * state_size + i, spread(0.0))
            states[row * state_size + LANES] = 1  # the sink's weight

        for column in range(job.columns):
            start = first
            while start < last:
                page = job.pages[job.pieces[start] * job.columns + column]
                stop = start + 1
                while stop < last and job.pages[job.pieces[stop] * job.columns + column] == page:
                    stop += 1
                if job.counts[job.pieces[start] * job.columns + column]:
                    before = (start - first) * job.repeats
                    room = at(queries, before * job.key_dim), at(states, before * state_size), scores, zeros
                    _read_page(job, start, stop, column, key_head, room)
                start = stop

        for row in range((last - first) * job.repeats):
            head = (job.tokens[first + row // job.repeats] * job.key_heads + key_head) * job.repeats + row % job.repeats
            state = at(states, row * state_size)
            share = 1 / total(load(state, LANES))
            for i in range(0, job.value_dim, LANES):
                store(job.output, head * job.value_dim + i, load(state, 2 * LANES + i) * share)


class PagedAttention:
    """For all the pieces of one pass. Its layers share the tables."""

    def __init__(self, pieces: Sequence[PathPiece], window: int | None) -> None:
        self._table = PageTable.of(pieces, window)
        self._window = window or 2**31
        lengths = np.array([len(piece) for piece in pieces])
        piece_of = np.repeat(np.arange(len(pieces)), lengths)
        positions = np.arange(len(piece_of)) + (self._table.starts.numpy() - (lengths.cumsum() - lengths))[piece_of]
        pages = self._table.pages.numpy()
        rank = np.argsort(sorted(range(len(pieces)), key=lambda piece: pages[piece].tobytes()))
        tokens = np.argsort(rank[piece_of], kind="stable")
        self._tokens = torch.from_numpy(np.stack([tokens, piece_of[tokens], positions[tokens]])).int().unbind()
        self._first_pages = pages[piece_of[tokens], 0].tolist()
        self._groupings: dict[tuple[int, int], tuple[Tensor, int, Tensor]] = {}

    def __call__(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float, softcap: float = 0, s_aux: Any = None, **_: Any
    ) -> Tensor:
        tokens, heads, key_dim = query.shape
        key_heads, page_size, value_dim = values.shape[1:]
        if (heads, key_heads) not in self._groupings:
            self._groupings[heads, key_heads] = self._group(heads, key_heads)
        bounds, most_queries, no_sinks = self._groupings[heads, key_heads]
        query = dense_rows(query)
        output = query.new_empty((tokens, heads, value_dim))
        sinks = no_sinks if s_aux is None else s_aux.float().contiguous()
        tensors = query, keys, values, output, sinks, *self._tokens, bounds, *self._table[:3]
        layout = bounds.numel() - 1, most_queries, self._table.pages.shape[1], self._window, page_size
        sizes = key_heads, heads // key_heads, key_dim, value_dim, *query.stride()[:2]
        job = _Attention._make((*tensors, *layout, *sizes, scale, softcap))
        _attend(job, query.dtype, query.numel() * page_size)
        return output

    def _group(self, heads: int, key_heads: int) -> tuple[Tensor, int, Tensor]:
        """The bounds of the groups, the most queries in a task, and sinks that take nothing."""
        repeats = heads // key_heads
        count = len(self._first_pages)
        even_share = math.ceil(count * key_heads / (FEWEST_TASKS * torch.get_num_threads()))
        most = max(1, min(TASK_QUERIES // repeats, even_share))
        bounds = [0]
        for token, page in enumerate(self._first_pages):
            if token - bounds[-1] == most or page != self._first_pages[bounds[-1]]:
                bounds.append(token)
        return torch.tensor([*bounds, count], dtype=torch.int32), most * repeats, torch.full((heads,), LOWEST)
