"""Adding up the gradients of many passes in float32."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear

TOKENS_AT_ONCE = 4096
"""How many of the vocabulary's tokens have their gradient in one temporary."""


class GradientSum:
    """A parameter's sum, kept as the `grad` of `holder`. That is None until a pass reaches the parameter."""

    def __init__(self, holder: Tensor) -> None:
        self._holder = holder
        self._room = holder.new_empty(holder.shape) if holder.is_cpu else None
        """Every step uses it again. New sums would land among a pass's activations, and split the heap."""

    def tensor(self) -> Tensor:
        """The sum so far, to add to in place."""
        holder = self._holder
        if holder.grad is None:
            holder.grad = holder.new_zeros(holder.shape) if self._room is None else self._room.zero_()
        return holder.grad

    def take(self, parameter: Tensor) -> None:
        """The parameter's hook, which frees each working gradient as soon as it exists."""
        gradient = parameter.grad
        parameter.grad = None
        if gradient is None:  # it went straight to the sum
            return
        if self._holder.grad is None:
            self._holder.grad = gradient.float() if self._room is None else self._room.copy_(gradient)
        elif gradient.is_cpu and gradient.dtype != torch.float32 and gradient.ndim > 1:
            # Adding converts to a temporary, which should fit the cache.
            for rows, part in zip(self.tensor().split(512), gradient.split(512), strict=True):
                rows.add_(part)
        else:
            self.tensor().add_(gradient)


def sum_vocabulary_in_place(model: Any, totals: Mapping[Tensor, GradientSum]) -> None:
    """Have the embeddings and the output projection add straight to their sums. `totals` is by parameter.

    They are a model's largest matrices, and autograd would make up to three more of their size in every pass.
    """
    table = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if type(table) is torch.nn.Embedding and table.weight in totals:
        table.forward = partial(_embed, table, totals[table.weight])  # type: ignore[method-assign]
    if type(head) is torch.nn.Linear and head.weight in totals:
        head.forward = partial(_project, head, totals[head.weight])  # type: ignore[method-assign]


def _embed(table: torch.nn.Embedding, total: GradientSum, ids: Tensor) -> Tensor:
    return _Embed.apply(ids, table.weight, table.padding_idx, total)


def _project(head: torch.nn.Linear, total: GradientSum, hidden: Tensor) -> Tensor:
    return _Project.apply(hidden, head.weight, head.bias, total)


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None, total: GradientSum) -> Tensor:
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
        ctx.total.tensor().index_add_(0, ids, rows)
        return None, None, None, None


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, total: GradientSum) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.total = total
        return linear(hidden, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        rows = hidden.flatten(0, -2)
        of_logits = gradients[0].flatten(0, -2)
        sums = ctx.total.tensor().split(TOKENS_AT_ONCE)
        for own, part in zip(sums, of_logits.split(TOKENS_AT_ONCE, 1), strict=True):
            own.add_(part.T @ rows)
        of_bias = of_logits.sum(0) if ctx.needs_input_grad[2] else None
        return (of_logits @ weight).view_as(hidden), None, of_bias, None
