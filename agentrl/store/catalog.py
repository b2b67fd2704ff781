"""Reading the episodes in a store's folder. It indexes their headers, takes no lock, and follows a running job."""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from agentrl.store.archive import archive_logs
from agentrl.store.cells import OpenFile, StoreError, Tags, view
from agentrl.store.episode_row import BLOBS, EPISODES, PIXELS, Episode, EpisodeRow
from agentrl.store.folder import live_logs, shard_count
from agentrl.store.log import MAGIC, Damage, Record, is_current, next_record, records, synced_size
from agentrl.store.repair import lost_end, summary
from agentrl.store.table import Change, Table, TableRow
from agentrl.trajectory import Image

LISTED = (
    *("group", "role", "task_id", "parent", "step", "taken", "taken_with", "ended"),
    *("reward", "outcome", "error", "stop_reason", "turns", "sampled_tokens", "shared_tokens"),
)
"""The tags that stay in memory, beside the counters `tool_errors` and `forks`."""
_PREVIEW_WINDOWS = (2**19, 2**21, 2**23, 2**25)
_PREVIEW_EPISODES = 64

logger = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class Entry:
    """Where one row is in a log."""

    key: str
    file: OpenFile
    start: int
    size: int
    """An episode's `start` and `size` are those of the JSON that holds its conversation."""
    tags: Tags = field(default_factory=dict)
    records: tuple[int, ...] = ()
    """Where the records that made this row start."""

    def read(self) -> bytes:
        return os.pread(self.file.fileno(), self.size, self.start)

    def note(self, tags: Tags) -> None:
        self.tags |= {name: tags[name] for name in LISTED if name in tags}
        if "counters" in tags:
            self.tags |= {name: tags["counters"].get(name, 0) for name in ("tool_errors", "forks")}


class _Log:
    """Where the rows of one file are, as far as it has been read."""

    def __init__(self, file: OpenFile, position: int = 0) -> None:
        self.file = file
        self.position = position
        self.rows: dict[str, dict[str, Entry]] = {EPISODES: {}, PIXELS: {}, BLOBS: {}}
        self.puts = 0
        self.damage: list[str] = []

    def can_read_on(self) -> bool:
        return is_current(self.file) and os.fstat(self.file.fileno()).st_size >= self.position

    def read_on(self) -> Iterator[None]:
        for found in records(self.file, self.position):
            if isinstance(found, Damage):
                self.damage.append(str(found))
            elif found.header["partition"] in self.rows:
                self._index(found)
            self.position = found.end
            yield

    def _index(self, record: Record) -> None:
        header = record.header
        position = record.payload
        partition = header["partition"]
        rows = self.rows[partition]
        for index, key in enumerate(header["keys"]):
            if header["drop"]:
                rows.pop(key, None)
            for name, (_, _, _, size) in header["rows"][index].items() if header["rows"] else ():
                if name == "record" or partition != EPISODES:  # any other put only adds a column
                    rows[key] = Entry(key, self.file, position, size)
                    self.puts += partition == EPISODES
                position += size
            if entry := rows.get(key):
                entry.records += (record.start,)
                if header["tags"]:
                    entry.note(header["tags"][index])


class Catalog:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.entries: dict[str, Entry] = {}
        """A new dict whenever anything has changed."""
        self._logs: dict[Path, _Log] = {}
        self._seen: list[tuple[_Log, int]] = []
        self._losses: list[str] = []
        self._bad_payloads: dict[str, None] = {}
        self._batches: dict[tuple[OpenFile, int], dict[str, Change]] = {}
        """Records that change many rows, so that each is checked once."""

    @property
    def problems(self) -> list[str]:
        """What has been found lost. Damage within a payload is found only when its episode is read."""
        return [*self._losses, *self._bad_payloads]

    def update(self) -> Iterator[None]:
        """Read what is new, yielding after each record so that the caller can do other things meanwhile."""
        if not any(self.folder.glob("*.log")) and not (self.folder / "store.json").exists():  # the run is starting
            return
        logs = {}
        losses = []
        stale = []
        shards = shard_count(self.folder)
        for path in self._paths(shards):
            is_live = path.name.startswith("live-")
            log = self._logs.get(path)
            try:
                if not (log and log.can_read_on()):
                    log = _Log(OpenFile(path))
            except FileNotFoundError:
                if shard_count(self.folder) != shards:  # a job has just laid the folder out anew
                    yield from self.update()
                    return
                if is_live or synced_size(path) is not None:  # the retention removes an archive's note first
                    losses.append(f"{path} is missing")
                continue
            logs[path] = log
            yield from log.read_on()
            lost = log.damage + lost_end(log.file, log.position or len(MAGIC))
            losses += lost
            if lost and is_live:
                stale.append(log)
        self._logs = logs
        self._losses = losses
        self._batches.clear()
        # A damaged live log may have missed the later changes of a row, so the archive's copy comes first.
        trusted_first = sorted(logs.values(), key=lambda log: log in stale)
        if (seen := [(log, log.position) for log in trusted_first]) != self._seen:
            self.entries = _merged(trusted_first)
            self._seen = seen

    def preview(self) -> dict[str, Entry]:
        """The episodes at the ends of the newest files, in a time that does not depend on the store's size."""
        tails = []
        shards = shard_count(self.folder)
        for path in list(self._paths(shards))[: 3 * shards]:
            with suppress(FileNotFoundError):
                tails.append(_tail(OpenFile(path)))
        return _merged(tails)

    def episode(self, key: str) -> tuple[Episode, list[float]] | None:
        """An episode, and the advantage of each sampled token if those are stored. None if there is no such episode."""
        if key not in self.entries:
            return None
        row = self.row(self.entries[key])
        if row is None:
            raise StoreError(f"the episode {key} is damaged in {self.entries[key].file.name}")
        cell = row.cells.get("advantages")
        advantages = np.frombuffer(view(cell), cell[0][0]).tolist() if cell else []
        episode = self._episode(key, row)
        return (episode, advantages) if episode else None

    def episodes(self) -> Iterator[Episode]:
        """Every whole episode, once. Afterwards, `problems` has all that is lost."""
        shard_count(self.folder)  # refuses a folder that holds no store
        list(self.update())
        entries = self.entries
        list(self.update())  # an episode's blobs are stored before it, so a second reading has them all
        for key, entry in entries.items():
            row = self.row(entry)
            if row and (episode := self._episode(key, row)):
                yield episode

    def row(self, entry: Entry, partition: str = EPISODES) -> TableRow | None:
        """Replay an entry's whole records. The cells point into the file. None if its first record is damaged."""
        changes = [self._changes(entry.file, start).get(entry.key) for start in entry.records]
        if changes[0] is None:
            return None
        table = Table()
        for change in filter(None, changes):
            table.apply(change)
        return table.rows(partition)[entry.key]

    def shared_row(self, partition: str, key: str) -> TableRow | None:
        """The newest whole copy of a row of PIXELS or BLOBS. None if damage or the retention has taken them all."""
        copies = (log.rows[partition][key] for log in self._logs.values() if key in log.rows[partition])
        return next(filter(None, (self.row(entry, partition) for entry in copies)), None)

    def _paths(self, shards: int) -> Iterator[Path]:
        """The logs, newest first. A row enters the archive before it leaves the live log, so no row is missed."""
        yield from live_logs(self.folder, shards)
        yield from reversed(archive_logs(self.folder))

    def _changes(self, file: OpenFile, start: int) -> dict[str, Change]:
        """What one record does to each of its keys, if it is whole."""
        if (file, start) in self._batches:
            return self._batches[file, start]
        found = next(records(file, start, verify=True), Damage(file, start, start))
        if isinstance(found, Damage):
            self._bad_payloads[str(found)] = None
            return {}
        whole = found.change()
        changes = {
            key: whole._replace(keys=[key], rows=whole.rows[at : at + 1], tags=whole.tags[at : at + 1])
            for at, key in enumerate(whole.keys)
        }
        if len(changes) > 1:
            self._batches[file, start] = changes
        return changes

    def _episode(self, key: str, row: TableRow) -> Episode | None:
        """None if a blob of it is lost."""
        stored = EpisodeRow(row.cells)
        blobs = {}
        for digest, name in stored.shared_keys(BLOBS).items():
            if not (blob := self.shared_row(BLOBS, name)):
                return None
            blobs[digest] = bytes(view(blob.cells["data"]))
        images = {digest: Image(digest=digest, inputs={}) for digest in stored.shared_keys(PIXELS)}
        images |= {digest: Image(digest=digest, inputs={}, url=url) for digest, url in stored.image_urls(blobs).items()}
        return stored.episode(key, row.tags, images, blobs)


def read_episodes(folder: str | Path) -> Iterator[Episode]:
    """Every whole episode of a store's folder, once, then a warning of any loss. Their images have no `inputs`."""
    catalog = Catalog(Path(folder))
    yield from catalog.episodes()
    if catalog.problems:
        logger.warning("only the whole episodes were read: %s", summary(catalog.problems))


def _merged(newest_first: list[_Log]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for log in reversed(newest_first):
        entries |= log.rows[EPISODES]
    return entries


def _tail(file: OpenFile) -> _Log:
    size = os.fstat(file.fileno()).st_size
    for window in _PREVIEW_WINDOWS:
        log = _Log(file, next_record(file, max(0, size - window)))
        list(log.read_on())
        if log.puts >= _PREVIEW_EPISODES or window >= size:
            break
    return log
