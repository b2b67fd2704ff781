"""A weight plus a low-rank change, which a model's own code multiplies by as if it were one tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

GROUPED_RANK_STEP = 8
"""Grouped products need rows of a multiple of 16 bytes."""
_DESCRIPTIONS = ("data_ptr", "device", "dim", "dtype", "ndim", "numel", "shape", "size")


@dataclass(frozen=True, eq=False)
class AdaptedWeight:
    """Stands for `base + left @ right`: one matrix, or one for each expert.

    Products never form that sum. In bfloat16 it would round a small change away, and for experts it would copy them
    all in every pass. Any other operation gets the sum, so an unknown model is still right.
    """

    base: Tensor
    left: Tensor
    right: Tensor

    def merged(self, dtype: torch.dtype) -> Tensor:
        return (self.base.float() + self.left.float() @ self.right.float()).to(dtype)

    def product(self, inputs: Tensor) -> Tensor:
        """`inputs @ self`. The change is added inside the product, before the result is rounded."""
        change = inputs @ self.left @ self.right
        if self.base.ndim == 2:
            rows = inputs.reshape(-1, inputs.shape[-1])
            return torch.addmm(change.reshape(-1, change.shape[-1]), rows, self.base).view(change.shape)
        if inputs.ndim == 3 and len(inputs) == len(self.base):
            return torch.baddbmm(change, inputs, self.base)
        return inputs @ self.base + change

    def linear(self, inputs: Tensor, bias: Tensor | None = None) -> Tensor:
        output = self.mT.product(inputs)
        return output if bias is None else output + bias

    @property
    def mT(self) -> Self:
        return type(self)(self.base.mT, self.right.mT, self.left.mT)

    T = mT

    @property
    def requires_grad(self) -> bool:
        return self.left.requires_grad or self.right.requires_grad

    def transpose(self, first: int, second: int) -> Self | Tensor:
        axes = self.base.ndim
        if {first % axes, second % axes} == {axes - 2, axes - 1}:
            return self.mT
        return self.merged(self.base.dtype).transpose(first, second)

    def view(self, *shape: Any) -> Self | Tensor:
        """A matrix whose rows are cut into groups keeps its factors."""
        base = self.base.view(*shape)
        if (self.base.ndim, base.ndim) == (2, 3) and base.shape[-1] == self.base.shape[-1]:
            return type(self)(base, self.left.reshape(*base.shape[:2], -1), self.right.expand(len(base), -1, -1))
        return self.merged(self.base.dtype).view(*shape)

    def __matmul__(self, columns: Tensor) -> Tensor:
        return self.mT.product(columns.mT).mT

    def __getitem__(self, index: Any) -> Self | Tensor:
        if self.base.ndim == 3 and isinstance(index, int | Tensor):
            return type(self)(self.base[index], self.left[index], self.right[index])
        return self.merged(self.base.dtype)[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.base if name in _DESCRIPTIONS else self.merged(self.base.dtype), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = function.__name__
        adapted = [isinstance(each, cls) for each in args]
        if name == "linear" and adapted[:2] == [False, True]:
            return args[1].linear(args[0], *args[2:], **kwargs)
        if "grouped_mm" in name and adapted[:2] == [False, True]:
            return args[1]._grouped_product(args[0], lambda a, b: function(a, b, *args[2:], **kwargs))
        if name in ("bmm", "matmul", "__matmul__") and adapted == [False, True] and not kwargs:
            return args[1].product(args[0])
        if name == "bmm" and adapted == [True, False] and not kwargs:
            return args[0].mT.product(args[1].mT).mT
        if name == "addmm" and adapted == [False, False, True] and not kwargs:
            return args[2].product(args[1]) + args[0]
        return function(*_plain(args), **dict(zip(kwargs, _plain(list(kwargs.values())), strict=True)))

    def _grouped_product(self, inputs: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """In float32: the kernel rounds before it can be given the change, so a second rounding would undo that."""
        padding = -self.left.shape[-1] % GROUPED_RANK_STEP
        left = pad(self.left, (0, padding)).contiguous()
        right = pad(self.right, (0, 0, 0, padding)).contiguous()
        return multiply(inputs, self.base).float() + multiply(multiply(inputs, left), right)


def _plain(value: Any) -> Any:
    if isinstance(value, AdaptedWeight):
        return value.merged(value.base.dtype)
    return [_plain(each) for each in value] if type(value) in (list, tuple) else value
