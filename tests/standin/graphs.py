"""CUDA graphs. A replay runs the same operations on the same memory, and none of the Python around them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from tests.standin.operations import tensors_in
from tests.standin.state import thread


class Graph:
    def __init__(self) -> None:
        self._calls = []
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def record_operation(self, operation, run, arguments, options):
        if operation.is_view or torch.Tag.inplace_view in operation.tags:
            return run(*arguments, **options)
        for place, declared in enumerate(operation._schema.arguments):
            if declared.alias_info and declared.alias_info.is_write:
                written = arguments[place] if place < len(arguments) else options.get(declared.name)
                self._overwritten += [(_address(each), each.clone()) for each in tensors_in([written])]
        return self.record(run, arguments, options)

    def record(self, run, arguments, options):
        """It is run once now, which shows the shapes of its results."""
        result = run(*arguments, **options)
        self._calls.append((run, *tree_map_only(Tensor, _address, (arguments, options, tensors_in([result])))))
        return result

    def finish(self) -> None:
        """A real recording runs nothing, so undo what this one wrote."""
        with _disable_current_modes(), torch.no_grad():
            while self._overwritten:
                tensor, values = self._overwritten.pop()
                tensor.copy_(values)

    def replay(self) -> None:
        with _disable_current_modes(), torch.no_grad():
            for run, arguments, options, results in self._calls:
                for old, new in zip(results, tensors_in([run(*arguments, **options)]), strict=True):
                    if new.data_ptr() != old.data_ptr():
                        old.copy_(new)


def _address(tensor: Tensor) -> Tensor:
    """A graph holds the memory, and does not follow a parameter that is given new `data`."""
    return tensor.data


@contextmanager
def recording(graph: Graph, pool=None, stream=None, capture_error_mode="global") -> Iterator[None]:
    thread.graph = graph
    try:
        yield
    finally:
        thread.graph = None
        graph.finish()
