"""The kernels that only a GPU has, as they are documented, in plain differentiable operations."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, BlockMask, flex_attention
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten

from agentrl.models import flex_kernel, scans
from tests.kernel_stand_ins import fla
from tests.standin.state import CUDA, Place, on_device, put, thread

SMALLEST_HEAD = 16
"""The compiled kernel refuses narrower heads."""


def install(patch: pytest.MonkeyPatch) -> None:
    patch.setattr(torch, "compile", lambda function, **_: plain_flex if function is flex_attention else function)
    patch.setattr(flex_kernel, "flex_attention", plain_flex)
    patch.setattr(scans, "_fla", lambda family, name: partial(_scan, fla(family, name)))
    patch.setattr(scans, "_verdicts", {})


def _scan(scan, *arguments, **options):
    """One of flash-linear-attention's kernels."""
    leaves, structure = tree_flatten((arguments, options))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if not all(map(on_device, tensors)):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")

    def on_tensors(*given: Tensor):
        left = iter(given)
        positional, named = structure.unflatten([next(left) if isinstance(leaf, Tensor) else leaf for leaf in leaves])
        return scan(*positional, **named)

    return _OneKernel.apply(on_tensors, *tensors)


def plain_flex(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod=None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    kernel_options=None,
    return_aux=None,
):
    _check(query, key, value, block_mask, enable_gqa)
    attend = partial(_attend, block_mask, score_mod, scale or query.shape[3] ** -0.5)
    output, totals = _OneKernel.apply(attend, query, key, value)
    return (output, AuxOutput(lse=totals)) if return_aux else output


def _check(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, enable_gqa: bool) -> None:
    if not all(map(on_device, [query, key, value, mask.kv_num_blocks, mask.kv_indices])):
        raise RuntimeError("FlexAttention's tensors must all be on the device")
    if min(query.shape[3], value.shape[3]) < SMALLEST_HEAD:
        raise RuntimeError(f"FlexAttention needs heads of at least {SMALLEST_HEAD}")
    assert query.dtype == key.dtype == value.dtype
    assert enable_gqa or query.shape[1] == key.shape[1]
    assert mask.seq_lengths == (query.shape[2], key.shape[2])
    assert mask.kv_indices.dtype == mask.kv_num_blocks.dtype == torch.int32
    assert mask.q_indices is not None or not (torch.is_grad_enabled() and query.requires_grad)
    first = torch.zeros(1, dtype=torch.long, device=CUDA)
    mask.mask_mod(first, first, first, first)  # whatever it reads must be on the device too


def _attend(mask: BlockMask, score_mod, scale: float, query: Tensor, key: Tensor, value: Tensor):
    """The output and the log-sum-exp, a block of queries at a time."""
    heads = torch.arange(query.shape[1])[:, None, None]
    key_heads = heads[:, 0] // (query.shape[1] // key.shape[1])
    outputs = []
    totals = []
    for row in range(len(query)):
        batch = torch.tensor(row)
        for block, queries in enumerate(torch.arange(query.shape[2]).split(mask.BLOCK_SIZE[0])):
            slots, visible = _visible(mask, row, block, queries)
            keys, values = (part[row % len(part), key_heads, slots].float() for part in (key, value))
            scores = query[row, :, queries].float() @ keys.mT * scale
            if score_mod:
                scores = score_mod(scores, batch, heads, queries[:, None], slots)
            sees_any = visible.any(1, keepdim=True)
            scores = scores.masked_fill(~visible & sees_any, -torch.inf)
            outputs.append(scores.softmax(2) @ values * sees_any)
            totals.append(scores.logsumexp(2).masked_fill(~sees_any[:, 0], -torch.inf))
    output, total = (torch.cat(parts, 1).unflatten(1, (len(query), -1)).transpose(0, 1) for parts in (outputs, totals))
    return output.to(query.dtype).contiguous(), total.contiguous()


def _visible(mask: BlockMask, row: int, block: int, queries: Tensor) -> tuple[Tensor, Tensor]:
    """The keys that these queries read, and `[query, key]`: which see which. In a full block, all do."""

    def listed(counts: Tensor | None, indices: Tensor) -> Tensor:
        if counts is None:
            return torch.arange(0)
        at = row % len(counts), 0, block
        width = mask.BLOCK_SIZE[1]
        slots = (indices[at][: counts[at], None] * width + torch.arange(width)).flatten()
        return slots[slots < mask.seq_lengths[1]]

    masked = listed(mask.kv_num_blocks, mask.kv_indices)
    full = listed(mask.full_kv_num_blocks, mask.full_kv_indices)
    visible = mask.mask_mod(torch.tensor(row), torch.tensor(0), queries[:, None], masked).expand(len(queries), -1)
    seen = visible.any(0)
    return torch.cat([masked[seen], full]), torch.cat([visible[:, seen], visible.new_ones(len(queries), len(full))], 1)


@contextmanager
def _unwatched() -> Iterator[None]:
    thread.in_kernel = True
    try:
        with _disable_current_modes():
            yield
    finally:
        thread.in_kernel = False


class _OneKernel(torch.autograd.Function):
    """To the stand-in, all that a function does is one operation on the device."""

    @staticmethod
    def forward(ctx, function, *inputs: Tensor):
        ctx.function = function
        ctx.save_for_backward(*inputs)
        run = _unwatched()(function)
        with _unwatched():
            results = thread.graph.record(run, inputs, {}) if thread.graph else function(*inputs)
        return tuple(put(each, Place.DEVICE) for each in results)

    @staticmethod
    def backward(ctx, *upstream: Tensor):
        inputs = [each.detach().requires_grad_() for each in ctx.saved_tensors]
        with _unwatched(), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach):
            gradients = torch.autograd.grad(ctx.function(*inputs), inputs, upstream)
        return None, *(put(each, Place.DEVICE) for each in gradients)
