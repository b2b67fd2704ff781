"""Attention for a prompt's piece that is far down its path. Its memory does not grow with the path."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from agentrl.engines.embedded.pages import PathPiece
from agentrl.models.hardware import upload
from agentrl.models.sight import Sight
from agentrl.models.tile_kernels import FusedTiles, PlainTiles, TileSum, fused_works


class TiledPiece:
    """Copies a tile's keys and values out of the cache, and attends to them as the trainer does."""

    def __init__(self, piece: PathPiece, window: int | None, device: torch.device) -> None:
        depths = np.arange(piece.start, piece.end)
        rows = np.arange(len(piece))
        self._sight = Sight(
            stem=len(piece), depths=depths, reach=depths + 1, horizon=rows + 1, ends=rows, device=device, window=window
        )
        self._slots = upload(piece.path.slots[: piece.end], device)

    def __call__(self, query: Tensor, keys: Any, values: Any, scale: float, **extras: Any) -> Tensor:
        key, value = keys[self._slots[:1]], values[self._slots[:1]]
        plain = PlainTiles(scale, extras.get("softcap", 0), extras.get("wide", False))
        fused = not plain.softcap and fused_works(query.device, query.dtype, key.shape[2], value.shape[2])
        query = query.unflatten(1, (key.shape[1], -1)).transpose(0, 1).contiguous()
        result = TileSum(query, value.shape[2], extras.get("s_aux"))
        for tile in self._sight.tiles(fused):
            key, value = (part[self._slots[tile.keys]].transpose(0, 1).contiguous() for part in (keys, values))
            kernel = FusedTiles(scale) if fused and not tile.masked else plain
            result.add(tile.rows, *kernel.forward(query[:, tile.rows], key, value, self._sight.hidden(tile)))
        return result.output.to(query.dtype).transpose(0, 1).flatten(1, 2)
