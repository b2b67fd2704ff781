"""Rows that left memory: logs that are never replayed, of which the oldest go when they outgrow the retention."""

import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from agentrl.store.folder import StoreConfig
from agentrl.store.log import LogWriter, forget_synced, write_log, writing_to
from agentrl.store.table import Change

_FILES_PER_SHARD = 16
_FILE_BYTES = 2**30
"""Where there is no retention to divide."""


def archive_logs(folder: Path) -> list[Path]:
    """The archives, oldest first. A lost one is listed too, since its `.size` note is still there."""
    return sorted({path.with_suffix(".log") for kind in ("log", "size") for path in folder.glob(f"archive-*.{kind}")})


class Archive:
    def __init__(self, folder: Path, config: StoreConfig, index: int) -> None:
        self._folder = folder
        self._config = config
        self._index = index
        self._file_bytes = config.retention / (_FILES_PER_SHARD * config.shards) if config.retention else _FILE_BYTES
        self._log: LogWriter | None = None

    def add(self, changes: Iterable[Change]) -> None:
        """Append rows and sync them, since the live log is about to forget them and may reach the disk first."""
        with writing_to(self._folder):
            for change in changes:
                if self._log is None or self._log.size > self._file_bytes:
                    self._log = self._next_log()
                self._log.append(change)
            if self._log:
                self._log.sync()

    def prune(self) -> list[str]:
        """Delete the oldest files beyond the retention, which the shards share, and report each."""
        if (retention := self._config.retention) is None:
            return []
        total = 0
        reports = []
        writers = {str(index) for index in range(self._config.shards)}
        for path in reversed(archive_logs(self._folder)):
            with writing_to(path), suppress(FileNotFoundError):  # another shard pruned it
                total += path.stat().st_size
                if (writer := path.stem.split("-")[2]) in writers:
                    writers.remove(writer)  # a shard's newest file stays, since it may be appending to it
                elif total > retention:
                    forget_synced(path)
                    path.unlink()
                    reports.append(
                        f"deleted the oldest stored episodes, in {path}, "
                        f"to stay within the retention of {retention / 1e9:g} GB (retention_gb)"
                    )
        return reports

    def _next_log(self) -> LogWriter:
        if self._log:
            self._log.sync()
        # Names must sort by age even if a clock steps back.
        stamps = [int(path.name.split("-")[1]) + 1 for path in archive_logs(self._folder)[-1:]]
        path = self._folder / f"archive-{max([time.time_ns(), *stamps]):020}-{self._index}.log"
        write_log(path)
        log = LogWriter(path)
        log.sync()
        return log
