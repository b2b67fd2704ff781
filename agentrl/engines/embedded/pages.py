"""The memory that holds keys and values, and the tables that tell attention which pages to read."""

import math
import mmap
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from agentrl.engines.embedded.decoding import Decoding
from agentrl.engines.embedded.prefix_cache import Path
from agentrl.models.attention import Kernel
from agentrl.models.tree import Span

FIRST_SLOTS = 4096


@dataclass(frozen=True)
class PathPiece:
    """The tokens of a path that one pass computes."""

    sequence: Decoding
    path: Path
    start: int
    end: int

    def __len__(self) -> int:
        return self.end - self.start

    @property
    def is_decoding(self) -> bool:
        """Whether it is one token of text that follows others."""
        in_image = any(placed.start <= self.start < placed.end for placed in self.sequence.request.images)
        return len(self) == 1 and self.start > 0 and not in_image

    @property
    def slots(self) -> np.ndarray:
        return self.path.slots[self.start : self.end]

    @property
    def source(self) -> int:
        """The slot before its first token."""
        return int(self.path.slots[self.start - 1])

    @property
    def last(self) -> int:
        return int(self.path.slots[self.end - 1])

    def span(self) -> Span:
        return self.sequence.span(self.path.slots[: self.end], self.start)

    def columns(self, window: int | None) -> np.ndarray:
        """The part of the path's table that these tokens can see."""
        depths = self.path.table[2]
        first = depths.searchsorted(max(0, self.start + 1 - window), "right") - 1 if window else 0
        last = len(depths) if self.end == len(self.path) else depths.searchsorted(self.end)
        return self.path.table[:, first:last]


class PageTable(NamedTuple):
    """A row for each piece. Padding is all zeros: no tokens, on the scratch page."""

    pages: Tensor
    counts: Tensor
    """`[row, column]`, like `pages`: how many of the page's tokens are on the row's path."""
    depths: Tensor
    """Of each page's first token."""
    starts: Tensor
    """`[row]`: the depth of the first query."""

    @classmethod
    def of(cls, pieces: Sequence[PathPiece], window: int | None) -> Self:
        parts = [piece.columns(window) for piece in pieces]
        table = np.zeros((3, len(parts), max(part.shape[1] for part in parts)), np.int32)
        for row, part in enumerate(parts):
            table[:, row, : part.shape[1]] = part
        pages, counts, depths = torch.from_numpy(table)
        return cls(pages, counts, depths, torch.tensor([piece.start for piece in pieces], dtype=torch.int32))

    def to(self, device: torch.device) -> "PageTable":
        return PageTable(*(part.to(device, non_blocking=True) for part in self))


def side_by_side(parts: Sequence[tuple[Kernel, int]]) -> Kernel:
    """One kernel from several, each of which takes the next so many queries."""
    kernels, counts = zip(*parts, strict=True)

    def attend(query: Tensor, *cached: Any, **how: Any) -> Tensor:
        queries = zip(kernels, query.split(list(counts)), strict=True)
        return torch.cat([kernel(own, *cached, **how) for kernel, own in queries])

    return attend if len(parts) > 1 else kernels[0]


class PageStore(ABC):
    """Every layer's keys and values, a page to a row. A subclass lays a page out as its kernel reads it."""

    def __init__(self, pages: int, page_size: int, device: torch.device) -> None:
        """It grows to at most `pages`, and the scratch page."""
        self.page_size = page_size
        self.device = device
        self.resize(pages)

    def resize(self, pages: int) -> None:
        """Free all memory, and set how far it may grow again."""
        self.layers: list[list[Tensor]] = []
        self.allocated = 0
        self._most = pages + 1
        self.clear()

    def take_over(self, other: "PageStore") -> None:
        """Go on with the memory of a store whose pages have the same layout."""
        self.layers = other.layers
        self.allocated = other.allocated
        self._zeroed: int = other._zeroed

    def clear(self) -> None:
        self._zeroed = 0

    @property
    def bytes_per_slot(self) -> int:
        return sum(part[0].nbytes for layer in self.layers for part in layer) // self.page_size

    def reserve(self, highest_page: int) -> None:
        """Allocate memory for the pages that have come into use."""
        step = FIRST_SLOTS // self.page_size
        if highest_page >= self.allocated:
            doubled = min(self._most, max(step, 2 * highest_page + 1))
            self.allocated = self._most if self.device.type == "cpu" else doubled
            for layer in self.layers:
                for place, part in enumerate(layer):
                    layer[place] = part.new_empty(self.allocated, *part.shape[1:])
                    layer[place][: self._zeroed] = part[: self._zeroed]
        if highest_page >= self._zeroed:
            # A kernel multiplies a page's unused slots by zero, so they must be finite.
            fresh = slice(self._zeroed, min(self.allocated, highest_page + 1 + step))
            for layer in self.layers:
                for part in layer:
                    part[fresh].zero_()
            self._zeroed = fresh.stop

    def attention(self, decoding: Sequence[PathPiece], prompts: Sequence[PathPiece], window: int | None) -> Kernel:
        """The kernel for a row of these pieces: first those of one token, then the others."""
        parts = [(self._decoding_kernel(decoding, window), len(decoding))] if decoding else []
        if prompts:
            parts.append((self._prompt_kernel(prompts, window), sum(map(len, prompts))))
        return side_by_side(parts)

    def _layer(self, layer: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """A layer's tensors are made at its first write, which shows their shapes."""
        if layer == len(self.layers):
            shapes = self._page_shapes(key.shape[1], key.shape[2], value.shape[2])
            self.layers.append([_zeros((self.allocated, *shape), value) for shape in shapes])
        return self.layers[layer]

    @abstractmethod
    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Any, Any]:
        """Store `[token, head, dim]` at `slots`. Returns all keys and values, each of which can be indexed by slots."""

    @abstractmethod
    def _page_shapes(self, heads: int, key_dim: int, value_dim: int) -> list[tuple[int, ...]]: ...

    @abstractmethod
    def _decoding_kernel(self, pieces: Sequence[PathPiece], window: int | None) -> Kernel: ...

    @abstractmethod
    def _prompt_kernel(self, pieces: Sequence[PathPiece], window: int | None) -> Kernel: ...


def _zeros(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """On a CPU they take memory only where they are written. So a whole cache is made at once, and never copied."""
    if not like.is_cpu or not math.prod(shape):
        return like.new_zeros(shape)
    mapping = mmap.mmap(-1, math.prod(shape) * like.itemsize, flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        with suppress(OSError):  # a kernel without huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(mapping, dtype=like.dtype).view(shape)
