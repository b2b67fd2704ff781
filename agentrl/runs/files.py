"""Writing a run's files so that a crash or a full disk never leaves half of one."""

import json
import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError

from agentrl.errors import AgentRLError
from agentrl.store.atomic import fsync, replacing

logger = logging.getLogger(__name__)


@dataclass
class Journal:
    """A JSONL file that grows step by step. A line that cannot be read costs only its own row."""

    path: Path
    problem: str | None = field(default=None, init=False)
    """What the last reading found damaged."""

    def rows(self) -> Iterator[dict[str, Any]]:
        """The whole rows, and then a warning if any other line was met."""
        return (row for row, _, _ in self.located_rows())

    def located_rows(self) -> Iterator[tuple[dict[str, Any], int, int]]:
        """Like `rows`, with the position and the size of each one's line."""
        damaged = []
        position = 0
        for number, line in enumerate(self._lines(), 1):
            if row := _row(line):
                yield row, position, len(line)
            elif line.strip():
                damaged.append(number)
            position += len(line)
        problem = f"{self.path} is damaged at line {damaged[0]}; lines left out: {len(damaged)}" if damaged else None
        if problem and problem != self.problem:
            logger.warning("%s", problem)
        self.problem = problem

    def append(self, rows: Iterable[dict[str, Any]]) -> None:
        with _writing(self.path), self.path.open("a") as file:
            for row in rows:
                finite = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in row.items()}
                file.write(json.dumps(finite) + "\n")  # JSON has no NaN

    def check(self, mark: dict[str, Any] | None) -> None:
        """Warn of damaged lines, and if the file no longer begins as it did when `sync` gave this mark."""
        for _ in self.rows():
            pass
        if mark is None or self.problem:
            return
        found = self._mark(mark["lines"])
        if (lines := found["lines"]) < mark["lines"]:
            logger.warning("%s has lost rows: it had %d at the checkpoint, and has %d", self.path, mark["lines"], lines)
        elif found != mark:
            logger.warning("%s is damaged or was edited: its rows do not match their checksum", self.path)

    def rewind(self, step: int) -> None:
        """Drop the rows of this step and later ones. Damaged lines stay, since a person may still read them."""
        if self.path.exists():
            with publishing(self.path) as draft, draft.open("wb") as file:
                file.writelines(line for line in self._lines() if not (row := _row(line)) or row["step"] < step)

    def sync(self) -> dict[str, Any]:
        """Flush the file to the disk, and return a mark of what it holds."""
        if self.path.exists():
            with _writing(self.path):
                fsync(self.path)
        return self._mark()

    def _mark(self, most: int | None = None) -> dict[str, Any]:
        """Describe the first `most` lines, or all. The checksum leaves out the last, since resuming writes it again."""
        checksum = xxhash.xxh3_64()
        lines = 0
        previous = b""
        for line in islice(self._lines(), most):
            checksum.update(previous)
            previous = line
            lines += 1
        return {"lines": lines, "checksum": checksum.hexdigest()}

    def _lines(self) -> Iterator[bytes]:
        """The complete lines. A last one without its newline is being written, or was torn by a crash."""
        if self.path.exists():
            with self.path.open("rb") as file:
                yield from (line for line in file if line.endswith(b"\n"))


def _row(line: bytes) -> dict[str, Any] | None:
    """None if the line is damaged."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise AgentRLError(
            f"cannot write {path}: {error}. What was saved is whole; the same command resumes"
        ) from error


@contextmanager
def publishing(target: Path) -> Iterator[Path]:
    """Give the path of a draft to write. The file or folder then appears whole, and on disk, or not at all."""
    # All drafts have one name, so the next one clears away what a crash left of a checkpoint.
    with _writing(target), replacing(target, ".draft") as draft:
        yield draft
