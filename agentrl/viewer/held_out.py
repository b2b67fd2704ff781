"""The held-out episodes of a training run, listed as the store's are. They are kept without their tokens."""

import json
from collections.abc import Iterator

from agentrl.runs.files import Journal
from agentrl.store import Episode
from agentrl.store.catalog import Entry
from agentrl.store.cells import OpenFile
from agentrl.trajectory import StopReason, Trajectory, Turn


class HeldOut:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.entries: dict[str, Entry] = {}
        self.problems: list[str] = []
        self._seen: object = None

    def update(self) -> Iterator[None]:
        """Read the whole file again if it has changed, since resuming rewrites it. Yields after each row."""
        path = self._journal.path
        status = path.stat() if path.exists() else None
        if not status or (seen := (status.st_ino, status.st_size, status.st_mtime_ns)) == self._seen:
            return
        file = OpenFile(path)
        entries = {}
        for row, start, size in self._journal.located_rows():
            key = f"step-{row['step']}/{row.get('id')}"
            entries[key] = Entry(key, file, start, size)
            entries[key].note(row | {"group": "/".join(key.split("/")[:2])})
            yield
        self.entries = entries
        self.problems = [self._journal.problem] if self._journal.problem else []
        self._seen = seen

    def episode(self, key: str) -> tuple[Episode, list[float]] | None:
        if not (entry := self.entries.get(key)):
            return None
        row = json.loads(entry.text())
        trajectory = Trajectory(
            messages=row["messages"],
            segments=[],
            turns=[Turn(segment=0, start=0, end=0)] * row.get("turns", 0),
            stop_reason=StopReason(row["stop_reason"]),
            reward=row["reward"],
            counters=row.get("counters", {}),
            role=row.get("role"),
            untrained=row.get("untrained", {}),
        )
        return Episode(key=key, task={}, trajectory=trajectory, tags=entry.tags), []
