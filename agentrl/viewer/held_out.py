"""The held-out episodes of a training run, listed as the store's are. They are kept without their tokens."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agentrl.store import Episode
from agentrl.store.catalog import Entry, OpenFile
from agentrl.trajectory import StopReason, Trajectory, Turn


class HeldOut:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: dict[str, Entry] = {}
        self.problems: list[str] = []
        self._seen: object = None

    def update(self) -> Iterator[None]:
        """Resuming rewrites the file, so a change reads all of it again."""
        status = self.path.stat() if self.path.exists() else None
        if not status or (seen := (status.st_ino, status.st_size, status.st_mtime_ns)) == self._seen:
            return
        file, entries, problems, position = OpenFile(self.path), {}, [], 0
        with open(file.fileno(), "rb", closefd=False) as lines:
            for number, line in enumerate(lines, 1):
                try:
                    row = json.loads(line)
                    entry = Entry(f"step-{row['step']}/{row['id']}", file, position, len(line))
                    entry.note(row | {"group": entry.key.rpartition("/")[0]})
                    entries[entry.key] = entry
                except (ValueError, KeyError, TypeError):
                    if line.endswith(b"\n"):  # otherwise it is being written
                        problems = [f"line {number} of {self.path.name} is damaged, and is left out"]
                position += len(line)
                yield
        self.entries, self.problems, self._seen = entries, problems, seen

    def episode(self, key: str) -> tuple[Episode, list[float]] | None:
        if not (entry := self.entries.get(key)):
            return None
        row = self.outline(entry.text())
        trajectory = Trajectory(
            messages=row["messages"],
            segments=[],
            turns=[Turn(segment=0, start=0, end=0)] * row.get("turns", 0),
            stop_reason=StopReason(row["stop_reason"]),
            reward=row["reward"],
            counters=row.get("counters", {}),
        )
        return Episode(key=key, task={}, trajectory=trajectory, tags=entry.tags), []

    @staticmethod
    def outline(text: str) -> dict[str, Any]:
        return json.loads(text)
