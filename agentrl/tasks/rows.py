"""Rows by index, whatever holds them: a list, several files, or some of the rows of another source."""

import bisect
import itertools
import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from agentrl.errors import ConfigError, TaskError
from agentrl.tasks.layout import Layout
from agentrl.tasks.pictures import PictureError
from agentrl.tasks.values import content_hash, plain

FULLY_CHECKED = 20_000
"""So many rows of a file or list are checked in full at the start. Checking a million would take too long."""


class Rows(ABC):
    label: str
    size: int | None
    """None for a stream, even after it has ended, so that nothing depends on how far it has been read."""
    columns: set[Any]
    """The keys that any row has. Of a stream, those of its first rows."""
    _folder: Path | None = None

    @abstractmethod
    def row(self, index: int) -> Any:
        """A copy that the caller may change."""

    @abstractmethod
    def digest(self) -> str: ...

    def former_digest(self) -> str:
        """The digest that version 0.1 gave this source. Its runs hold that one, and must still resume."""
        return self.digest()

    def folder(self, index: int) -> Path | None:
        """Where this row's relative image paths start. None is the working folder."""
        return self._folder

    def in_folder(self, folder: Path) -> Self:
        self._folder = folder
        return self

    def count(self, limit: int) -> int:
        """How many rows there are, counting no further than `limit`."""
        return min(limit, self.size or 0)

    def where(self, index: int) -> str:
        return f"{self.label}, row {index + 1}"

    def check(self, indices: Iterable[int], layout: Layout) -> Self:
        for index in indices:
            try:
                layout.check(self.row(index), self.folder(index))
            except PictureError:
                continue
            except (TaskError, RecursionError) as error:
                raise ConfigError(f"{self.where(index)}: {error}") from error
        return self


class Spool:
    """Byte records by index: in memory while they are few, then in a temporary file that has no name."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(max_size=8 << 20, buffering=1 << 16)  # noqa: SIM115
        self._ends = array("q", [0])
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def extend(self, records: list[bytes]) -> bytes:
        """Returns the bytes that were added."""
        joined = b"".join(records)
        with self._lock:
            self._file.seek(self._ends[-1])
            self._file.write(joined)
            self._ends.extend(itertools.accumulate(map(len, records), initial=self._ends.pop()))
        return joined

    def __getitem__(self, index: int) -> bytes:
        with self._lock:
            self._file.seek(self._ends[index])
            return self._file.read(self._ends[index + 1] - self._ends[index])


class ListedRows(Rows):
    def __init__(self, rows: list[Any], label: str) -> None:
        self._rows, self.label, self.size = rows, label, len(rows)
        self.columns = {key for row in rows if isinstance(row, Mapping) for key in row}

    @classmethod
    def read(cls, tasks: Iterable[Any], label: str, layout: Layout) -> Self:
        rows = list(tasks)
        return cls(rows, label).check(range(min(len(rows), FULLY_CHECKED)), layout)

    def row(self, index: int) -> Any:
        return plain(self._rows[index])

    def digest(self) -> str:
        starts = range(0, len(self._rows), 1000)
        return content_hash([content_hash(self._rows[start : start + 1000]) for start in starts])


class JoinedRows(Rows):
    """The rows of several files, one file after another."""

    def __init__(self, parts: list[Rows], label: str, former_digest: Callable[[], str] | None = None) -> None:
        self._parts, self.label, self._former_digest = parts, label, former_digest
        self._starts = [0, *itertools.accumulate(part.size or 0 for part in parts)]
        self.size = self._starts[-1]
        self.columns = {column for part in parts for column in part.columns}

    def row(self, index: int) -> Any:
        part, within = self._locate(index)
        return part.row(within)

    def where(self, index: int) -> str:
        part, within = self._locate(index)
        return part.where(within)

    def folder(self, index: int) -> Path | None:
        part, within = self._locate(index)
        return part.folder(within)

    def digest(self) -> str:
        return content_hash([part.digest() for part in self._parts])

    def former_digest(self) -> str:
        return self._former_digest() if self._former_digest else self.digest()

    def _locate(self, index: int) -> tuple[Rows, int]:
        number = bisect.bisect_right(self._starts, index) - 1
        return self._parts[number], index - self._starts[number]


class PickedRows(Rows):
    """Some of the rows of a source that has a length."""

    def __init__(self, whole: Rows, indices: Sequence[int]) -> None:
        self._whole, self._indices = whole, indices
        self.label, self.size, self.columns = whole.label, len(indices), whole.columns

    def row(self, index: int) -> Any:
        return self._whole.row(self._indices[index])

    def where(self, index: int) -> str:
        return self._whole.where(self._indices[index])

    def folder(self, index: int) -> Path | None:
        return self._whole.folder(self._indices[index])

    def digest(self) -> str:
        return content_hash([self._whole.digest(), list(self._indices)])

    def former_digest(self) -> str:
        return self._whole.former_digest()
