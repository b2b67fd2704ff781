"""A run's JSONL files, which are read again only when they change: metrics, warnings and held-out episodes."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agentrl.runs.files import Journal
from agentrl.store import Episode
from agentrl.store.catalog import Entry
from agentrl.store.cells import OpenFile
from agentrl.trajectory import StopReason, Trajectory, Turn


def stamp_of(path: Path) -> tuple[int, ...] | None:
    """It differs whenever the file does. None if there is no such file, or it is out of reach."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class CachedRows:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.problem: str | None = None
        self._rows: list[dict[str, Any]] = []
        self._stamp: object = None

    def rows(self) -> list[dict[str, Any]]:
        """A file that cannot be read gives none, and sets `problem`, so that other runs still show."""
        if (stamp := stamp_of(self._journal.path)) != self._stamp:
            try:
                self._rows = list(self._journal.rows())
                self.problem = self._journal.problem
            except OSError as error:
                self._rows = []
                self.problem = f"cannot read {self._journal.path}: {error.strerror}"
            self._stamp = stamp
        return self._rows


class HeldOut:
    """The held-out episodes of a training run, listed as the store's are. They are kept without their tokens."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.entries: dict[str, Entry] = {}
        self.problems: list[str] = []
        self._stamp: object = None

    def update(self) -> Iterator[None]:
        """Read the whole file again if it has changed, since resuming rewrites it. Yields after each row."""
        stamp = stamp_of(self._journal.path)
        if not stamp or stamp == self._stamp:
            return
        file = OpenFile(self._journal.path)
        entries = {}
        for row, start, size in self._journal.located_rows():
            key = f"step-{row['step']}/{row.get('id')}"
            step, group, *_ = key.split("/")
            entries[key] = Entry(key, file, start, size)
            # Release 0.1.0 named no task, but each evaluation numbers its tasks alike.
            entries[key].note({"task_id": group} | row | {"group": f"{step}/{group}"})
            yield
        self.entries = entries
        self.problems = [self._journal.problem] if self._journal.problem else []
        self._stamp = stamp

    def episode(self, key: str) -> tuple[Episode, list[float]] | None:
        if not (entry := self.entries.get(key)):
            return None
        row = json.loads(entry.read())
        trajectory = Trajectory(
            messages=row["messages"],
            segments=[],
            turns=[Turn(segment=0, start=0, end=0)] * row.get("turns", 0),
            stop_reason=StopReason(row["stop_reason"]),
            reward=row["reward"],
            counters=row.get("counters", {}),
            role=row.get("role"),
            untrained=row.get("untrained", {}),
            transcript=row.get("transcript", []),
        )
        tags = entry.tags | {"rewards": row.get("rewards", {})}
        return Episode(key=key, task=row.get("task", {}), trajectory=trajectory, tags=tags), []
