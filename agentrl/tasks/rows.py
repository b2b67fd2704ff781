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
from typing import Any

from agentrl.errors import ConfigError, TaskError
from agentrl.tasks.image_parts import ImageError
from agentrl.tasks.parser import RowParser
from agentrl.tasks.values import content_hash, plain

FULLY_CHECKED = 20_000
"""So many rows of a file or list are checked in full at the start. Checking a million would take too long."""
STREAM_HEAD = 8
"""So many rows of a stream are checked at the start, and make its digest."""


class IndexedRows(ABC):
    def __init__(self, label: str, size: int | None, columns: Iterable[Any], folder: Path | None = None) -> None:
        self.label = label
        self.size = size  # None for a stream, even once it has ended, so that nothing depends on how far it was read
        self.columns = set(columns)  # the keys that any row has; of a stream, those of its first rows
        self.folder = folder or Path.cwd()  # where relative image paths start

    @abstractmethod
    def row(self, index: int) -> Any:
        """A copy that the caller may change."""

    @abstractmethod
    def digest(self) -> str: ...

    def former_digest(self) -> str:
        """The digest that version 0.1 gave this source. Its runs hold that one, and must still resume."""
        return self.digest()

    def locate(self, index: int) -> tuple["IndexedRows", int]:
        """The file, list or data set that holds a row, and the row's index there."""
        return self, index

    def count(self, limit: int) -> int:
        """How many rows there are, counting no further than `limit`."""
        return min(limit, self.size or 0)

    def first(self) -> range:
        """The indices of the rows that are checked in full at the start."""
        return range(self.count(STREAM_HEAD if self.size is None else FULLY_CHECKED))

    def where(self, index: int) -> str:
        return f"{self.label}, row {index + 1}"

    def check(self, indices: Iterable[int], parser: RowParser) -> None:
        """Raise ConfigError if one of these rows is not a task. A bad image fails its task later, when it is drawn."""
        for holder, index in map(self.locate, indices):
            try:
                parser.to_task(holder.row(index), holder.folder)
            except ImageError:
                continue
            except (TaskError, RecursionError) as error:
                raise ConfigError(f"{holder.where(index)}: {error}") from error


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
        """Add records, and return their joined bytes."""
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


def keys_of(rows: Iterable[Any]) -> set[Any]:
    return {key for row in rows if isinstance(row, Mapping) for key in row}


class ListedRows(IndexedRows):
    def __init__(self, rows: list[Any], label: str) -> None:
        super().__init__(label, len(rows), keys_of(rows))
        self._rows = rows

    def row(self, index: int) -> Any:
        return plain(self._rows[index])

    def digest(self) -> str:
        starts = range(0, len(self._rows), 1000)
        return content_hash([content_hash(self._rows[start : start + 1000]) for start in starts])


class JoinedRows(IndexedRows):
    """The rows of several files, one file after another."""

    def __init__(self, parts: list[IndexedRows], label: str, former_digest: Callable[[], str] | None = None) -> None:
        self._parts = parts
        self._starts = [0, *itertools.accumulate(part.size or 0 for part in parts)]
        self._former_digest = former_digest
        super().__init__(label, self._starts[-1], (column for part in parts for column in part.columns))

    def locate(self, index: int) -> tuple[IndexedRows, int]:
        number = bisect.bisect_right(self._starts, index) - 1
        return self._parts[number].locate(index - self._starts[number])

    def row(self, index: int) -> Any:
        holder, index = self.locate(index)
        return holder.row(index)

    def digest(self) -> str:
        return content_hash([part.digest() for part in self._parts])

    def former_digest(self) -> str:
        return self._former_digest() if self._former_digest else self.digest()


class PickedRows(IndexedRows):
    """Some of the rows of a source that has a length."""

    def __init__(self, whole: IndexedRows, indices: Sequence[int]) -> None:
        super().__init__(whole.label, len(indices), whole.columns)
        self._whole = whole
        self._indices = indices

    def locate(self, index: int) -> tuple[IndexedRows, int]:
        return self._whole.locate(self._indices[index])

    def row(self, index: int) -> Any:
        return self._whole.row(self._indices[index])

    def digest(self) -> str:
        return content_hash([self._whole.digest(), list(self._indices)])

    def former_digest(self) -> str:
        return self._whole.former_digest()
