"""CUDA's rules for each ATen operation: which places it may mix, whether it waits, and where its results are."""

from collections.abc import Iterable
from functools import cache, partial

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.standin.state import Place, place_of, put, sync, thread, transfer

aten = torch.ops.aten
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
ALSO_WAIT = {aten.equal, aten.nonzero, aten.bincount, aten.masked_select, aten._linalg_check_errors}


class Operations(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and the guard against that costs more than a tiny operation

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        inputs = tensors_in([*arguments, *options.values()])
        if DTensor in types:
            return NotImplemented  # it comes back with its local parts
        places = {place_of(each) for each in inputs}
        run = operation
        if Place.DEVICE in places:
            _check(operation, arguments, options, inputs if Place.HOST in places else [])
            run = ONLY_ON_CUDA.get(operation, operation)
        if thread.graph and (Place.DEVICE in places or Place.HOST not in places):
            result = thread.graph.record_operation(operation, run, arguments, options)
        else:
            result = run(*arguments, **options)
        if Place.DEVICE in places:
            if not (operation is aten.copy_.default and place_of(result) is Place.HOST):
                _put_all(result, Place.DEVICE)
        elif Place.HOST not in places and operation.overloadpacket is not aten.set_:
            _put_all(result, Place.UNDECIDED)
        return result


def tensors_in(values: Iterable[object]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def _put_all(result, place: Place) -> None:
    for tensor in tensors_in([result]):
        put(tensor, place)


def _check(operation, arguments, options, mixed: list[Tensor]) -> None:
    """For an operation with some input on the device. `mixed` is all its inputs, if some are on the host."""
    if operation is aten.copy_.default:
        if mixed:
            transfer("copy_", non_blocking=arguments[2] if arguments[2:] else options.get("non_blocking", False))
    elif operation.overloadpacket in INDEXING:
        _check_indexing(*arguments[:3])
    elif any(place_of(each) is Place.HOST and (each.ndim or _changes(operation, arguments, each)) for each in mixed):
        _refuse(operation)
    elif _waits(operation) and options.get("output_size") is None:
        sync(str(operation))
    elif operation.overloadpacket is aten._grouped_mm and arguments[0].dtype != torch.bfloat16:
        sync("grouped_mm has a kernel only for bfloat16, and otherwise reads its offsets")


def _check_indexing(tensor: Tensor, indices, values: Tensor | None = None) -> None:
    if place_of(tensor) is Place.HOST or (values is not None and values.ndim and place_of(values) is Place.HOST):
        _refuse("indexing")
    for index in tensors_in(indices):
        if place_of(index) is Place.HOST:
            sync("an index from the host")
        elif index.dtype == torch.bool and (values is None or values.numel() > 1):
            sync("a mask as an index")


def _changes(operation, arguments, tensor: Tensor) -> bool:
    """A scalar from the host may be read, but not written."""
    return operation._schema.is_mutable and tensor is arguments[0]


@cache
def _waits(operation) -> bool:
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return operation.overloadpacket in ALSO_WAIT or bool(tags.intersection(operation.tags))


def _refuse(operation) -> None:
    raise RuntimeError(
        f"Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu! ({operation})"
    )


def _integer_histogram(values: Tensor, *arguments, **options) -> Tensor:
    """CUDA's takes integers, and the CPU's does not."""
    return torch.histc(values.float(), *arguments, **options).to(values.dtype)


def _wider_product(product, *arguments, out: Tensor | None = None, **options) -> Tensor:
    """A product of bfloat16 matrices, whose last argument is the type of the result."""
    *matrices, dtype = arguments
    result = product(*(each.to(dtype) for each in matrices), **options)
    return result if out is None else out.copy_(result)


ONLY_ON_CUDA = {aten.histc.default: _integer_histogram} | {
    overload: partial(_wider_product, product)
    for product in (aten.mm, aten.addmm)
    for overload in (product.dtype, product.dtype_out)
}
