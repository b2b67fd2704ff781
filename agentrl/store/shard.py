"""One shard: the whole logic of the store, for the keys that hash to it. Both forms of the store run this class.

No method waits, and repeating one is harmless, so a caller may retry whatever a crash left unanswered."""

import json
import logging
import os
import tempfile
import time
from collections.abc import Collection, Iterable
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from agentrl.store.archive import Archive
from agentrl.store.cells import Cells, OpenFile, StoreError, Tags, flatten, laid_out, length_of, view
from agentrl.store.folder import StoreConfig, live_logs, lock, replay
from agentrl.store.log import LogWriter
from agentrl.store.table import Change, Table, TableRow

COMPACTION_SLACK = 16 * 2**20
TOLERATED_WASTE = 0.1

Mode = Literal["merge", "replace", "keep"]
"""What a put does to a row that exists. `keep` is for one key at a time."""

Subscription = tuple[str, tuple[str, ...]]
"""A consumer's name, and the fields that it waits for."""

logger = logging.getLogger(__name__)


class Shard:
    def __init__(self, config: StoreConfig, index: int) -> None:
        self._config = config
        self._index = index
        self._table = Table()
        # By partition and subscription: the ready rows that are not yet acknowledged, and when each one's lease ends.
        self._queues: dict[str, dict[Subscription, dict[str, float]]] = {}
        self._log: LogWriter | None = None
        self._archive: Archive | None = None
        self._log_overhead = 0
        self._losses: list[str] = []
        self._resources = ExitStack()

    def replay(self) -> None:
        """Load the live rows from the folder, if there is one, and log every change from now on."""
        if (folder := self._config.folder) is None:
            return
        path = live_logs(folder, self._config.shards)[self._index]
        if not path.exists():
            raise StoreError(f"{path} is missing. On a cluster, every node must see the store's folder at this path")
        table = Table()
        with ExitStack() as resources:
            resources.callback(lock(path).release)
            self._losses += replay(path, table)
            for row in (row for rows in table.partitions.values() for row in rows.values()):
                [row.cells] = laid_out([row.cells], self._hold(flatten([row.cells])))
            self._log = LogWriter(path)
            self._resources = resources.pop_all()
        self._table = table
        self._archive = Archive(folder, self._config, self._index)

    def put(self, partition: str, keys: list[str], rows: list[Cells], tags: list[Tags], data: Any, mode: Mode) -> bool:
        """`data` holds the cells back to back. False means that the shard is full and nothing was done."""
        present = self._table.rows(partition)
        new = [key not in present for key in keys]
        # A full shard still takes new columns: the stages that would drain it need to write them.
        if any(new) and not self.has_room():
            return False
        if mode == "keep" and not all(new):
            return True
        rows = laid_out(rows, self._hold(data))
        self._commit(Change(partition, keys, rows, tags, drop=mode == "replace"), data)
        return True

    def has_room(self) -> bool:
        capacity = self._config.capacity
        return capacity is None or self._table.bytes < capacity / self._config.shards

    def get(
        self, partition: str, keys: list[str], fields: list[str] | None, optional: Collection[str]
    ) -> dict[str, Cells]:
        """These fields of each row, or all. A row may lack only the `optional` ones."""
        result = []
        for key, row in zip(keys, self._rows(partition, keys), strict=True):
            cells = row.cells
            names = cells if fields is None else fields
            try:
                result.append({name: cells[name] for name in names if name in cells or name not in optional})
            except KeyError as error:
                raise StoreError(f"row {key!r} has no field {error}, only {list(cells)}") from None
        return dict(zip(keys, self._for_reply(result), strict=True))

    def tag(self, partition: str, keys: list[str], tags: list[Tags]) -> None:
        self._rows(partition, keys)
        self._commit(Change(partition, keys, [], tags))

    def tags(self, partition: str, keys: list[str] | None = None) -> str:
        """As JSON, so that the caller gets a copy."""
        rows = self._table.rows(partition)
        return json.dumps({key: rows[key].tags for key in self._present(partition, keys)})

    def delete(self, partition: str, keys: list[str] | None = None) -> None:
        if keys := self._present(partition, keys):
            self._commit(Change(partition, keys, [], [], drop=True))

    def archive(self, partition: str, keys: list[str]) -> None:
        if self._archive:
            self._archive.add(self._readable(self._table.changes(partition, self._present(partition, keys))))
            self._losses += self._archive.prune()
        self.delete(partition, keys)

    def spill(self, partition: str, keys: list[str]) -> None:
        """Point the rows' cells into a file without a name, which goes with the last of them. The log has them too."""
        rows = self._rows(partition, self._present(partition, keys))
        if self._log is None or not rows:
            return
        with suppress(OSError), tempfile.TemporaryFile(dir=self._config.folder) as file:  # on a full disk, they stay
            file.writelines(view(cell) for row in rows for cell in self._fetch(row.cells).values())
            file.flush()
            spilled = laid_out([row.cells for row in rows], OpenFile(os.dup(file.fileno())))
            for row, cells in zip(rows, spilled, strict=True):
                row.cells = cells

    def compact(self) -> None:
        if self._log and self._log.size > (1 + TOLERATED_WASTE) * (self._table.bytes + self._log_overhead):
            self._log.rewrite(self._readable(self._table.changes()))

    def ready(self, partition: str, subscription: Subscription, limit: int) -> list[tuple[int, str, int]]:
        """The first rows that the consumer may take: each one's time of birth, key and first field's length."""
        rows = self._table.rows(partition)
        _, fields = subscription
        now = time.monotonic()
        free = (key for key, until in self._queue(partition, subscription).items() if until <= now)
        return [(rows[key].born, key, length_of(rows[key].cells[fields[0]])) for key in islice(free, limit)]

    def lease(
        self, partition: str, keys: list[str], subscription: Subscription, seconds: float, own: bool
    ) -> list[str]:
        """Lease the free rows among `keys`, and return their keys. With `own`, the caller holds them already."""
        queue = self._queue(partition, subscription)
        now = time.monotonic()
        won = [key for key in keys if key in queue and (own or queue[key] <= now)]
        queue.update(dict.fromkeys(won, now + seconds))
        return won

    def ack(self, partition: str, keys: list[str], consumer: str) -> None:
        self._commit(Change(partition, self._present(partition, keys), [], [], acked=(consumer,)))

    def stats(self) -> tuple[int, int]:
        return sum(map(len, self._table.partitions.values())), self._table.bytes

    def folder(self) -> Path | None:
        return self._config.folder

    def losses(self) -> list[str]:
        """What damage or the retention has taken since the last call. The user does not see a shard's own output."""
        losses = self._losses
        self._losses = []
        return losses

    def sync(self) -> None:
        if self._log:
            self._log.sync()

    def close(self) -> None:
        self._log = self._archive = None  # that closes their files
        self._table = Table()
        self._queues = {}
        self._resources.close()

    def _hold(self, data: Any) -> Any:
        """Keep a buffer, and return what cells should point to."""
        return data

    def _fetch(self, cells: Cells) -> Cells:
        """The inverse of `_hold`."""
        return cells

    def _for_reply(self, rows: list[Cells]) -> list[Cells]:
        """The rows in a form that can travel to the caller."""
        return rows

    def _readable(self, changes: Iterable[Change]) -> Iterable[Change]:
        return (change._replace(rows=[self._fetch(cells) for cells in change.rows]) for change in changes)

    def _present(self, partition: str, keys: list[str] | None) -> list[str]:
        rows = self._table.rows(partition)
        return list(rows) if keys is None else [key for key in keys if key in rows]

    def _rows(self, partition: str, keys: list[str]) -> list[TableRow]:
        rows = self._table.rows(partition)
        try:
            return [rows[key] for key in keys]
        except KeyError as error:
            raise StoreError(f"partition {partition!r} has no row {error}") from None

    def _commit(self, change: Change, payload: Any = None) -> None:
        if self._log:
            self._log.append(change, payload)
        self._table.apply(change)
        if change.partition not in self._table.partitions:
            self._queues.pop(change.partition, None)
        for subscription in self._queues.get(change.partition, ()):
            self._requeue(change.partition, subscription, change.keys)
        most = 2 * (self._table.bytes + self._log_overhead) + COMPACTION_SLACK
        if self._log and self._log.size - self._log.awaited_bytes() > most:
            self._compact(self._log)

    def _compact(self, log: LogWriter) -> None:
        try:
            log.rewrite(self._readable(self._table.changes()))
        except StoreError as error:  # the change that led here is safe in the old log, so it must not fail
            logger.warning("the store's log was not compacted: %s", error)
        self._log_overhead = log.size - self._table.bytes

    def _queue(self, partition: str, subscription: Subscription) -> dict[str, float]:
        if partition not in self._table.partitions:
            return {}
        queues = self._queues.setdefault(partition, {})
        if subscription not in queues:
            queues[subscription] = {}
            self._requeue(partition, subscription, self._table.rows(partition))
        return queues[subscription]

    def _requeue(self, partition: str, subscription: Subscription, keys: Iterable[str]) -> None:
        rows = self._table.rows(partition)
        queue = self._queues[partition][subscription]
        consumer, fields = subscription
        for key in keys:
            if (row := rows.get(key)) and consumer not in row.acked and all(name in row.cells for name in fields):
                queue.setdefault(key, 0.0)
            else:
                queue.pop(key, None)
