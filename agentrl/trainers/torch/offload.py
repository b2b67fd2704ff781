"""Lending a device to an engine: a backend's tensors wait in host memory."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage


class Offload:
    """Storages are emptied and refilled in place, so whatever refers to them (FSDP, the optimizer) stays valid."""

    def __init__(self) -> None:
        self._copies: dict[UntypedStorage, Tensor] = {}
        """Pinned, and kept from one step to the next: fresh pageable memory is several times slower to copy."""
        self._emptied: set[UntypedStorage] = set()

    def store(self, changing: Iterable[Tensor], frozen: Iterable[Tensor]) -> None:
        """Empty the tensors. The frozen ones are copied only the first time."""
        changed = {tensor.untyped_storage(): tensor for tensor in changing}
        tensors = {tensor.untyped_storage(): tensor for tensor in frozen} | changed
        self._copies = {storage: copy for storage, copy in self._copies.items() if storage in tensors}
        for storage, tensor in tensors.items():
            if not storage.nbytes() or not storage.resizable():  # one that is mapped from a file is on the host already
                continue
            is_stale = storage in changed or storage not in self._copies
            if storage not in self._copies:
                self._copies[storage] = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=tensor.is_cuda)
            if is_stale:
                self._copies[storage].untyped_storage().copy_(storage)
            storage.resize_(0)
            self._emptied.add(storage)
        torch.cuda.empty_cache()

    def restore(self) -> None:
        for storage in list(self._emptied):
            storage.resize_(len(self._copies[storage]))
            storage.copy_(self._copies[storage].untyped_storage())
            self._emptied.remove(storage)

    def readable(self, tensor: Tensor) -> Tensor:
        """The tensor, or its copy on the host. Reading an emptied one would crash the process."""
        if tensor.untyped_storage() not in self._emptied:
            return tensor
        copy = self._copies[tensor.untyped_storage()].untyped_storage()
        return torch.empty(0, dtype=tensor.dtype).set_(copy, tensor.storage_offset(), tensor.shape, tensor.stride())
