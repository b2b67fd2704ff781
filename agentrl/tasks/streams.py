"""Rows from generators and other iterables that have no length."""

import hashlib
import itertools
import pickle
import sys
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from agentrl.errors import ConfigError
from agentrl.tasks.rows import IndexedRows, Spool, keys_of
from agentrl.tasks.values import content_hash, plain


@dataclass
class _Taken:
    """What one iterator has given. It does not refer to the iterator, so that both can be freed."""

    spool: Spool = field(default_factory=Spool)
    lock: threading.Lock = field(default_factory=threading.Lock)
    ended: bool = False
    failure: str | None = None
    """Kept, because a generator that has raised looks like one that has ended."""


class StreamedRows(IndexedRows):
    """Takes from an iterator only as far as it is asked, and spools what it took, so any row can be asked again."""

    def __init__(self, iterator: Iterator[Any], label: str, *, padded: bool) -> None:
        super().__init__(label, None, ())
        self._iterator = iterator
        self._padded = padded
        self._taken = _taken_from(iterator)
        self._hash = hashlib.sha256()
        self._hashed = 0
        self.columns = keys_of(map(self.row, self.first()))

    @property
    def taken(self) -> int:
        """How many rows the iterator has given so far."""
        return len(self._taken.spool)

    def count(self, limit: int) -> int:
        taken = self._taken
        cause = None
        with taken.lock:
            try:
                if taken.failure is None and not taken.ended:
                    for row in itertools.islice(self._iterator, max(0, limit - self.taken)):
                        taken.spool.extend([cloudpickle.dumps(plain(row, padded=self._padded))])
                    taken.ended = self.taken < limit
            except Exception as error:
                taken.failure = repr(error)
                cause = error
            if taken.failure is not None and self.taken < limit:
                raise ConfigError(f"{self.where(self.taken)}: {taken.failure}") from cause
            return min(limit, self.taken)

    def row(self, index: int) -> Any:
        return pickle.loads(self._taken.spool[index])

    def digest(self) -> str:
        return content_hash([self.row(index) for index in self.first()])

    def mark(self) -> dict[str, Any]:
        """Describe all the rows that have been taken so far, for `gives` to compare with."""
        rows = self.taken
        return {"rows": rows, "ended": self._taken.ended, "hash": self._hash_of(rows)}

    def gives(self, mark: dict[str, Any]) -> bool:
        """Whether this stream starts with the rows of an earlier one's mark, and ends there if that one did."""
        rows = mark["rows"]
        return self.count(rows + 1 if mark["ended"] else rows) == rows and self._hash_of(rows) == mark["hash"]

    def _hash_of(self, count: int) -> str:
        """Hash the first `count` rows. It goes on from the last call, so a mark costs only the rows that are new."""
        if count < self._hashed:
            self._hash = hashlib.sha256()
            self._hashed = 0
        for index in range(self._hashed, count):
            self._hash.update(content_hash(self.row(index)).encode())
        self._hashed = count
        return self._hash.hexdigest()


_taken: dict[int, _Taken] = {}
"""By the iterator's id. An iterator gives each row once, but a recipe may be loaded again: to evaluate, then train."""
_pinned: dict[int, Iterator[Any]] = {}
"""Iterators such as `map` take no weak reference. They are held here until nothing else refers to them."""


def _taken_from(iterator: Iterator[Any]) -> _Taken:
    """What the iterator has given before. That is forgotten once the iterator is no longer in use."""
    for unused in [key for key in _pinned if sys.getrefcount(_pinned[key]) == 2]:  # the dict, and the argument
        del _taken[unused], _pinned[unused]
    key = id(iterator)
    if key not in _taken:
        _taken[key] = _Taken()
        try:
            weakref.finalize(iterator, _taken.pop, key)
        except TypeError:
            _pinned[key] = iterator
    return _taken[key]
