"""The rows of one shard. Live requests, replay and export all change it through `apply`, so they cannot disagree."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from agentrl.store.cells import Cells, Tags, size_of


class Change(NamedTuple):
    """One atomic step, and one record of the log. `rows` and `tags` are empty or hold one entry per key."""

    partition: str
    keys: list[str]
    rows: list[Cells]
    tags: list[Tags]
    acked: tuple[str, ...] = ()
    """Consumers that are done with these rows."""
    drop: bool = False
    """Remove the rows first. With `rows`, that replaces them."""


@dataclass(slots=True)
class TableRow:
    cells: Cells = field(default_factory=dict)
    tags: Tags = field(default_factory=dict)
    acked: tuple[str, ...] = ()
    born: int = field(default_factory=time.time_ns)
    """By the wall clock, so that a consumer can take the oldest rows of several shards."""


class Table:
    def __init__(self) -> None:
        self.partitions: dict[str, dict[str, TableRow]] = {}
        self.bytes = 0

    def rows(self, partition: str) -> dict[str, TableRow]:
        return self.partitions.get(partition, {})

    def apply(self, change: Change) -> None:
        rows = self.partitions.setdefault(change.partition, {})
        for index, key in enumerate(change.keys):
            if change.drop:
                self.bytes -= size_of(rows.pop(key, TableRow()).cells)
            if key not in rows and not change.rows:  # it was removed, or damage took the record that made it
                continue
            row = rows.get(key) or rows.setdefault(key, TableRow())
            for name, cell in change.rows[index].items() if change.rows else ():
                if old := row.cells.get(name):
                    self.bytes -= old[3] - old[2]
                row.cells[name] = cell
                self.bytes += cell[3] - cell[2]
            if change.tags:
                row.tags.update(change.tags[index])
            if change.acked:
                row.acked = tuple({*row.acked, *change.acked})
        if not rows:
            del self.partitions[change.partition]

    def changes(self, partition: str | None = None, keys: Iterable[str] | None = None) -> Iterator[Change]:
        """One change for each row, which would make it again. By default, those of the whole table."""
        for name in self.partitions if partition is None else [partition]:
            rows = self.rows(name)
            for key in rows if keys is None else keys:
                yield Change(name, [key], [rows[key].cells], [rows[key].tags], rows[key].acked)
