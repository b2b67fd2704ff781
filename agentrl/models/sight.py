"""What each row of a piece of a tree sees, and the tiles of queries and keys that cover it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from agentrl.models.hardware import upload

LONGEST_GATHER = 2048
"""On a CPU, longer paths attend in tiles of a fixed size. Gathering ever longer ones would fragment the heap."""
TILE = {"cpu": 256, "cuda": 1024}
"""The queries in a tile. It has twice as many keys."""
FUSED_KEYS = 16
"""A fused kernel keeps no scores, so it takes this many times more keys than a tile has queries."""
FEWEST_SKIPPED = 32
"""Fewer unread rows attend all the same, since small tiles are slow."""


class Tile(NamedTuple):
    rows: slice
    keys: slice | Tensor
    """Depths on the stack, or a list of rows of the piece."""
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
    read: np.ndarray | None = None
    """If set, whether each row's output is read. The others need not attend."""

    @property
    def start(self) -> int:
        """How many tokens come before the piece."""
        return int(self.depths[0])

    @cached_property
    def _on_device(self) -> Tensor:
        return upload(np.stack([self.depths, self.reach, self.horizon, self.ends]), self.device)

    def hidden(self, tile: Tile) -> Tensor | None:
        """`[row, key]`: what a row must not see."""
        if not tile.masked:
            return None
        depths, reach, horizon, ends = self._on_device
        if isinstance(tile.keys, slice):
            key_depths = torch.arange(tile.keys.start, tile.keys.stop, device=self.device)
            hidden = key_depths >= reach[tile.rows, None]
        else:
            key_depths = depths[tile.keys]
            rows = torch.arange(tile.rows.start, tile.rows.stop, device=self.device)
            hidden = (tile.keys >= horizon[tile.rows, None]) | (rows[:, None] >= ends[tile.keys])
        return hidden | (key_depths <= depths[tile.rows, None] - self.window) if self.window else hidden

    def tiles(self, fused: bool) -> Iterator[Tile]:
        size = TILE.get(self.device.type, TILE["cuda"])
        stretches = self._attending()
        window = self.window or int(self.depths.max()) + 1
        widest = size * (FUSED_KEYS if fused else 2)
        # Without a window, all rows see the start of the stack, and a fused kernel takes them together.
        common = int(self.reach.min()) if fused and not self.window else 0
        yield from (Tile(slice(*rows), keys, False) for rows in stretches for keys in _slices(0, common, widest))
        stems = [rows for start, stop in stretches for rows in _slices(start, min(stop, self.stem), size)]
        twigs = [rows for start, stop in stretches for rows in self._branches(max(start, self.stem), stop, size)]
        for rows in stems + twigs:
            first = max(common, int(self.depths[rows].min()) - window + 1)
            last = int(self.reach[rows].max())
            open_from = min(last, max(first, int(self.depths[rows].max()) - window + 1))
            open_to = max(open_from, int(self.reach[rows].min()))
            yield from (Tile(rows, keys, False) for keys in _slices(open_from, open_to, widest))
            for start, stop in ((first, open_from), (open_to, last)):
                yield from (Tile(rows, keys, True) for keys in _slices(start, stop, 2 * size))
            if rows.start >= self.stem:
                yield from self._own_tiles(rows, window, 2 * size)

    def _attending(self) -> list[tuple[int, int]]:
        """The start and stop of each stretch of rows that attend."""
        if self.read is None:
            return [(0, len(self.depths))]
        rows = np.flatnonzero(self.read)
        stretches = np.split(rows, np.flatnonzero(np.diff(rows) > FEWEST_SKIPPED) + 1)
        return [(int(stretch[0]), int(stretch[-1]) + 1) for stretch in stretches]

    def _branches(self, start: int, stop: int, size: int) -> Iterator[slice]:
        """Cut twigs' rows into tiles, where another branch begins if possible: two branches hide each other's keys."""
        while start < stop:
            end = min(start + size, stop)
            least = start + max(1, size // 4)
            forks = np.flatnonzero(np.diff(self.depths[least - 1 : end]) != 1)
            end = least + int(forks[0]) if len(forks) else end
            yield slice(start, end)
            start = end

    def _own_tiles(self, rows: slice, window: int, width: int) -> Iterator[Tile]:
        """The keys are the rows' ancestors in the piece, and the rows themselves."""
        depths = self.depths[rows]
        earlier = slice(self.stem, rows.start)
        seen = (self.ends[earlier] > rows.start) & (self.depths[earlier] > depths.min() - window)
        wanted = np.concatenate([self.stem + np.flatnonzero(seen), np.arange(rows.start, self.horizon[rows].max())])
        for keys in (wanted[part] for part in _slices(0, len(wanted), width)):
            are_above_all = keys[-1] < rows.start and self.ends[keys].min() >= rows.stop
            are_in_window = self.depths[keys].min() > depths.max() - window
            yield Tile(rows, upload(keys, self.device), not (are_above_all and are_in_window))


def _slices(start: int, stop: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, int(stop))) for first in range(start, stop, size)]
