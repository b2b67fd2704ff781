"""Keys and values, held as one prefix tree of tokens within a fixed number of slots."""

from collections import OrderedDict

import numpy as np
from torch import Tensor

ROOT = -1
FIRST_SLOTS = 4096


class PrefixCache:
    """A slot lives while some path holds it. A path holds all its ancestors, so a live node's parent is live too."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._layers: list[list[Tensor]] = []
        self._allocated = 0
        self.clear()

    def clear(self) -> None:
        self._children: dict[tuple[int, int], int] = {}
        self._edges: list[tuple[int, int]] = []
        self._free: list[int] = []
        self._holders = np.zeros(FIRST_SLOTS, np.int32)
        self._finished: OrderedDict[int, np.ndarray] = OrderedDict()
        """Paths kept for a next turn, by their last slot, oldest first."""

    @property
    def used(self) -> int:
        return len(self._children)

    @property
    def bytes_per_slot(self) -> int:
        return sum(part[0].nbytes for layer in self._layers for part in layer)

    def follow(self, path: np.ndarray, keys: list[int]) -> np.ndarray:
        """Lengthen and hold `path` along `keys`, as far as nodes exist."""
        slot = int(path[-1]) if len(path) else ROOT
        found = []
        for depth in range(len(path), len(keys)):
            slot = self._children.get((slot, keys[depth]), ROOT)
            if slot == ROOT:
                break
            found.append(slot)
        if not found:
            return path
        self._holders[found] += 1
        for slot in found:
            if slot in self._finished:  # the longer path now keeps that one alive
                self._drop(self._finished.pop(slot))
        return np.concatenate([path, found])

    def make_room(self, slots: int) -> bool:
        while self.capacity - self.used < slots and self._finished:
            self._drop(self._finished.popitem(last=False)[1])
        return self.capacity - self.used >= slots

    def grow(self, path: np.ndarray, keys: list[int]) -> np.ndarray:
        """Lengthen and hold `path` with new nodes, which the caller must compute in the coming pass."""
        slot = int(path[-1]) if len(path) else ROOT
        added = []
        for key in keys:
            edge = slot, key
            if self._free:
                slot = self._free.pop()
                self._edges[slot] = edge
            else:
                slot = len(self._edges)
                self._edges.append(edge)
            self._children[edge] = slot
            added.append(slot)
        if len(self._holders) < len(self._edges):
            self._holders = np.pad(self._holders, (0, len(self._edges)))
        self._holders[added] = 1
        return np.concatenate([path, added])

    def release(self, path: np.ndarray) -> None:
        if len(path):
            last = int(path[-1])
            if last in self._finished:
                self._drop(self._finished.pop(last))
            self._finished[last] = path

    def _drop(self, path: np.ndarray) -> None:
        self._holders[path] -= 1
        for slot in path[self._holders[path] == 0].tolist():
            del self._children[self._edges[slot]]
            self._free.append(slot)

    def reserve(self) -> bool:
        """Allocate memory for the slots that have come into use. Returns whether the tensors moved."""
        if self._allocated >= len(self._edges):
            return False
        self._allocated = min(self.capacity, max(FIRST_SLOTS, 2 * len(self._edges)))
        for layer, parts in enumerate(self._layers):
            self._layers[layer] = self._allocate(parts)
            for larger, part in zip(self._layers[layer], parts, strict=True):
                larger[: len(part)] = part
        return True

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if layer == len(self._layers):
            self._layers.append(self._allocate([key, value]))
        keys, values = self._layers[layer]
        return keys.index_copy_(0, slots, key), values.index_copy_(0, slots, value)

    def _allocate(self, like: list[Tensor]) -> list[Tensor]:
        return [part.new_empty(self._allocated, *part.shape[1:]) for part in like]
