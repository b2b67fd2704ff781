"""The rows of one shard. Live requests, replay and export all change it through `apply`, so they cannot disagree."""

import time
from collections.abc import Iterator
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
class Row:
    cells: Cells = field(default_factory=dict)
    tags: Tags = field(default_factory=dict)
    acked: tuple[str, ...] = ()
    born: int = field(default_factory=time.time_ns)
    """By the wall clock, so that a consumer can take the oldest rows of several shards."""

    def as_change(self, partition: str, key: str) -> Change:
        return Change(partition, [key], [self.cells], [self.tags], self.acked)


class Table:
    def __init__(self) -> None:
        self.partitions: dict[str, dict[str, Row]] = {}
        self.bytes = 0

    def rows(self, partition: str) -> dict[str, Row]:
        return self.partitions.get(partition, {})

    def apply(self, change: Change) -> None:
        rows = self.partitions.setdefault(change.partition, {})
        for index, key in enumerate(change.keys):
            if change.drop:
                self.bytes -= size_of(rows.pop(key, Row()).cells)
            if key not in rows and not change.rows:  # it was removed, or damage took the record that made it
                continue
            row = rows.get(key) or rows.setdefault(key, Row())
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

    def changes(self) -> Iterator[Change]:
        """The changes, one for each row, that rebuild this table."""
        for partition, rows in self.partitions.items():
            for key, row in rows.items():
                yield row.as_change(partition, key)
