"""Tensors that outlive many passes.

On a CPU they are kept out of the heap. There, each would split one of the large blocks that passes reuse, so the heap
would grow by such a block in every few passes.
"""

import math
import mmap
from typing import NamedTuple, Self

import torch
from torch import Tensor

LEAST_MAPPED_BYTES = mmap.PAGESIZE


class Lasting(NamedTuple):
    """Holds memory without a tensor, since even torch's description of one lies in the heap."""

    memory: mmap.mmap | Tensor
    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def zeros(cls, like: Tensor, *shape: int) -> Self:
        size = math.prod(shape) * like.element_size()
        if not like.is_cpu or size < LEAST_MAPPED_BYTES:
            return cls(like.new_zeros(shape), like.dtype, shape)
        return cls(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), like.dtype, shape)

    @classmethod
    def copy_of(cls, tensor: Tensor) -> Self:
        copy = cls.zeros(tensor, *tensor.shape)
        copy.tensor().copy_(tensor.detach())
        return copy

    def tensor(self) -> Tensor:
        """A new tensor on that memory."""
        if isinstance(self.memory, Tensor):
            return self.memory.detach()
        return torch.frombuffer(self.memory, dtype=self.dtype).view(self.shape)
