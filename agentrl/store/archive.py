"""Rows that left memory: logs that are never replayed, of which the oldest go when they outgrow the retention."""

import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from agentrl.store.log import LogWriter, fsync, write_log, writing_to
from agentrl.store.table import Change

_FILES_PER_SHARD = 16


def archive_logs(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(folder.glob("archive-*.log"))


class Archive:
    def __init__(self, folder: Path, index: int, shards: int, retention: int) -> None:
        self._folder, self._index, self._shards, self._retention = folder, index, shards, retention
        self._log: LogWriter | None = None

    def add(self, changes: Iterable[Change]) -> None:
        """Synced before it returns: the live log is about to forget these rows, and may reach the disk first."""
        with writing_to(self._folder):
            for change in changes:
                if self._log is None or self._log.size > self._retention / (_FILES_PER_SHARD * self._shards):
                    self._log = self._next_log()
                self._log.append(change)
            if self._log:
                fsync(self._log.path)
            self._prune()

    def close(self) -> None:
        if self._log:
            self._log.close()
            self._log = None

    def _next_log(self) -> LogWriter:
        if self._log:
            fsync(self._log.path)
        self.close()
        # Names must sort by age even if a clock steps back.
        stamps = [int(path.name.split("-")[1]) + 1 for path in archive_logs(self._folder)[-1:]]
        path = self._folder / f"archive-{max([time.time_ns(), *stamps]):020}-{self._index}.log"
        write_log(path)
        fsync(self._folder)
        return LogWriter.open(path)

    def _prune(self) -> None:
        """The shards share the budget. Each one's newest file stays, since it may be appending to it."""
        total, writers = 0, {str(index) for index in range(self._shards)}
        for path in reversed(archive_logs(self._folder)):
            with suppress(FileNotFoundError):  # another shard pruned it
                total += path.stat().st_size
                if (writer := path.stem.split("-")[2]) in writers:
                    writers.remove(writer)
                elif total > self._retention:
                    path.unlink()
