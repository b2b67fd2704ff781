"""Adding up the gradients of many passes in float32. A parameter's sum is the `grad` of another tensor, its `total`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear

TOKENS_AT_ONCE = 4096
"""How many of the vocabulary's tokens have their gradient in one temporary."""


def move_gradient(total: Tensor, parameter: Tensor) -> None:
    """A parameter's hook, which frees each working gradient as soon as it exists."""
    gradient = parameter.grad
    parameter.grad = None
    if gradient is None:  # it went straight to the sum
        return
    if total.grad is None:
        total.grad = gradient.float()
    elif gradient.is_cpu and gradient.dtype != torch.float32 and gradient.ndim > 1:
        # Adding converts to a temporary, which should fit the cache.
        for rows, part in zip(total.grad.split(512), gradient.split(512), strict=True):
            rows.add_(part)
    else:
        total.grad.add_(gradient)


def sum_vocabulary_in_place(model: Any, totals: Mapping[Tensor, Tensor]) -> None:
    """Have the embeddings and the output projection add straight to their sums. `totals` is by parameter.

    They are a model's largest matrices, and autograd would make up to three more of their size in every pass.
    """
    table = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if type(table) is torch.nn.Embedding and table.weight in totals:
        table.forward = partial(_embed, table, totals[table.weight])  # type: ignore[method-assign]
    if type(head) is torch.nn.Linear and head.weight in totals:
        head.forward = partial(_project, head, totals[head.weight])  # type: ignore[method-assign]


def _embed(table: torch.nn.Embedding, total: Tensor, ids: Tensor) -> Tensor:
    return _Embed.apply(ids, table.weight, table.padding_idx, total)


def _project(head: torch.nn.Linear, total: Tensor, hidden: Tensor) -> Tensor:
    return _Project.apply(hidden, head.weight, head.bias, total)


def _sum_of(total: Tensor) -> Tensor:
    if total.grad is None:
        total.grad = total.new_zeros(total.shape)
    return total.grad


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None, total: Tensor) -> Tensor:
        ctx.save_for_backward(ids.flatten())
        ctx.padding = padding
        ctx.total = total
        return embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        [ids] = ctx.saved_tensors
        rows = gradients[0].flatten(0, -2).float()
        if ctx.padding is not None:
            rows = rows.masked_fill((ids == ctx.padding)[:, None], 0)
        _sum_of(ctx.total).index_add_(0, ids, rows)
        return None, None, None, None


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, total: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.total = total
        return linear(hidden, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        rows = hidden.flatten(0, -2)
        of_logits = gradients[0].flatten(0, -2)
        sums = _sum_of(ctx.total).split(TOKENS_AT_ONCE)
        for own, part in zip(sums, of_logits.split(TOKENS_AT_ONCE, 1), strict=True):
            own.add_(part.T @ rows)
        of_bias = of_logits.sum(0) if ctx.needs_input_grad[2] else None
        return (of_logits @ weight).view_as(hidden), None, of_bias, None
