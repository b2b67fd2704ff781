"""Attention that reads the cache in place with FlexAttention, for a GPU. A row's blocks of keys are its pages."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from agentrl.engines.embedded.pages import PageStore, PageTable, PathPiece
from agentrl.models.attention import Kernel
from agentrl.models.flex_kernel import BLOCK, capped, compiled
from agentrl.models.hardware import upload

PAGE_SIZE = BLOCK
PROMPT_QUERIES = 128
"""A prompt is cut into rows of this many tokens."""
DECODING_OPTIONS = {"BLOCK_M": 16, "FORCE_USE_FLEX_ATTENTION": True}
"""A row has few queries. FlexAttention's decoding kernel would split the whole cache evenly, not the row's pages."""


class FlexStore(PageStore):
    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = (part.flatten(0, 1) for part in self._layer(layer, key, value))
        return keys.index_copy_(0, slots, key), values.index_copy_(0, slots, value)

    def _page_shapes(self, heads: int, key_dim: int, value_dim: int) -> list[tuple[int, ...]]:
        return [(self.page_size, heads, key_dim), (self.page_size, heads, value_dim)]

    def _decoding_kernel(self, pieces: Sequence[PathPiece], window: int | None) -> Kernel:
        return FlexRows(self, PageTable.of(pieces, window).to(self.device), window)

    def _prompt_kernel(self, pieces: Sequence[PathPiece], window: int | None) -> Kernel:
        rows = [
            replace(piece, start=start, end=min(start + PROMPT_QUERIES, piece.end))
            for piece in pieces
            for start in range(piece.start, piece.end, PROMPT_QUERIES)
        ]
        attend = FlexRows(self, PageTable.of(rows, window).to(self.device), window, PROMPT_QUERIES)
        filled = torch.arange(PROMPT_QUERIES) < torch.tensor([len(row) for row in rows])[:, None]
        places = upload(filled.flatten().nonzero()[:, 0], self.device)

        def padded(query: Tensor, *cached: Any, **how: Any) -> Tensor:
            whole = query.new_zeros(filled.numel(), *query.shape[1:]).index_copy_(0, places, query)
            return attend(whole, *cached, **how).index_select(0, places)

        return padded


class FlexRows:
    """Attention for a table's rows, each of `queries` consecutive tokens. It can be made inside a CUDA graph."""

    def __init__(self, store: PageStore, table: PageTable, window: int | None, queries: int = 1) -> None:
        self._page_size = store.page_size
        self._queries = queries
        self._starts = table.starts
        # A tensor, so that one compiled kernel serves every window.
        self._lowest = table.starts + (1 - window if window else -(2**30))
        # The kernel knows a key only by its slot, so these have a column for every page of the cache.
        blank = table.pages.new_zeros(len(table.pages), store.allocated)
        self._counts = blank.scatter(1, table.pages.long(), table.counts)
        self._depths = blank.scatter(1, table.pages.long(), table.depths)
        self._pages = blank
        self._pages[:, : table.pages.shape[1]] = table.pages[:, : store.allocated]
        self._widths = (table.counts > 0).sum(1, dtype=torch.int32)
        self._masks: dict[int, BlockMask] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float = 0, s_aux: Any = None, **_: Any
    ) -> Tensor:
        """Query heads that share a key head become more queries of it, so that a page is read once for them all."""
        key_heads = key.shape[1]
        repeats = query.shape[1] // key_heads
        if repeats not in self._masks:
            self._masks[repeats] = self._block_mask(repeats, len(key))
        folded = query.unflatten(0, (-1, self._queries)).unflatten(2, (key_heads, repeats)).transpose(1, 2)
        result = compiled(flex_attention)(
            folded.flatten(2, 3).contiguous(),
            key.transpose(0, 1)[None],
            value.transpose(0, 1)[None],
            score_mod=capped(softcap),
            block_mask=self._masks[repeats],
            scale=scale,
            kernel_options=DECODING_OPTIONS if self._queries == 1 else {"FORCE_USE_FLEX_ATTENTION": True},
            return_aux=None if s_aux is None else AuxRequest(lse=True),
        )

        def by_token(rows: Tensor) -> Tensor:
            return rows.unflatten(2, (self._queries, repeats)).transpose(1, 2).reshape(*query.shape[:2], -1)

        if s_aux is None:
            return by_token(result)
        output, extra = result
        share = torch.sigmoid(by_token(extra.lse) - s_aux[:, None])  # sinks take the rest of each head's attention
        return (by_token(output) * share).to(query.dtype)

    def _block_mask(self, repeats: int, slots: int) -> BlockMask:
        length = self._queries * repeats
        later = torch.arange(length, dtype=torch.int32, device=self._starts.device) // repeats
        highest = self._starts[:, None] + later
        lowest = self._lowest[:, None] + later
        page_size = self._page_size
        counts = self._counts
        depths = self._depths

        def visible(row: Tensor, _: Tensor, query: Tensor, slot: Tensor) -> Tensor:
            page = slot // page_size
            offset = slot % page_size
            depth = depths[row, page] + offset
            return (offset < counts[row, page]) & (lowest[row, query] <= depth) & (depth <= highest[row, query])

        return BlockMask.from_kv_blocks(
            self._widths[:, None, None],
            self._pages[:, None, None],
            BLOCK_SIZE=(math.ceil(length / PAGE_SIZE) * PAGE_SIZE, page_size),
            mask_mod=visible,
            seq_lengths=(length, slots),
            compute_q_blocks=False,
        )
