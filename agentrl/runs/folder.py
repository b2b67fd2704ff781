"""The folder that a run writes: what it is a run of, its metrics, its checkpoints and its final model."""

import json
import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Self

import filelock

from agentrl.errors import ConfigError
from agentrl.runs.changes import changes
from agentrl.runs.checksums import DamagedFile, read_record, seal, verify, write_record
from agentrl.runs.files import Journal, publishing
from agentrl.runs.state import TrainerState
from agentrl.store.atomic import discard

logger = logging.getLogger(__name__)

OUTPUTS = ("metrics.jsonl", "completions.jsonl", "checkpoints", "model", "best", "store")
RUN_COPY = "run.copy.json"
MODEL_RECORD = "agentrl-checksums.json"

_MAY_HOLD_A_SECRET = ("_url", "_urls", "_address", "_args")
_PROGRESS_SHAPE = {"progress": {"step": int, "cursor": int, "metrics": {"step": int}}}
_BEST_SHAPE = {"step": int, "merit": int | float, "measure": str}


@dataclass(frozen=True, kw_only=True)
class Rating:
    """How good an evaluation found a model."""

    merit: float
    measure: str
    floor: float
    """The most that an unfinished episode could get, if that was below 0."""
    unfinished: float
    """The share of such episodes."""

    def beats(self, earlier: Mapping[str, Any]) -> bool:
        """The floor falls as evaluations see lower rewards, so the earlier unfinished episodes are rated again."""
        correction = earlier.get("unfinished", 0.0) * (self.floor - earlier.get("floor", 0.0))
        return earlier.get("measure") != self.measure or self.merit > earlier["merit"] + correction


class RunFolder:
    def __init__(self, path: Path, identity: Mapping[str, Any]) -> None:
        self.path = path
        self.identity = identity
        self.chat_options: Mapping[str, Any] = {}
        """The recipe's options for its template. Each checkpoint records them, so that it can serve as a model."""
        self.model = path / "model"
        self.store = path / "store"
        self.had_store = self.store.exists()
        """Opening the store makes its folder anew, so only this tells afterwards that it was missing."""
        self.metrics = Journal(path / "metrics.jsonl")
        self.completions = Journal(path / "completions.jsonl")
        self.warnings = Journal(path / "warnings.jsonl")
        self._settings = path / "run-settings.json"
        self._checkpoints = path / "checkpoints"
        self._best = path / "best" / "best.json"
        self._state: TrainerState | None = None
        self._journal_marks: dict[str, dict[str, Any]] = {}
        self.damaged: dict[int, str] = {}
        """What is wrong with each checkpoint that `state` passed over, by its step."""

    @classmethod
    def open(cls, path: str | PathLike[str]) -> Self:
        """Open a run's folder for reading. It takes no lock, so the run may still be going."""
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
                raise ConfigError(
                    f"{self.path} is not a run folder: it has no run.json, yet holds {taken[0]}; "
                    f"choose another folder{_copy_advice(self.path)}"
                )
            return
        if changed := changes(read_identity(self.path), self.identity):
            raise ConfigError(
                f"{self.path} holds a different run: {'; '.join(changed)}. Undo that, or choose another folder"
            )

    def begin(self, settings: Mapping[str, Any] | None = None) -> None:
        """Write run.json. Call it once everything has loaded, so that a mistyped recipe is not recorded."""
        free = {
            name: value
            for name, value in (settings or {}).items()
            if name not in self.identity and not name.endswith(_MAY_HOLD_A_SECRET)
        }
        if free and free != self.free_settings():
            with publishing(self._settings) as draft:
                write_record(draft, {"settings": free})
        if not (self.path / "run.json").exists():
            with publishing(self.path / "run.json") as draft:
                write_record(draft, {"recipe": self.identity})

    def free_settings(self) -> dict[str, Any]:
        """The settings that may differ on resuming, as of the last start. They are only for showing."""
        try:
            return read_record(self._settings, {"settings": dict})["settings"]
        except ConfigError:
            return {}

    def checkpoint(self, step: int) -> Path:
        return self._checkpoints / f"step-{step}"

    def state(self) -> TrainerState:
        """The state of the newest whole checkpoint. The first call reads all of its files, to check them."""
        if self._state is None:
            self._state = self._newest_whole()
            if not self._state.step and not self.damaged and self.model.exists():
                raise ConfigError(
                    f"{self.path} holds a finished model, but {self._checkpoints} has no checkpoint to go on from. "
                    f"Put it back, or train a new run from {self.model} in another folder"
                )
        return self._state

    def check_outputs(self, steps: int) -> None:
        """Before resuming: report damaged outputs, and refuse to replace the model with one of fewer `steps`."""
        for journal in (self.metrics, self.completions):
            journal.check(self._journal_marks.get(journal.path.name))
        if self.model.exists() and (finished := self._model_step()) > steps:
            raise ConfigError(
                f"{self.model} has trained {finished} steps already, more than steps={steps}. "
                "Move it away if it is to be replaced"
            )
        self._best_record(verify)

    def save_checkpoint(self, state: TrainerState, save: Callable[[Path], None], keep: int) -> None:
        """`save` fills a draft. Until it is called, the metrics must stay as they are."""
        marks = {journal.path.name: journal.sync() for journal in (self.metrics, self.completions)}
        chat = json.loads(json.dumps(self.chat_options, default=str))
        with publishing(self.checkpoint(state.step)) as draft:
            draft.mkdir(parents=True)
            save(draft)
            write_record(draft / RUN_COPY, {"recipe": self.identity})
            seal(draft / "progress.json", {"progress": vars(state), "journals": marks, "chat": chat})
        self._state = state
        # The damaged ones go first, so that none of them counts among those that are kept.
        for step in self.damaged.keys() - {state.step}:
            discard(self.checkpoint(step))
        self.damaged.clear()
        for step in self.checkpoint_steps()[:-keep]:
            discard(self.checkpoint(step))

    def save_model(self, export: Callable[[Path], None]) -> None:
        with publishing(self.model) as draft:
            export(draft)
            seal(draft / MODEL_RECORD, {"step": self.state().step})

    def offer_best(self, step: int, rating: Rating, export: Callable[[Path], None]) -> None:
        """Keep this step's model, unless an earlier one was as good by the same measure."""
        if rating.beats(self._best_record(read_record)):
            with publishing(self._best.parent) as draft:
                export(draft)
                seal(draft / self._best.name, {"step": step} | asdict(rating))

    def checkpoint_steps(self) -> list[int]:
        """The steps that have a checkpoint, oldest first. Other names, such as a person's `step-6.bak`, are ignored."""
        names = (re.fullmatch("step-([1-9][0-9]*)", path.name) for path in self._checkpoints.glob("*/"))
        return sorted(int(name[1]) for name in names if name)

    def _newest_whole(self) -> TrainerState:
        for step in reversed(self.checkpoint_steps()):
            try:
                record = verify_checkpoint(self.checkpoint(step), step)
            except DamagedFile as damage:
                logger.warning("%s. That checkpoint is passed over", damage)
                self.damaged[step] = str(damage)
            else:
                self._journal_marks = record.get("journals", {})
                saved = record["progress"]
                if "kl_coef" not in saved:
                    return TrainerState.from_metrics(saved["step"], saved["cursor"], saved["metrics"])
                return TrainerState(**saved)
        return TrainerState()

    def _model_step(self) -> int:
        """The step of the finished model, or at worst the last step that the run reached."""
        record = self.model / MODEL_RECORD
        try:
            if record.exists():
                return verify(record, {"step": int})["step"]
        except DamagedFile as damage:
            logger.warning("%s. The model is written again when training ends", damage)
        return max((row["step"] for row in self.metrics.rows()), default=0)

    def _best_record(self, read: Callable[[Path, Mapping[str, Any]], dict[str, Any]]) -> dict[str, Any]:
        """The record of best/, or an empty one. If `read` finds damage, the folder is set aside."""
        try:
            return read(self._best, _BEST_SHAPE) if self._best.parent.exists() else {}
        except DamagedFile as damage:
            aside = self._best.parent.rename(self.path / f"best.damaged-{time.time_ns()}")
            logger.warning("%s. The folder is now %s, and best/ starts again at the next evaluation", damage, aside)
            return {}


def read_identity(path: Path) -> dict[str, Any]:
    if not (path / "run.json").is_file():
        raise ConfigError(f"{path} is not a run folder: it has no run.json{_copy_advice(path)}")
    try:
        return read_record(path / "run.json", {"recipe": dict})["recipe"]
    except DamagedFile as damage:
        raise DamagedFile(f"{damage}{_copy_advice(path)}") from damage


def verify_model(folder: Path) -> None:
    """Raise if a model that a run wrote, as its `model/` or `best/`, has changed since. Other folders pass."""
    for record in (folder / MODEL_RECORD, folder / "best.json"):
        try:
            if record.is_file():
                verify(record, {"step": int})
        except DamagedFile as damage:
            raise DamagedFile(
                f"{damage}. The run's own command writes model/ again. If the change was meant, delete {record}"
            ) from damage


def verify_checkpoint(folder: Path, step: int) -> dict[str, Any]:
    """Raise if any of its files is damaged. Returns its progress.json."""
    file = folder / "progress.json"
    record = verify(file, _PROGRESS_SHAPE)
    if not record["progress"]["step"] == record["progress"]["metrics"]["step"] == step:
        raise DamagedFile(f"{file} is damaged: it is not of step {step}")
    if record["format"] == 1:
        from agentrl.runs.backend_state import check_state  # it loads torch, which those who only read do not need

        if list(folder.iterdir()) == [file]:
            raise DamagedFile(f"{folder} has no file but {file.name}")
        check_state(folder)
    return record


def _copy_advice(path: Path) -> str:
    copy = next(path.glob(f"checkpoints/step-*/{RUN_COPY}"), None)
    return f". To repair the run, copy {copy} to {path / 'run.json'}" if copy else ""
