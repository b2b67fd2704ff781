"""The folder that a run writes: what it is a run of, its metrics, its checkpoints and its final model."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Self

import filelock

from agentrl.errors import ConfigError
from agentrl.trainers.files import Journal, discard, publish

FORMAT = 1
OUTPUTS = ("metrics.jsonl", "completions.jsonl", "checkpoints", "model", "best", "store")


@dataclass(frozen=True, kw_only=True)
class Progress:
    """All of a run's state besides the backend's. Task order and seeds are functions of the cursor."""

    step: int = 0
    cursor: int = 0
    metrics: dict[str, Any] = field(default_factory=lambda: {"step": 0})
    """This step's row."""


class RunFolder:
    def __init__(self, path: Path, identity: Mapping[str, Any]) -> None:
        self.path, self.identity = path, identity
        self.store, self.model = path / "store", path / "model"
        self.metrics, self.completions = Journal(path / "metrics.jsonl"), Journal(path / "completions.jsonl")
        self._checkpoints = path / "checkpoints"

    @classmethod
    def open(cls, path: str | PathLike[str]) -> Self:
        """For reading. It takes no lock, so the run may still be going."""
        return cls(Path(path), read_identity(Path(path)))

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
            _change(name, before[name], now) for name, now in self.identity.items() if before.get(name, now) != now
        ]
        if changes:
            raise ConfigError(
                f"{self.path} holds a different run: {'; '.join(changes)}. Undo that, or choose another folder"
            )

    def begin(self) -> None:
        """Called once everything has loaded, so that a mistyped name does not tie the folder to itself."""
        if not (self.path / "run.json").exists():
            text = json.dumps({"format": FORMAT, "recipe": self.identity}, indent=1)
            publish(self.path / "run.json", lambda draft: draft.write_text(text))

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

        self.metrics.sync()
        self.completions.sync()
        publish(self._checkpoints / f"step-{progress.step}", write)
        for old in self.checkpoints()[:-keep]:
            discard(old)

    def save_model(self, export: Callable[[Path], None]) -> None:
        publish(self.model, export)

    def offer_best(self, step: int, merit: float, measure: str, export: Callable[[Path], None]) -> None:
        """Keep this step's model, unless an earlier one was as good by the same measure."""
        record = self.path / "best" / "best.json"

        def write(draft: Path) -> None:
            export(draft)
            content = {"format": FORMAT, "step": step, "merit": merit, "measure": measure}
            (draft / record.name).write_text(json.dumps(content))

        best = _read_versioned(record) if record.exists() else {}
        if best.get("measure") != measure or merit > best["merit"]:
            publish(record.parent, write)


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
