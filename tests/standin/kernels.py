"""The kernels of `tests/kernel_stand_ins.py` on the stand-in device, with the checks that the real ones make."""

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
from tests.kernel_stand_ins import attend, fla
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
    kernel = partial(attend, block_mask, score_mod, scale or query.shape[3] ** -0.5)
    output, totals = _OneKernel.apply(kernel, query, key, value)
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
