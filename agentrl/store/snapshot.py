"""A read-only view of one partition of a store's folder, which a running job may be writing."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Self

from agentrl.store.archive import archive_logs
from agentrl.store.cells import Cells, StoreError, Tags
from agentrl.store.folder import live_logs, shard_count
from agentrl.store.log import DamagedRecord, scan
from agentrl.store.table import Change, Row, Table

logger = logging.getLogger(__name__)


class Snapshot:
    """Holds an index and open files, which stay readable when compaction or retention removes them."""

    def __init__(self, live: dict[str, Row], archived: dict[str, tuple[FileIO, int]]) -> None:
        self._live, self._archived = live, archived

    @classmethod
    @contextmanager
    def open(cls, folder: Path, partition: str) -> Iterator[Self]:
        table = Table()
        archived: dict[str, tuple[FileIO, int]] = {}
        with ExitStack() as files:
            # A row enters the archive before it leaves the live log, so reading in this order cannot miss it.
            for file in _open_live(folder, files):
                for change, _, _ in _records(file, partition):
                    table.apply(change)
            for path in archive_logs(folder):
                with suppress(FileNotFoundError):
                    file = files.enter_context(FileIO(path))
                    archived |= {change.keys[0]: (file, start) for change, start, _ in _records(file, partition)}
            yield cls(table.rows(partition), archived)

    def __iter__(self) -> Iterator[str]:
        return iter(self._archived | self._live)

    def __getitem__(self, key: str) -> tuple[Cells, Tags]:
        """The cells point into a file: `load` reads them."""
        if row := self._live.get(key):
            return row.cells, row.tags
        file, start = self._archived[key]
        change, _, _ = next(scan(file, start=start))
        return change.rows[0], change.tags[0]


def _open_live(folder: Path, files: ExitStack) -> list[FileIO]:
    shards = shard_count(folder)
    try:
        return [files.enter_context(FileIO(path)) for path in live_logs(folder, shards)]
    except FileNotFoundError as error:
        if shard_count(folder) == shards:
            raise StoreError(f"the store's log {error.filename} is missing") from error
        return _open_live(folder, files)


def _records(file: FileIO, partition: str) -> Iterator[tuple[Change, int, int]]:
    try:
        yield from scan(file, partition)
    except DamagedRecord as error:
        logger.warning("%s; the rest of that file is left out", error)
