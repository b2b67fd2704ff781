"""Counting the bytes of live tensors, and the bytes that operations move."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class PeakMemory(TorchDispatchMode):
    """Within the block, `now` and `peak` count the storages that operations have made and that are still alive.

    `moved` counts what the operations read and write.
    """

    def __init__(self):
        super().__init__()
        self.now = 0
        self.peak = 0
        self.moved = 0
        self._sizes = {}

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if operation.is_view:
            return operation(*arguments, **(options or {}))
        given = list(tensors_in([arguments, options]))
        result = self.run(operation, arguments, options or {}, given)
        known = {id(tensor.untyped_storage()) for tensor in given}
        made = [tensor for tensor in tensors_in(result) if id(tensor.untyped_storage()) not in known]
        for tensor in made:
            self.add(tensor)
        if operation.overloadpacket not in (torch.ops.aten._unsafe_view, torch.ops.aten.new_empty):
            self.moved += sum(tensor.nbytes for tensor in given + made)
        return result

    def run(self, operation, arguments, options, given):
        return operation(*arguments, **options)

    def add(self, tensor):
        storage = tensor.untyped_storage()
        if id(storage) not in self._sizes:
            self._sizes[id(storage)] = storage.nbytes()
            self.now += storage.nbytes()
            self.peak = max(self.peak, self.now)
            weakref.finalize(storage, self._free, id(storage))

    def _free(self, key):
        self.now -= self._sizes.pop(key)


def tensors_in(nested):
    if isinstance(nested, torch.Tensor):
        yield nested
    elif isinstance(nested, list | tuple | dict):
        for each in nested.values() if isinstance(nested, dict) else nested:
            yield from tensors_in(each)
