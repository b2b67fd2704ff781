"""Rows by index, whatever holds them; and those that come from Python lists and generators."""

import itertools
import pickle
import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Iterator
from typing import Any, Self

import cloudpickle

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

    @abstractmethod
    def row(self, index: int) -> Any:
        """A copy that the caller may change."""

    @abstractmethod
    def digest(self) -> str: ...

    def count(self, limit: int) -> int:
        """How many rows there are, counting no further than `limit`."""
        return min(limit, self.size or 0)

    def where(self, index: int) -> str:
        return f"{self.label}, row {index + 1}"

    def check(self, indices: Iterable[int], layout: Layout) -> Self:
        for index in indices:
            try:
                layout.check(self.row(index))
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

    @classmethod
    def read(cls, tasks: Iterable[Any], label: str, layout: Layout) -> Self:
        rows = list(tasks)
        return cls(rows, label).check(range(min(len(rows), FULLY_CHECKED)), layout)

    def row(self, index: int) -> Any:
        return plain(self._rows[index])

    def digest(self) -> str:
        starts = range(0, len(self._rows), 1000)
        return content_hash([content_hash(self._rows[start : start + 1000]) for start in starts])


class StreamedRows(Rows):
    """Takes from an iterator only as far as it is asked, and spools what it took, so any row can be asked again."""

    _HEAD = 8
    """This many rows are checked at the start, and identify the stream."""

    def __init__(self, iterator: Iterator[Any], label: str, padded: bool) -> None:
        self._iterator, self.label, self._padded, self.size = iterator, label, padded, None
        self._spool, self._lock = Spool(), threading.Lock()
        self._failure: Exception | None = None

    @classmethod
    def read(cls, tasks: Iterable[Any], label: str, layout: Layout, *, padded: bool) -> "StreamedRows":
        rows = cls(iter(tasks), label, padded)
        if rows._iterator is tasks:
            rows = _started.setdefault(id(tasks), rows)
        return rows.check(range(rows.count(cls._HEAD)), layout)

    def count(self, limit: int) -> int:
        with self._lock:
            try:
                if self._failure is None:
                    for row in itertools.islice(self._iterator, max(0, limit - len(self._spool))):
                        self._spool.extend([cloudpickle.dumps(plain(row, padded=self._padded))])
            except Exception as error:
                self._failure = error  # kept, because a generator that has raised looks like one that has ended
            if self._failure is not None and len(self._spool) < limit:
                raise ConfigError(f"{self.where(len(self._spool))}: {self._failure!r}") from self._failure
            return min(limit, len(self._spool))

    def row(self, index: int) -> Any:
        return pickle.loads(self._spool[index])

    def digest(self) -> str:
        return content_hash([self.row(index) for index in range(self.count(self._HEAD))])


_started: dict[int, StreamedRows] = {}
"""An iterator gives each row once, but one recipe may be loaded many times: to evaluate, then to train."""
