"""The folder that a run writes: what it is a run of, its metrics, its checkpoints and its final model."""

import json
import math
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import filelock
from safetensors import SafetensorError

from agentrl.errors import AgentRLError, ConfigError

FORMAT = 1
OUTPUTS = ("metrics.jsonl", "checkpoints", "model", "store")


@dataclass(frozen=True, kw_only=True)
class Progress:
    """All of a run's state besides the backend's. Task order and seeds are functions of the cursor."""

    step: int = 0
    cursor: int = 0
    metrics: dict[str, Any] = field(default_factory=lambda: {"step": 0})
    """This step's row."""


class RunFolder:
    def __init__(self, path: Path, identity: Mapping[str, Any]) -> None:
        self.path, self._identity = path, identity
        self.store, self.model = path / "store", path / "model"
        self._metrics, self._checkpoints = path / "metrics.jsonl", path / "checkpoints"

    @classmethod
    @contextmanager
    def claim(cls, path: Path, identity: Mapping[str, Any]) -> Iterator[Self]:
        """Lock a folder that is new, or holds a run of the same recipe. The lock goes when the process does."""
        lock = filelock.FileLock(path / ".lock", thread_local=False)
        try:
            path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except filelock.Timeout as error:
            raise ConfigError(f"another run is using {path}; stop it, or choose another folder") from error
        except OSError as error:
            raise ConfigError(f"cannot use {path} as a run folder: {error.strerror}") from error
        try:
            folder = cls(path, json.loads(json.dumps(identity)))
            folder._check_identity()
            yield folder
        finally:
            lock.release()

    def _check_identity(self) -> None:
        if not (self.path / "run.json").exists():
            if taken := [name for name in OUTPUTS if (self.path / name).exists()]:
                raise ConfigError(f"{self.path} is not a run folder, yet holds {taken[0]}; choose another folder")
            return
        before = read_identity(self.path)
        # A setting that only one side knows came with an upgrade.
        changes = [
            _change(name, before[name], now) for name, now in self._identity.items() if before.get(name, now) != now
        ]
        if changes:
            raise ConfigError(
                f"{self.path} holds a different run: {'; '.join(changes)}. Undo that, or choose another folder"
            )

    def begin(self) -> None:
        """Called once everything has loaded, so that a mistyped name does not tie the folder to itself."""
        if not (self.path / "run.json").exists():
            text = json.dumps({"format": FORMAT, "recipe": self._identity}, indent=1)
            _publish(self.path / "run.json", lambda draft: draft.write_text(text))

    def read_metrics(self) -> list[dict[str, Any]]:
        """A last line without its newline was torn by a crash."""
        lines = self._metrics.read_text().split("\n")[:-1] if self._metrics.exists() else []
        return [json.loads(line) for line in lines]

    def write_metrics(self, rows: list[dict[str, Any]]) -> None:
        _publish(self._metrics, lambda draft: draft.write_text("".join(map(_line, rows))))

    def append_metrics(self, row: dict[str, Any]) -> None:
        with _writing(self._metrics), self._metrics.open("a") as file:
            file.write(_line(row))

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        return sorted(self._checkpoints.glob("step-*"), key=lambda path: int(path.name.removeprefix("step-")))

    def progress(self) -> Progress:
        checkpoints = self.checkpoints()
        return Progress(**_read_versioned(checkpoints[-1] / "progress.json")["progress"]) if checkpoints else Progress()

    def save_checkpoint(self, progress: Progress, save: Callable[[Path], None], keep: int) -> None:
        def write(draft: Path) -> None:
            draft.mkdir(parents=True)
            save(draft)
            (draft / "progress.json").write_text(json.dumps({"format": FORMAT, "progress": asdict(progress)}))

        with _writing(self._metrics):
            _sync(self._metrics)
        _publish(self._checkpoints / f"step-{progress.step}", write)
        for old in self.checkpoints()[:-keep]:
            _discard(old)

    def save_model(self, export: Callable[[Path], None]) -> None:
        _publish(self.model, export)


def read_identity(path: Path) -> dict[str, Any]:
    if not (path / "run.json").is_file():
        raise ConfigError(f"{path} is not a run folder: it has no run.json")
    return _read_versioned(path / "run.json")["recipe"]


def _read_versioned(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_text())
        version = content["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ConfigError(f"cannot read {file}: {error!r}") from error
    if version != FORMAT:
        raise ConfigError(f"{file} has format {version}, and this agentrl reads format {FORMAT}; upgrade it")
    return content


def _change(name: str, before: Any, now: Any) -> str:
    return f"its {name} changed" if isinstance(before, dict) else f"{name} was {before!r} and is now {now!r}"


def _line(row: dict[str, Any]) -> str:
    """JSON has no NaN."""
    finite = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in row.items()}
    return json.dumps(finite) + "\n"


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise AgentRLError(
            f"cannot write {path}: {error}. What was saved is whole; the same command resumes"
        ) from error


def _publish(target: Path, write: Callable[[Path], object]) -> None:
    """A file or folder appears whole, and on disk, or not at all."""
    draft = target.with_name(".draft")
    with _writing(target):
        try:
            _discard(draft)
            write(draft)
            for path in (*draft.rglob("*"), draft):
                _sync(path)
            if target.is_dir():
                _discard(target)
            draft.replace(target)
            _sync(target.parent)
        finally:
            _discard(draft)


def _discard(path: Path) -> None:
    """A folder is renamed first, so that a crash never leaves half of one under its real name."""
    if path.is_dir():
        trash = path.with_name(".trash")
        shutil.rmtree(trash, ignore_errors=True)
        shutil.rmtree(path.rename(trash))
    else:
        path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
