"""What a row is made of. Cells point into flat buffers by offset, so a batch moves as one buffer and a small index."""

from collections.abc import Iterable
from typing import Any

from agentrl.errors import AgentRLError

Form = tuple[str, tuple[int, ...], bool]
"""The name of the dtype, the shape, and whether the column is ragged."""

Cell = tuple[Form, Any, int, int]
"""One field of one row: its form, then `buffer, start, stop`. A plain tuple, since those pickle several times faster.
Inside the store the buffer may also be a log file or a reference into Ray's object store."""

Cells = dict[str, Cell]
Tags = dict[str, Any]


class StoreError(AgentRLError):
    """The store refused a request, or could not carry it out."""


def bytes_cell(data: bytes) -> Cell:
    return ("uint8", (len(data),), True), data, 0, len(data)


def view(cell: Cell) -> memoryview:
    _, buffer, start, stop = cell
    return memoryview(buffer)[start:stop]


def length_of(cell: Cell) -> int:
    shape = cell[0][1]
    return shape[0] if shape else 1


def size_of(cells: Cells) -> int:
    return sum(stop - start for _, _, start, stop in cells.values())


def flatten(rows: list[Cells]) -> tuple[list[Cells], bytes]:
    """Copy the cells into one new buffer. Returns the rows, now pointing into it, and the buffer."""
    buffer = b"".join([view(cell) for cells in rows for cell in cells.values()])
    return laid_out(rows, buffer), buffer


def laid_out(rows: Iterable[Cells], buffer: Any, position: int = 0) -> list[Cells]:
    """The same rows, pointing into a buffer that holds their cells back to back from `position`."""
    return [
        {
            name: (form, buffer, position, position := position + stop - start)
            for name, (form, _, start, stop) in cells.items()
        }
        for cells in rows
    ]
