"""An index of the episodes in a store's folder. It reads headers only, takes no lock, and follows a running job."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np

from agentrl.store.archive import archive_logs
from agentrl.store.cells import Tags, view
from agentrl.store.episode import BLOBS, EPISODES, Episode
from agentrl.store.episodes import logged_episode
from agentrl.store.folder import live_logs, shard_count
from agentrl.store.log import MAGIC, DamagedRecord, headers, load, record_within, scan
from agentrl.store.table import Row, Table

LISTED = ("group", "step", "taken", "ended", "reward", "stop_reason", "turns", "tokens", "sampled_tokens")
"""The tags that stay in memory, beside `tool_errors`."""
_MAIN_CELL = {EPISODES: "record", BLOBS: "data"}
_PREVIEW_WINDOWS = (2**19, 2**21, 2**23, 2**25)
_PREVIEW_EPISODES = 64


class OpenFile(FileIO):
    """Stays readable after compaction or retention removes it, and closes when its last entry goes."""

    def __del__(self) -> None:
        self.close()


@dataclass(slots=True, eq=False)
class Entry:
    key: str
    file: FileIO
    start: int
    size: int
    """Of the JSON that holds the conversation."""
    tags: Tags = field(default_factory=dict)
    records: tuple[int, ...] = ()
    """Where the records that made this row start."""

    def text(self) -> str:
        data = os.pread(self.file.fileno(), self.size, self.start)
        try:
            return data.decode(errors="surrogatepass")
        except UnicodeDecodeError:
            return data.decode(errors="replace")

    def note(self, tags: Tags) -> None:
        self.tags |= {name: tags[name] for name in LISTED if name in tags}
        if "counters" in tags:
            self.tags["tool_errors"] = tags["counters"].get("tool_errors", 0)

    def row(self, partition: str) -> Row:
        """Checked against its checksums. The cells point into the file."""
        table = Table()
        for start in self.records:
            for change, _, _ in scan(self.file, start=start):
                table.apply(change)
                break
        return table.rows(partition)[self.key]


class _Log:
    """The rows that one file holds, as far as it has been read."""

    def __init__(self, file: FileIO, position: int = len(MAGIC)) -> None:
        self.file, self.position = file, position
        self.rows: dict[str, dict[str, Entry]] = {EPISODES: {}, BLOBS: {}}
        self.puts = 0
        self.damage: str | None = None

    def is_current(self, status: os.stat_result) -> bool:
        return os.path.samestat(status, os.fstat(self.file.fileno())) and status.st_size >= self.position

    def read_on(self) -> Iterator[None]:
        self.damage = None
        try:
            for header, _, start, payload, end in headers(self.file, self.position):
                if header["partition"] in self.rows:
                    self._apply(header, start, payload)
                self.position = end
                yield
        except DamagedRecord as error:
            self.damage = str(error)

    def _apply(self, header: dict[str, Any], start: int, position: int) -> None:
        """As `Table.apply`, at a fraction of its time and memory."""
        partition = header["partition"]
        rows = self.rows[partition]
        for index, key in enumerate(header["keys"]):
            if header["drop"]:
                rows.pop(key, None)
            for name, (_, _, _, size) in header["rows"][index].items() if header["rows"] else ():
                if name == _MAIN_CELL[partition]:
                    rows[key] = Entry(key, self.file, position, size)
                    self.puts += partition == EPISODES
                position += size
            if entry := rows.get(key):
                entry.records += (start,)
                if header["tags"]:
                    entry.note(header["tags"][index])


class Catalog:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.entries: dict[str, Entry] = {}
        """A new dict whenever anything has changed."""
        self.problems: list[str] = []
        self._logs: dict[Path, _Log] = {}
        self._seen: list[tuple[_Log, int]] = []

    def update(self) -> Iterator[None]:
        """Read what is new, yielding after each record so that the caller can do other things meanwhile."""
        if not (self.folder / "store.json").exists():  # the run is starting
            return
        logs = {}
        for path in self._paths():
            with suppress(FileNotFoundError):
                log = self._logs.get(path)
                logs[path] = log = log if log and log.is_current(path.stat()) else _Log(OpenFile(path))
                yield from log.read_on()
        self._logs = logs
        self.problems = [f"{log.damage}; the rest of that file is left out" for log in logs.values() if log.damage]
        if (seen := [(log, log.position) for log in logs.values()]) != self._seen:
            self.entries, self._seen = _merged(list(logs.values())), seen

    def preview(self) -> dict[str, Entry]:
        """The episodes at the ends of the newest files, in a time that does not depend on the store's size."""
        tails = []
        for path in list(self._paths())[: 3 * shard_count(self.folder)]:
            with suppress(FileNotFoundError):
                tails.append(_tail(OpenFile(path)))
        return _merged(tails)

    def episode(self, key: str) -> tuple[Episode, list[float]] | None:
        """With the advantage of each sampled token, if they are stored. None if there is no such episode."""
        if key not in self.entries:
            return None

        def blob(name: str) -> Any:
            for log in self._logs.values():
                if entry := log.rows[BLOBS].get(name):
                    return entry.row(BLOBS).cells
            raise KeyError(name)

        row, advantages = self.entries[key].row(EPISODES), []
        if cell := row.cells.get("advantages"):
            advantages = np.frombuffer(view(load({"": cell})[""]), cell[0][0]).tolist()
        episode = logged_episode(key, row.cells, row.tags, blob)
        return (episode, advantages) if episode else None

    @staticmethod
    def outline(text: str) -> dict[str, Any]:
        """The `messages` and `error` in an entry's text. Data URLs are references there."""
        return json.loads(text)["trajectory"]

    def _paths(self) -> Iterator[Path]:
        """Newest first. A row enters the archive before it leaves the live log, so this order cannot miss it."""
        yield from live_logs(self.folder, shard_count(self.folder))
        yield from reversed(archive_logs(self.folder))


def _merged(newest_first: list[_Log]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for log in reversed(newest_first):
        entries |= log.rows[EPISODES]
    return entries


def _tail(file: FileIO) -> _Log:
    size = os.fstat(file.fileno()).st_size
    for window in _PREVIEW_WINDOWS:
        log = _Log(file, record_within(file, max(0, size - window), size) or size)
        for _ in log.read_on():
            pass
        if log.puts >= _PREVIEW_EPISODES or window >= size:
            break
    return log
