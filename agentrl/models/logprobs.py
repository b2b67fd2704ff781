"""From logits to the policy's distribution. The sampler and the trainer both come through here."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

CHUNK_ELEMENTS = 2**22


def log_distribution(logits: Tensor, temperatures: Tensor, banned_ids: Sequence[int]) -> Tensor:
    """`[row, vocabulary]` in float32, at each row's temperature."""
    scaled = logits / temperatures[:, None]
    if banned_ids:
        scaled[:, list(banned_ids)] = -torch.inf
    return scaled.log_softmax(-1)


def target_logprobs(
    logits: Tensor, temperatures: Tensor, banned_ids: Sequence[int], rows: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """The logprob of each (row, target) pair, and that row's entropy. `rows` is sorted, and may repeat.

    Only a chunk of the distribution exists at a time, and the backward pass overwrites `logits` with their gradient.
    """
    return _TargetLogprobs.apply(logits, temperatures, banned_ids, rows, targets)


def _chunks(logits: Tensor, rows: Tensor) -> list[tuple[slice, slice]]:
    """Ranges of rows, each with the range of pairs that read them."""
    size = max(1, CHUNK_ELEMENTS * (16 if logits.is_cuda else 1) // logits.shape[1])
    edges = list(range(0, len(logits) + size, size))
    pairs = torch.searchsorted(rows, rows.new_tensor(edges)).tolist()
    return [(slice(*edges[i : i + 2]), slice(*pairs[i : i + 2])) for i in range(len(edges) - 1)]


class _TargetLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, temperatures: Tensor, banned_ids: Sequence[int], rows: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        logprobs, entropy = temperatures.new_empty(len(rows)), torch.empty_like(temperatures)
        for chunk, pairs in _chunks(logits, rows):
            distribution = log_distribution(logits[chunk], temperatures[chunk], banned_ids)
            logprobs[pairs] = distribution[rows[pairs] - chunk.start, targets[pairs]]
            entropy[chunk] = -distribution.exp().mul_(distribution).nansum(-1)
        ctx.save_for_backward(logits, temperatures, rows, targets)
        ctx.banned_ids = banned_ids
        entropy = entropy[rows]
        ctx.mark_non_differentiable(entropy)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        logits, temperatures, rows, targets = ctx.saved_tensors
        weights = gradients[0] / temperatures[rows]
        row_weights = torch.zeros_like(temperatures).index_add_(0, rows, weights)
        for chunk, pairs in _chunks(logits, rows):
            gradient = log_distribution(logits[chunk], temperatures[chunk], ctx.banned_ids).exp_()
            gradient *= -row_weights[chunk, None]
            logits[chunk] = gradient.index_put_((rows[pairs] - chunk.start, targets[pairs]), weights[pairs], True)
        return logits.detach(), None, None, None, None
