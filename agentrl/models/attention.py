"""Attention over a prefix tree, for the engine and the trainer alike.

Each node of the tree has a slot, which holds its key and value. Queries that share most of their ancestors form a
block, which gathers those ancestors once and attends under a small mask. Blocks of similar size run as one padded
batch. So the cost follows the tree's paths, not the square of the packed row or the size of the cache.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

TREE_ATTENTION = "agentrl_tree"

GATHER_COST = 16
"""Fetching a key costs about as much as this many queries attending to it."""
SHORTEST_PIECE = 128
"""A long run is cut into pieces so that most of the masked upper triangle is never computed."""


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    shortest = min(len(first), len(second))
    differences = np.flatnonzero(first[:shortest] != second[:shortest])
    return int(differences[0]) if len(differences) else shortest


class KeyValues(Protocol):
    def write(self, layer: int, slots: Tensor, rows: Tensor) -> Tensor:
        """Store `rows` at `slots`, and return the rows of every slot."""
        ...


@dataclass
class _Block:
    first_query: int
    queries: int = 0
    keys: int = 0
    pieces: list[tuple[np.ndarray, int, int]] = field(default_factory=list)
    """(path, how many of its last nodes are queries, how many of its first are shared with the piece before)."""


def _pieces(paths: Iterable[tuple[np.ndarray, int]]) -> Iterator[tuple[np.ndarray, int]]:
    for path, queries in paths:
        start = len(path) - queries
        while start < len(path):
            # Pieces grow with depth, which keeps the gathered keys of a long chain linear in its length.
            end = min(len(path), start + max(SHORTEST_PIECE, start // 4))
            yield path[:end], end - start
            start = end


def _blocks(paths: Iterable[tuple[np.ndarray, int]]) -> list[_Block]:
    def cost(queries: int, keys: int) -> int:
        return (queries + GATHER_COST) * keys

    blocks = [_Block(0)]
    for path, queries in _pieces(paths):
        block = blocks[-1]
        shared = common_length(block.pieces[-1][0], path) if block.pieces else 0
        together = cost(block.queries + queries, block.keys + len(path) - shared)
        if together > cost(block.queries, block.keys) + cost(queries, len(path)) and block.pieces:
            block, shared = _Block(block.first_query + block.queries), 0
            blocks.append(block)
        block.pieces.append((path, queries, shared))
        block.queries += queries
        block.keys += len(path) - shared
    return blocks


class _Batch:
    """Blocks padded to one size. Padding repeats a real slot, so it never reads memory that nothing wrote."""

    def __init__(self, blocks: list[_Block], device: torch.device) -> None:
        count, queries, keys = len(blocks), max(b.queries for b in blocks), max(b.keys for b in blocks)
        query_rows, query_depths = np.zeros((2, count, queries), np.int64)
        key_slots, key_depths = np.zeros((2, count, keys), np.int64)
        on_path = np.zeros((count, queries, keys), bool)
        for index, block in enumerate(blocks):
            query_rows[index, : block.queries] = block.first_query + np.arange(block.queries)
            key_slots[index] = block.pieces[0][0][0]
            on_path[index, block.queries :, 0] = True
            columns, row, column = np.empty(0, np.int64), 0, 0
            for path, rows, shared in block.pieces:
                fresh = np.arange(column, column + len(path) - shared)
                columns = np.concatenate([columns[:shared], fresh])
                key_slots[index, fresh] = path[shared:]
                key_depths[index, fresh] = np.arange(shared, len(path))
                query_depths[index, row : row + rows] = np.arange(len(path) - rows, len(path))
                on_path[index, row, columns] = True
                on_path[index, row + 1 : row + rows] = on_path[index, row]
                row, column = row + rows, column + len(fresh)
        self.blocks, self.width = blocks, queries
        self.query_rows, self.key_slots, self._query_depths, self._key_depths, self._on_path = (
            torch.from_numpy(array).to(device)
            for array in (query_rows.ravel(), key_slots.ravel(), query_depths, key_depths, on_path)
        )
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    def mask(self, window: int | None, repeats: int, dtype: torch.dtype) -> Tensor:
        """Additive, `[block, 1, query * repeats, key]`. Built once and shared by every layer."""
        if (window, repeats) not in self._masks:
            queries, keys = self._query_depths[:, :, None], self._key_depths[:, None, :]
            visible = self._on_path & (keys <= queries)
            if window is not None:
                visible &= keys > queries - window
            mask = torch.full(visible.shape, -torch.inf, dtype=dtype, device=visible.device).masked_fill_(visible, 0)
            self._masks[window, repeats] = mask.repeat_interleave(repeats, 1)[:, None]
        return self._masks[window, repeats]


class TreePlan:
    """How to attend in one forward pass.

    `paths` has, for each run of tokens in the packed row, the slots from the root to the run's end, and the run's
    length. Without a cache, a token's slot is its place in the row.
    """

    def __init__(
        self,
        paths: list[tuple[np.ndarray, int]],
        windows: list[int | None],
        device: torch.device,
        cache: KeyValues | None = None,
    ) -> None:
        similar = defaultdict(list)
        for block in _blocks(paths):
            similar[(block.queries - 1).bit_length(), (block.keys - 1).bit_length()].append(block)
        self._batches = [_Batch(blocks, device) for blocks in similar.values()]
        places, offset = np.empty(sum(length for _, length in paths), np.int64), 0
        for batch in self._batches:
            for block in batch.blocks:
                places[block.first_query : block.first_query + block.queries] = offset + np.arange(block.queries)
                offset += batch.width
        self._places = torch.from_numpy(places).to(device)
        self._slots = torch.from_numpy(np.concatenate([path[-length:] for path, length in paths])).to(device)
        self._windows, self._cache, self._calls = windows, cache, 0

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, **scoring: Any) -> Tensor:
        """Takes `[token, head, dim]` and returns the same."""
        heads, key_heads, key_width = query.shape[1], key.shape[1], key.shape[1] * key.shape[2]
        rows = torch.cat([key.flatten(1), value.flatten(1)], 1)
        if self._cache is not None:
            # Counted, not taken from `layer`: some models attend twice in a layer.
            rows = self._cache.write(self._calls, self._slots, rows)
            self._calls += 1
        outputs = []
        for batch in self._batches:
            count, repeats = len(batch.blocks), heads // key_heads
            gathered = rows.index_select(0, batch.key_slots).unflatten(0, (count, -1))
            keys, values = (
                part.unflatten(2, (key_heads, -1)).transpose(1, 2)
                for part in gathered.split([key_width, rows.shape[1] - key_width], 2)
            )
            # Query heads that share a key head become extra query rows, so keys are read once and never repeated.
            queries = query.index_select(0, batch.query_rows).view(count, batch.width, key_heads, repeats, -1)
            queries = queries.transpose(1, 2).flatten(2, 3)
            output = _attend(queries, keys, values, batch.mask(self._windows[layer], repeats, query.dtype), **scoring)
            outputs.append(output.unflatten(2, (-1, repeats)).transpose(1, 2).reshape(count * batch.width, heads, -1))
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, self._places)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    if softcap is None and sinks is None:
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    scores = (query @ key.transpose(2, 3)).float() * scale
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores + mask
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        by_head = sinks.float().view(key.shape[1], -1)
        total = torch.logaddexp(total, by_head.repeat(1, query.shape[2] // by_head.shape[1])[..., None])
    return (scores - total).exp().to(value.dtype) @ value


@torch.compiler.disable  # a plan is plain Python, and differs in every pass
def _tree_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, *, tree: TreePlan, **options: Any
) -> tuple[Tensor, None]:
    output = tree.attend(
        getattr(module, "layer_idx", None) or 0,
        *(part[0].transpose(0, 1) for part in (query, key, value)),
        scale=options.get("scaling") or query.shape[-1] ** -0.5,
        softcap=options.get("softcap"),
        sinks=options.get("s_aux"),
    )
    return output[None], None


AttentionInterface.register(TREE_ATTENTION, _tree_attention)
