"""What a row is made of. Cells point into flat buffers by offset, so a batch moves as one buffer and a small index."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from io import FileIO
from itertools import accumulate
from typing import Any, Self

import numpy as np

from agentrl.errors import AgentRLError

LARGE_BYTES = 2**18
_READ_BYTES = 2**30  # one read gives less than 2 GiB
_HUGE_PAGE_BYTES = 2**22  # from this size numpy asks for huge pages, which makes a first write several times faster
_THREADED_BYTES = 2**21  # of the mean cell
_MOST_THREADS = 4

Form = tuple[str, tuple[int, ...], bool]
"""The name of the dtype, the shape, and whether the column is ragged."""

Cell = tuple[Form, Any, int, int]
"""One field of one row: its form, then `buffer, start, stop`. A plain tuple, since those pickle several times faster.
Inside the store the buffer may also be an `OpenFile` or a reference into Ray's object store."""

Cells = dict[str, Cell]
Tags = dict[str, Any]


class StoreError(AgentRLError):
    """The store refused a request, or could not carry it out."""


class Scattered(dict[int, Any]):
    """Stands for `flatten(rows)` without the copy: the bytes of each cell, by where they would start."""

    @classmethod
    def of(cls, rows: list[Cells]) -> Self:
        parts = [np.frombuffer(view(cell), np.uint8) for cells in rows for cell in cells.values()]
        # An empty cell shares its start with the next, which replaces it here.
        return cls(zip(accumulate(map(len, parts), initial=0), parts, strict=False))


class OpenFile(FileIO):
    """A file that cells point into. It stays readable if it is replaced or deleted, and closes with its last cell."""

    def __del__(self) -> None:
        self.close()


def bytes_cell(data: bytes) -> Cell:
    return ("uint8", (len(data),), True), data, 0, len(data)


def view(cell: Cell) -> memoryview:
    _, buffer, start, stop = cell
    if type(buffer) is Scattered:
        return memoryview(buffer[start])[: stop - start]
    if type(buffer) is OpenFile:
        parts = (os.pread(buffer.fileno(), min(_READ_BYTES, stop - at), at) for at in range(start, stop, _READ_BYTES))
        return memoryview(b"".join(parts))
    return memoryview(buffer)[start:stop]


def length_of(cell: Cell) -> int:
    shape = cell[0][1]
    return shape[0] if shape else 1


def size_of(cells: Cells) -> int:
    return sum(stop - start for _, _, start, stop in cells.values())


def join(cells: Iterable[Cell]) -> Any:
    """A new, writable buffer that holds the cells back to back."""
    views = [view(cell) for cell in cells]
    if sum(map(len, views)) >= _HUGE_PAGE_BYTES:
        return _concatenated([np.frombuffer(part, np.uint8) for part in views])
    data = bytearray().join(views)
    return data if len(data) < LARGE_BYTES else np.frombuffer(data, np.uint8)  # Ray moves arrays unpickled


def _concatenated(parts: list[np.ndarray]) -> np.ndarray:
    """Large parts are copied on several threads, since the first write to new memory is slow."""
    *cuts, size = accumulate(map(len, parts))
    if not cuts or size < _THREADED_BYTES * len(parts):
        return np.concatenate(parts)
    joined = np.empty(size, np.uint8)
    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as threads:
        list(threads.map(np.copyto, np.split(joined, cuts), parts))
    return joined


def flatten(rows: list[Cells]) -> Any:
    return join(cell for cells in rows for cell in cells.values())


def laid_out(rows: Iterable[Cells], buffer: Any, position: int = 0) -> list[Cells]:
    """The same rows, pointing into a buffer that holds their cells back to back from `position`."""
    return [
        {
            name: (form, buffer, position, position := position + stop - start)
            for name, (form, _, start, stop) in cells.items()
        }
        for cells in rows
    ]
