"""Tree attention in one fused kernel, FlexAttention, for a GPU. It takes windows, soft caps and sinks.

Queries are `[row, head, dim]`. Keys and values are `[key, head, dim]`: the end of the path to a piece, and then the
piece's own rows. One compiled kernel serves every length, window and shape of tree.
"""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from agentrl.models.attention import agree, apart_from_checkpoints, masked_attention
from agentrl.models.hardware import upload
from agentrl.models.sight import Sight

FLEX_DEVICES = {"cuda"}
"""On a CPU, FlexAttention has no backward pass."""
BLOCK = 128
"""FlexAttention's own size of block."""
FEWEST_ROWS = 2 * BLOCK
"""Smaller pieces are padded, since torch would compile other kernels for a single block."""
SMALLEST_HEAD = 16
MOST_KERNELS = 256
"""Each shape of head takes a few. torch would stop at eight."""
TRIALS = ((0, 300), (260, 400))
"""The tokens before a piece, and its rows. Every size differs, so torch compiles the second for all sizes."""


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Uncompiled, FlexAttention would keep the score of every pair of query and key."""
    whole = torch.compile(function, fullgraph=True)
    return torch.compiler.config.patch(recompile_limit=MOST_KERNELS)(whole)  # type: ignore[attr-defined]


@cache
def capped(cap: float) -> Callable[..., Tensor] | None:
    """The `score_mod` of a soft cap."""
    return (lambda score, *_: torch.tanh(score / cap) * cap) if cap else None


class FlexPiece:
    """Attention for one piece, in the layers that have one window."""

    def __init__(self, sight: Sight) -> None:
        self.rows = max(len(sight.depths), FEWEST_ROWS)
        self.first = max(0, sight.start - sight.window + 1) if sight.window else 0
        """The depth of the first key that some row sees."""
        self.mask = _block_mask(sight, self.first, self.rows)

    def padded(self, rows: Tensor) -> Tensor:
        missing = self.rows - len(rows)
        return pad(rows, (0, 0, 0, 0, 0, missing)) if missing else rows.contiguous()

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float = 0, s_aux: Any = None
    ) -> Tensor:
        """The piece's own keys and values must be `padded`."""
        output, totals = compiled(_attend)(self.padded(query), key, value, self.mask, scale, capped(softcap))
        if self.rows > len(query):
            output = output[: len(query)]
        if s_aux is None:
            return output
        share = torch.sigmoid(totals[: len(query)] - s_aux)  # sinks take the rest of each head's attention
        return (output * share[..., None]).to(query.dtype)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float, score_mod: Any
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp of the scores."""
    query, key, value = (part.transpose(0, 1)[None] for part in (query, key, value))
    result: Any = flex_attention(
        query, key, value, score_mod, mask, scale, enable_gqa=True, return_aux=AuxRequest(lse=True)
    )
    return result[0].squeeze(0).transpose(0, 1), result[1].lse.squeeze(0).transpose(0, 1)


def _sees(row: Any, reach: Any, horizon: Any, lowest: Any, key: Any, end: Any, depth: Any) -> Any:
    """Whether a row sees a key: on the path to it, or in a twig above it, and within its window."""
    return ((key < reach) | ((key < horizon) & (row < end))) & (depth >= lowest)


def _block_mask(sight: Sight, first: int, rows: int) -> BlockMask:
    """The blocks are listed on the host, from the extremes in each. No pair of tokens is looked at."""
    earlier = sight.start - first
    keys = earlier + rows
    reach = _whole_blocks(sight.reach - first, rows, "constant")
    horizon = _whole_blocks(sight.horizon + earlier, rows, "constant")
    if sight.read is not None:  # only whole blocks are left out, since one with a mask is slower than a full one
        attends = _whole_blocks(sight.read, rows, "constant").reshape(-1, BLOCK).any(1).repeat(BLOCK)
        reach *= attends
        horizon *= attends
    lowest = _whole_blocks(sight.depths - sight.window + 1 if sight.window else 0 * sight.depths, rows, "edge")
    ends = _whole_blocks(np.concatenate([np.zeros(earlier), sight.ends]), keys, "constant")
    depths = _whole_blocks(np.concatenate([np.arange(first, sight.start), sight.depths]), keys, "edge")

    def blocks(most: Any, least: Any) -> np.ndarray:
        """`[row block, key block]`, at the best case of each, or with the two swapped at the worst."""

        def of(extreme: Any, values: np.ndarray) -> np.ndarray:
            return extreme(values.reshape(-1, BLOCK), axis=1)

        by_row = of(least, np.arange(len(reach))), of(most, reach), of(most, horizon), of(least, lowest)
        by_key = of(least, np.arange(len(ends))), of(most, ends), of(most, depths)
        return _sees(*(each[:, None] for each in by_row), *by_key)  # type: ignore[call-arg]

    def on_device(values: np.ndarray) -> Tensor:
        return upload(values.astype(np.int32), sight.device)

    def listed(chosen: np.ndarray) -> tuple[Tensor, Tensor]:
        return on_device(chosen.sum(1)[None, None]), on_device(np.argsort(~chosen, kind="stable")[None, None])

    unmasked = blocks(np.min, np.max)
    masked = blocks(np.max, np.min) & ~unmasked
    visible = _mask_mod(*map(on_device, (reach, horizon, lowest, ends, depths)))
    return BlockMask.from_kv_blocks(*listed(masked), *listed(unmasked), BLOCK, visible, seq_lengths=(rows, keys))


def _mask_mod(reach: Tensor, horizon: Tensor, lowest: Tensor, ends: Tensor, depths: Tensor) -> Callable[..., Tensor]:
    return lambda _, __, row, key: _sees(row, reach[row], horizon[row], lowest[row], key, ends[key], depths[key])


def _whole_blocks(values: np.ndarray, length: int, mode: Any) -> np.ndarray:
    """A row that is padded with zeros sees nothing, and nobody sees such a key."""
    return np.pad(values, (0, length + -length % BLOCK - len(values)), mode)


def flex_suits(query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float = 0, s_aux: Any = None) -> bool:
    """Whether FlexAttention compiles for such a layer, and is right. Each kind of layer is tried once."""
    if query.device.type not in FLEX_DEVICES or min(key.shape[2], value.shape[2]) < SMALLEST_HEAD:
        return False
    shapes = tuple(part.shape[1:] for part in (query, key, value))
    return flex_works(query.device, query.dtype, shapes, scale, softcap, s_aux is not None)


@cache
def flex_works(
    device: torch.device, dtype: torch.dtype, shapes: tuple[torch.Size, ...], scale: float, softcap: float, sinks: bool
) -> bool:
    try:
        with apart_from_checkpoints():
            exact = all(_is_exact(*sizes, device, dtype, shapes, scale, softcap, sinks) for sizes in TRIALS)
        problem = None if exact else "its results differ"
    except RuntimeError as error:  # as all of the compiler's errors are
        problem = f"{error!s:.300}"
    if problem:
        warnings.warn(f"training is slower, since it cannot use FlexAttention: {problem}", stacklevel=1)
    return problem is None


def _is_exact(
    earlier: int,
    rows: int,
    device: torch.device,
    dtype: torch.dtype,
    shapes: tuple[torch.Size, ...],
    scale: float,
    softcap: float,
    sinks: bool,
) -> bool:
    """Whether it gives the plain outputs and gradients, for two twigs of equal length after some earlier tokens.

    Nobody reads the second block of rows.
    """
    half = rows // 2
    index = np.arange(rows)
    twig = index // half
    read = index // BLOCK != 1
    sight = Sight(
        stem=0,
        depths=earlier + index % half,
        reach=np.full(rows, earlier),
        horizon=index + 1,
        ends=(twig + 1) * half,
        device=device,
        read=read,
    )
    visible = np.hstack([np.ones((rows, earlier), bool), (twig == twig[:, None]) & (index <= index[:, None])])
    generator = torch.Generator().manual_seed(0)
    sizes = [(rows, *shapes[0]), (earlier + rows, *shapes[1]), (earlier + rows, *shapes[2]), shapes[0][:1]]
    inputs = [torch.randn(size, generator=generator).to(device, dtype).requires_grad_() for size in sizes[: 3 + sinks]]
    how: dict[str, Any] = {"scale": scale, "softcap": softcap, "s_aux": inputs[3] if sinks else None}
    query, key, value = inputs[:3]
    found = FlexPiece(sight)(query, key, value, **how)
    expected = masked_attention(query, key, value, torch.from_numpy(~visible).to(device), wide=True, **how)
    expected = expected * torch.from_numpy(read).to(device)[:, None, None]
    results = [[output, *torch.autograd.grad(output.square().sum(), inputs)] for output in (found, expected)]
    if earlier:
        with torch.no_grad():  # that is another kernel
            results[0].append(FlexPiece(sight)(query.detach(), key.detach(), value.detach(), **how))
        results[1].append(expected)
    return all(agree(*pair) for pair in zip(*results, strict=True))
