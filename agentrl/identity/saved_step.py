"""What a path to a run or a checkpoint means as a model: which step, on which base model, with which template."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_hub import try_to_load_from_cache

from agentrl.errors import ConfigError
from agentrl.identity.model_fingerprint import folder_fingerprint, hub_fingerprint
from agentrl.identity.run_identity import chat_options
from agentrl.identity.source_hash import source_hash
from agentrl.recipe import Recipe
from agentrl.runs.checksums import read_record
from agentrl.runs.folder import MODEL_RECORD, RUN_COPY, RunFolder, read_identity, verify_checkpoint

STARTING = {"model": "starting-model", "teacher": "starting-teacher"}
"""Where a run keeps a model that was built from another run's checkpoint, by the setting that named it."""


def run_named_by(model: str) -> Path | None:
    """The folder of the run that `model` names, itself or by one of its checkpoints."""
    path = Path(model).resolve()
    if (path / "config.json").is_file():
        return None
    run = path.parent.parent if path.parent.name == "checkpoints" else path
    return run if (run / "run.json").is_file() else None


def finished_model(model: str) -> Path | None:
    """If `model` is a run whose newest weights are in its model/, whole and not as an adapter: that folder."""
    if run_named_by(model) != Path(model).resolve():
        return None
    run = RunFolder.open(model)
    if not (run.model / "config.json").is_file():
        return None
    if not (steps := run.checkpoint_steps()):
        return run.model
    if (run.model / MODEL_RECORD).is_file():
        is_newest = read_record(run.model / MODEL_RECORD, {"step": int})["step"] >= steps[-1]
    else:  # release 0.1.0 did not record the step
        is_newest = run.model.stat().st_mtime >= run.checkpoint(steps[-1]).stat().st_mtime
    return run.model if is_newest else None


@dataclass(frozen=True, kw_only=True)
class SavedStep:
    """A checkpoint, with the description of the run that wrote it."""

    folder: Path
    step: int
    identity: dict[str, Any]
    record: dict[str, Any]
    """Its progress.json."""

    @classmethod
    def named_by(cls, model: str) -> Self | None:
        """The checkpoint that `model` names: for a run, its newest. None for a hub name or a model's folder."""
        folder = Path(model).resolve()
        if run := run_named_by(model):
            folder = _checkpoint_in(RunFolder.open(run), folder)
        elif not (folder / RUN_COPY).is_file():  # with that file, it is a checkpoint that was copied elsewhere
            return None
        record = read_record(folder / "progress.json", {"progress": {"step": int}})
        if (folder / RUN_COPY).exists():
            identity = read_record(folder / RUN_COPY, {"recipe": dict})["recipe"]
        else:
            identity = read_identity(folder.parent.parent)
        return cls(folder=folder, step=record["progress"]["step"], identity=identity, record=record)

    @property
    def key(self) -> str:
        """Tells this checkpoint from any other."""
        return hashlib.sha256(repr(self.record).encode()).hexdigest()

    @property
    def run(self) -> Path:
        return self.folder.parent.parent

    def verify(self) -> None:
        verify_checkpoint(self.folder, self.step)

    def base(self) -> str:
        """The model that the run began with. It has whatever was not trained, so it must not have changed."""
        name = self.identity["model"]
        recorded = self.identity.get("weights", {}).get("model", {})  # release 0.1.0 has none
        if Path(name).name == STARTING["model"] and (self.run / STARTING["model"]).is_dir():
            name = str(self.run / STARTING["model"])  # the run may have been moved
        if Path(name).is_absolute():
            if not Path(name).is_dir():
                raise ConfigError(f"{self.folder} needs the base model {name}, which is missing. Put it back")
            found = folder_fingerprint(Path(name))
        elif isinstance(config := try_to_load_from_cache(name, "config.json", revision=recorded.get("revision")), str):
            return str(Path(config).parent)
        else:
            found = hub_fingerprint(name, refresh=True)
        if any(recorded[part] != found[part] for part in recorded.keys() & found.keys()):
            revision = f" (revision {recorded['revision']})" if "revision" in recorded else ""
            raise ConfigError(
                f"the base model {name} has changed since {self.folder} was trained from it. "
                f"Put back the files that the run began with{revision}"
            )
        return name

    def chat(self, recipe: Recipe) -> tuple[Path | None, dict[str, Any]]:
        """The run's options for its template, and the folder of its tokenizer if that is not the base model's."""
        if self.record.get("chat"):
            return None, self.record["chat"]
        # Release 0.1.0 recorded only a hash of the options, and exported the template with the model.
        given = chat_options(recipe)
        for options in (dict.fromkeys(given), given):
            if source_hash(list(options.values())) == self.identity["chat format"]["hash"]:
                return None, options
        for export in (self.run / "model", self.run / "best"):
            if (export / "tokenizer_config.json").is_file():
                return export, dict.fromkeys(given)
        raise ConfigError(
            f"{self.folder} was trained with chat options that it does not record. "
            f"Give this recipe the same {', '.join(given)} as that run had"
        )


def _checkpoint_in(run: RunFolder, named: Path) -> Path:
    steps = run.checkpoint_steps()
    if not steps:
        raise ConfigError(
            f"{run.path} is a run of `{run.identity.get('command')}` with no checkpoint, so it has no weights to use. "
            f"It began with the model {run.identity.get('model')}"
        )
    if named == run.path:
        return run.checkpoint(steps[-1])
    if not (named.is_dir() and re.match("step-", named.name)):
        raise ConfigError(f"{run.path} has no checkpoint {named.name}, only {', '.join(f'step-{n}' for n in steps)}")
    return named
