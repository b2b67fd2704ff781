"""From logits to the policy's distribution. The sampler and the trainer both come through here."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from agentrl.models.allowed import bitmap_of
from agentrl.models.hardware import upload

CHUNK_ELEMENTS = 2**19
"""Small enough for a CPU's cache."""


def log_distribution(
    logits: Tensor, temperatures: Tensor, banned_ids: Sequence[int], allowed: Sequence[bytes] = ()
) -> Tensor:
    """`[row, vocabulary]` in float32, at each row's temperature and over its `allowed` tokens."""
    if any(allowed):
        scaled = _penalties(allowed, logits.shape[1], logits.device).addcdiv_(logits, temperatures[:, None])
    else:
        scaled = logits.to(torch.float32, copy=True).div_(temperatures[:, None])
    if banned_ids:
        scaled.index_fill_(1, upload(banned_ids, logits.device), -torch.inf)
    return scaled.log_softmax(-1)


def _penalties(allowed: Sequence[bytes], vocabulary: int, device: torch.device) -> Tensor:
    """0 for each allowed token, and minus infinity for the others. Only bitmaps travel to the device."""
    bitmaps = upload(np.stack([bitmap_of(each, vocabulary) for each in allowed]), device)
    eights = _penalties_by_byte(device).index_select(0, bitmaps.flatten().int())
    return eights.view(len(allowed), -1)[:, :vocabulary]


@cache
def _penalties_by_byte(device: torch.device) -> Tensor:
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return torch.from_numpy(np.where(bits, 0, -np.inf).astype(np.float32)).to(device)


def probabilities(logprobs: Tensor) -> Tensor:
    """`logprobs.exp()`, by way of `exp2`, which is four times as fast on some CPUs."""
    return (logprobs * math.log2(math.e)).exp2_()


def target_logprobs(
    logits: Tensor,
    temperatures: Tensor,
    banned_ids: Sequence[int],
    rows: Tensor,
    targets: Tensor,
    allowed: Sequence[bytes] = (),
) -> tuple[Tensor, Tensor]:
    """The logprob of each (row, target) pair, and that row's entropy. `rows` is on the host, sorted, and may repeat.

    Only a chunk of the distribution exists in float32 at a time. If `logits` need a gradient, they are overwritten: now
    with the probabilities, and in the backward pass with that gradient.
    """
    return _TargetLogprobs.apply(logits, temperatures, banned_ids, rows, targets, allowed)


def projected_logprobs(
    project: Callable[[Tensor], Tensor],
    at_once: int,
    hidden: Tensor,
    temperatures: Tensor,
    banned_ids: Sequence[int],
    rows: Tensor,
    targets: Tensor,
    allowed: Sequence[bytes] = (),
) -> tuple[Tensor, Tensor]:
    """The same for logits too many to keep. They are made `at_once` rows at a time, and again in the backward pass."""

    def part(states: Tensor, chunk: slice, pairs: slice) -> tuple[Tensor, Tensor]:
        own = rows[pairs] - chunk.start
        return target_logprobs(project(states), temperatures[chunk], banned_ids, own, targets[pairs], allowed[chunk])

    chunks = zip(hidden.split(at_once), _ranges(len(hidden), at_once, rows), strict=True)
    logprobs, entropy = zip(*(checkpoint(part, x, *ranges, use_reentrant=False) for x, ranges in chunks), strict=True)
    return torch.cat(logprobs), torch.cat(entropy)


def chunk_elements(device: str) -> int:
    """How much of the distribution exists at a time, on that kind of device."""
    return CHUNK_ELEMENTS * (1 if device == "cpu" else 128)


def _chunks(logits: Tensor, rows: Tensor) -> list[tuple[slice, slice]]:
    return _ranges(len(logits), max(1, chunk_elements(logits.device.type) // logits.shape[1]), rows)


def _ranges(count: int, size: int, rows: Tensor) -> list[tuple[slice, slice]]:
    """Ranges of rows, each with the range of pairs that read them."""
    edges = list(range(0, count + size, size))
    pairs = torch.searchsorted(rows, rows.new_tensor(edges)).tolist()
    return [(slice(*edges[i : i + 2]), slice(*pairs[i : i + 2])) for i in range(len(edges) - 1)]


class _TargetLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        temperatures: Tensor,
        banned_ids: Sequence[int],
        rows: Tensor,
        targets: Tensor,
        allowed: Sequence[bytes],
    ) -> tuple[Tensor, Tensor]:
        chunks = _chunks(logits, rows)
        logits = logits.detach()
        rows = upload(rows, logits.device)
        logprobs = temperatures.new_empty(len(rows))
        entropy = torch.empty_like(temperatures)
        for chunk, pairs in chunks:
            distribution = log_distribution(logits[chunk], temperatures[chunk], banned_ids, allowed[chunk])
            logprobs[pairs] = distribution[rows[pairs] - chunk.start, targets[pairs]]
            chances = probabilities(distribution)
            if ctx.needs_input_grad[0]:
                logits[chunk] = chances
            entropy[chunk] = -chances.mul_(distribution).nansum(-1)
        ctx.save_for_backward(logits, logprobs, temperatures, rows, targets)
        entropy = entropy[rows]
        ctx.mark_non_differentiable(entropy)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        chances, logprobs, temperatures, rows, targets = ctx.saved_tensors
        weights = gradients[0] / temperatures[rows]
        row_weights = torch.zeros_like(temperatures).index_add_(0, rows, weights)
        gradient = chances.detach().mul_(-row_weights[:, None].to(chances.dtype))
        # At a likely target the two terms nearly cancel, so these are worked out in float32.
        of_targets = _sums_by_key(rows * chances.shape[1] + targets, weights) - row_weights[rows] * logprobs.exp()
        gradient[rows, targets] = of_targets.to(chances.dtype)
        return gradient, None, None, None, None, None


def _sums_by_key(keys: Tensor, values: Tensor) -> Tensor:
    """For each value, the sum of all that have its key. `unique` would make the host wait for a GPU."""
    groups = torch.searchsorted(keys.sort().values, keys)
    return torch.zeros_like(values).index_add_(0, groups, values)[groups]
