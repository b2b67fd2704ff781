"""TensorDict to cells and back. Torch is imported on first use, because shard processes must not load it."""

from __future__ import annotations

from itertools import accumulate, pairwise
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from agentrl.store.cells import Cell, Cells, StoreError, join

if TYPE_CHECKING:
    from tensordict import TensorDict
    from torch import Tensor


def tensor_cell(tensor: Tensor, ragged: bool = False) -> Cell:
    """A cell that may share the tensor's memory."""
    import torch

    form = (str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), ragged)
    if tensor.is_floating_point() and tensor.itemsize <= 2:  # numpy has no bfloat16 or float8
        tensor = tensor.detach().view(torch.int16 if tensor.itemsize == 2 else torch.int8)
    data = np.ascontiguousarray(tensor.numpy(force=True)).reshape(-1).view(np.uint8)
    return form, data.data, 0, data.size


def cell_tensor(cell: Cell) -> Tensor:
    """A copy, which the caller may change."""
    dtype, shape, _ = cell[0]
    return _joined([cell], dtype, shape)


def to_cells(rows: TensorDict, count: int) -> list[Cells]:
    import torch

    if tuple(getattr(rows, "batch_size", ())[:1]) != (count,):
        raise StoreError(f"{count} keys need a TensorDict with batch_size=[{count}]")
    result: list[Cells] = [{} for _ in range(count)]
    for name, column in rows.items():
        if not isinstance(column, torch.Tensor):
            raise StoreError(f"field {name!r} is a {type(column).__name__}; a field must be a tensor")
        for cells, cell in zip(result, _split(column), strict=True):
            cells[name] = cell
    return result


def to_tensordict(keys: list[str], rows: list[Cells]) -> TensorDict:
    from tensordict import TensorDict

    columns = {}
    for name in dict.fromkeys(name for cells in rows for name in cells):
        if lacking := [key for key, cells in zip(keys, rows, strict=True) if name not in cells]:
            raise StoreError(f"row {lacking[0]!r} has no field {name!r}; name the fields that all these rows have")
        columns[name] = _column(name, keys, [cells[name] for cells in rows])
    return TensorDict(columns, batch_size=[len(keys)])


def _split(column: Tensor) -> list[Cell]:
    import torch

    if not column.is_nested:
        (dtype, (count, *shape), _), buffer, _, size = tensor_cell(column)
        form = (dtype, tuple(shape), False)
        step = size // max(count, 1)
        return [(form, buffer, row * step, (row + 1) * step) for row in range(count)]
    if column.layout != torch.jagged or not column.is_contiguous() or isinstance(column.shape[1], int):
        return [tensor_cell(row, ragged=True) for row in column.unbind()]
    (dtype, (_, *inner), _), buffer, _, _ = tensor_cell(column.values())
    step = prod(inner) * column.dtype.itemsize
    offsets = column.offsets().tolist()
    return [((dtype, (b - a, *inner), True), buffer, a * step, b * step) for a, b in pairwise(offsets)]


def _column(name: str, keys: list[str], cells: list[Cell]) -> Tensor:
    import torch

    from agentrl.private_apis.torch import nested_view_from_values_offsets

    forms = [cell[0] for cell in cells]
    dtype, shape, ragged = forms[0]
    if not ragged and forms.count(forms[0]) == len(forms):
        return _joined(cells, dtype, (len(cells), *shape))
    for key, (other_dtype, other_shape, _) in zip(keys, forms, strict=True):
        if other_dtype != dtype or len(other_shape) != len(shape) or other_shape[1:] != shape[1:]:
            raise StoreError(
                f"field {name!r} is {dtype}{list(shape)} in row {keys[0]!r} but {other_dtype}{list(other_shape)} "
                f"in row {key!r}; the rows of a column may differ only in length"
            )
    lengths = [form[1][0] for form in forms]
    values = _joined(cells, dtype, (sum(lengths), *shape[1:]))
    offsets = torch.tensor([0, *accumulate(lengths)])
    return nested_view_from_values_offsets(values, offsets, min_seqlen=min(lengths), max_seqlen=max(lengths))


def _joined(cells: list[Cell], dtype: str, shape: tuple[int, ...]) -> Tensor:
    import torch

    data = join(cells)
    if not len(data):
        return torch.empty(shape, dtype=getattr(torch, dtype))
    return torch.frombuffer(data, dtype=getattr(torch, dtype)).view(shape)
