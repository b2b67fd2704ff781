"""Writing a run's files so that a crash or a full disk never leaves half of one."""

import json
import math
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from agentrl.errors import AgentRLError, ConfigError
from agentrl.store.log import fsync


@dataclass(frozen=True)
class Journal:
    """A JSONL file that grows step by step."""

    path: Path

    def rows(self) -> Iterator[dict[str, Any]]:
        """A last line without its newline was torn by a crash."""
        if self.path.exists():
            with self.path.open("rb") as file:
                for number, line in enumerate(file, 1):
                    try:
                        row = json.loads(line) if line.endswith(b"\n") else None
                    except ValueError as error:
                        raise ConfigError(f"{self.path} is damaged at line {number}; fix that line") from error
                    if isinstance(row, dict):
                        yield row

    def append(self, rows: Iterable[dict[str, Any]]) -> None:
        with _writing(self.path):
            _append(self.path, rows)

    def rewind(self, step: int) -> None:
        """Drop the rows of this step and later ones."""
        if self.path.exists():
            publish(self.path, lambda draft: _append(draft, (row for row in self.rows() if row["step"] < step)))

    def sync(self) -> None:
        if self.path.exists():
            with _writing(self.path):
                fsync(self.path)


def _append(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with path.open("a") as file:
        for row in rows:
            finite = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in row.items()}
            file.write(json.dumps(finite) + "\n")  # JSON has no NaN


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise AgentRLError(
            f"cannot write {path}: {error}. What was saved is whole; the same command resumes"
        ) from error


def publish(target: Path, write: Callable[[Path], object]) -> None:
    """A file or folder appears whole, and on disk, or not at all."""
    draft = target.with_name(".draft")
    with _writing(target):
        try:
            discard(draft)
            write(draft)
            for path in (*draft.rglob("*"), draft):
                fsync(path)
            if target.is_dir():
                discard(target)
            draft.replace(target)
            fsync(target.parent)
        finally:
            discard(draft)


def discard(path: Path) -> None:
    """A folder is renamed first, so that a crash never leaves half of one under its real name."""
    if path.is_dir():
        trash = path.with_name(".trash")
        shutil.rmtree(trash, ignore_errors=True)
        shutil.rmtree(path.rename(trash))
    else:
        path.unlink(missing_ok=True)
