"""Lending a device to an engine: a backend's tensors wait in host memory."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage


class Offload:
    """Storages are emptied and refilled in place, so whatever refers to them (FSDP, the optimizer) stays valid."""

    def __init__(self) -> None:
        self._copies: dict[UntypedStorage, UntypedStorage] = {}

    def store(self, tensors: Iterable[Tensor]) -> None:
        for storage in {tensor.untyped_storage() for tensor in tensors}:
            if storage.nbytes() and storage.resizable():  # one that is mapped from a file is on the host already
                self._copies[storage] = UntypedStorage(storage.nbytes()).copy_(storage)
                storage.resize_(0)
        torch.cuda.empty_cache()

    def restore(self) -> None:
        for storage in list(self._copies):
            storage.resize_(self._copies[storage].nbytes())
            storage.copy_(self._copies.pop(storage))

    def readable(self, tensor: Tensor) -> Tensor:
        """The tensor, or its copy on the host. Reading an emptied one would crash the process."""
        copy = self._copies.get(tensor.untyped_storage())
        if copy is None:
            return tensor
        return torch.empty(0, dtype=tensor.dtype).set_(copy, tensor.storage_offset(), tensor.shape, tensor.stride())
