"""Attention of some queries to some of their keys, forward and backward.

Queries are `[key head, row, repeat, dim]`, and keys and values `[key head, key, dim]`. The forward pass also gives the
log-sum-exp of the scores. The backward pass takes the output and the log-sum-exp over all the keys, not just these.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from agentrl.models.attention import agree
from agentrl.models.logprobs import probabilities
from agentrl.private_apis.torch import flash_backward, flash_forward

HIDDEN = -1e30
"""Finite, since a row may see none of a tile's keys."""


class TileSum:
    """Joins the outputs of tiles, each weighted by its share of a query's attention."""

    def __init__(self, query: Tensor, value_width: int, sinks: Tensor | None) -> None:
        heads, rows, repeats, _ = query.shape
        # Laid out by row, as the model takes it. A copy would be kept for the backward pass too.
        self.output = query.new_zeros(rows, heads, repeats, value_width, dtype=torch.float32).transpose(0, 1)
        self.totals = self.output.new_full(query.shape[:3], -torch.inf)
        """The log-sum-exp of each query's scores so far."""
        if sinks is not None:
            self.totals[:] = sinks.view(len(query), 1, -1)

    def add(self, rows: slice, output: Tensor, total: Tensor) -> None:
        joined = torch.logaddexp(self.totals[:, rows], total)
        self.output[:, rows].lerp_(output.float(), (total - joined).exp_()[..., None])
        self.totals[:, rows] = joined


@dataclass(frozen=True)
class PlainTiles:
    """By matrix products, on any device and in any type."""

    scale: float
    softcap: float = 0
    wide: bool = False

    def forward(self, query: Tensor, key: Tensor, value: Tensor, hidden: Tensor | None) -> tuple[Tensor, Tensor]:
        scores = _hide(self._scores(query, key), hidden)
        highest = scores.amax(-1, keepdim=True)
        weights = probabilities(scores.sub_(highest))
        total = weights.sum(-1, keepdim=True)
        output = (weights.flatten(1, 2).to(value.dtype) @ value).unflatten(1, query.shape[1:3])
        return output / total, (highest + total.log()).squeeze(-1)

    def backward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        hidden: Tensor | None,
        upstream: Tensor,
        output: Tensor,
        totals: Tensor,
    ) -> tuple[Tensor, ...]:
        scores = self._scores(query, key)
        slopes = 1 - (scores / self.softcap).square_().flatten(1, 2) if self.softcap else None
        weights = probabilities(_hide(scores, hidden).sub_(totals[..., None])).flatten(1, 2)
        mean = (upstream.float() * output).sum(-1, keepdim=True).flatten(1, 2)
        upstream = upstream.flatten(1, 2)
        of_scores = (upstream @ value.mT).float().sub_(mean).mul_(weights)
        of_scores = (of_scores if slopes is None else of_scores.mul_(slopes)).to(query.dtype)
        of_query = (of_scores @ key).mul_(self.scale).view_as(query)
        of_key = (of_scores.mT @ query.flatten(1, 2)).mul_(self.scale)
        return of_query, of_key, weights.to(value.dtype).mT @ upstream

    def _scores(self, query: Tensor, key: Tensor) -> Tensor:
        if self.wide:
            query, key = query.float(), key.float()
        scores = torch.baddbmm(key.new_empty(()), query.flatten(1, 2), key.mT, beta=0, alpha=self.scale).float()
        if self.softcap:
            scores.div_(self.softcap).tanh_().mul_(self.softcap)
        return scores.unflatten(1, query.shape[1:3])


def _hide(scores: Tensor, hidden: Tensor | None) -> Tensor:
    return scores if hidden is None else scores.add_(hidden[:, None], alpha=HIDDEN)


@dataclass(frozen=True)
class FusedTiles:
    """By torch's FlashAttention for CPUs."""

    scale: float

    def forward(self, query: Tensor, key: Tensor, value: Tensor, hidden: Tensor | None) -> tuple[Tensor, Tensor]:
        mask = _additive(hidden, query)
        output, total = flash_forward(query.flatten(1, 2)[None], key[None], value[None], mask, self.scale)
        return output[0].unflatten(1, query.shape[1:3]), total[0].unflatten(1, query.shape[1:3])

    def backward(
        self, query: Tensor, key: Tensor, value: Tensor, hidden: Tensor | None, *by_row: Tensor
    ) -> tuple[Tensor, ...]:
        rows, upstream, output, totals = (part.flatten(1, 2)[None].contiguous() for part in (query, *by_row))
        mask = _additive(hidden, query)
        found = flash_backward(upstream, rows, key[None], value[None], output, totals, mask, self.scale)
        return found[0][0].unflatten(1, query.shape[1:3]), found[1][0], found[2][0]


def _additive(hidden: Tensor | None, query: Tensor) -> Tensor | None:
    """The mask to add to the scores, with a row for each row and repeat of the queries."""
    if hidden is None:
        return None
    return hidden.to(query.dtype).mul_(HIDDEN)[:, None].expand(-1, query.shape[2], -1).flatten(0, 1)


@cache
@torch.no_grad()
def fused_works(device: torch.device, dtype: torch.dtype, key_width: int, value_width: int) -> bool:
    """Whether FlashAttention is right on a small tile, and pays. In bfloat16, plain products are faster."""
    if key_width != value_width or device.type != "cpu" or dtype != torch.float32:
        return False
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, 5, 3), (2, 5, 3), (2, 9), (2, 9)]
    query, upstream, key, value = (torch.randn(*s, key_width, generator=generator).to(device, dtype) for s in shapes)
    plain = PlainTiles(0.1)
    hidden = torch.ones(5, 9, dtype=torch.bool, device=device).triu(2)  # the first row sees none of the tile's keys
    output, totals = plain.forward(query, key, value, hidden)
    inputs = query, key[:, 2:], value[:, 2:], hidden[:, 2:]
    try:
        results = [
            [*kernel.forward(*inputs), *kernel.backward(*inputs, upstream, output.to(dtype), totals)]
            for kernel in (FusedTiles(0.1), plain)
        ]
    except RuntimeError:
        return False
    for result in results:
        result[1] = result[1].exp()  # or that row's HIDDEN would drown the others
    return all(agree(found.to(dtype), expected.to(dtype)) for found, expected in zip(*results, strict=True))
