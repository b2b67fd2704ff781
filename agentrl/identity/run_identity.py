"""What must stay the same for a command to resume a run. `runs/changes.py` compares it with what was recorded."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import Any

from agentrl.identity.code_fingerprint import code_fingerprint, noticing_state
from agentrl.identity.model_fingerprint import folder_fingerprint, hub_fingerprint
from agentrl.identity.source_hash import source_hash
from agentrl.recipe import Recipe, importing_from
from agentrl.runs.folder import read_identity
from agentrl.settings import Settings
from agentrl.tasks import TaskSet

OLD_DEFAULTS: dict[str, Any] = {"gae_lambda": 0.95}
"""Release 0.1.0's value of each setting whose default has changed. For a newer one, the value that acts alike."""

_TRAINING_FUNCTIONS = ("advantage", "loss", "keep_group", "replay_sampler", "backend")


def identity(command: str, recipe: Recipe, tasks: TaskSet | None, data: TaskSet | None = None) -> dict[str, Any]:
    folder = Path(recipe.model)
    with importing_from(recipe.import_folders):  # a function may import a module beside the recipe when it is called
        code = {name: _code_identity(name, value) for name, value in _code(recipe, tasks).items()}
    return {
        "command": command,
        "model": str(folder.resolve()) if folder.is_dir() else recipe.model,
        **{spec.name: getattr(recipe, spec.name) for spec in fields(Settings) if not spec.metadata["free"]},
        "tasks": {"hash": tasks and tasks.fingerprint()},
        "data": {"hash": data and data.fingerprint()},
        **code,
        "weights": _weights(recipe, ["model", "teacher", "reward_model"]),
    }


def rescoring_identity(recipe: Recipe, rewards: list[Any], played: Mapping[str, Any]) -> dict[str, Any]:
    """`played` is the identity of the run that the episodes come from. The viewer finds its tokenizer by `model`."""
    return {
        "command": "rescore",
        "model": played.get("model"),
        "reward": _code_identity("reward", rewards),
        "reward_model": recipe.reward_model,
        "reference_column": recipe.reference_column,
        "weights": _weights(recipe, ["reward_model"]),
    }


def chat_options(recipe: Recipe) -> dict[str, Any]:
    """The fields of a recipe that say how a conversation becomes tokens."""
    names = ("chat_template", "template_kwargs", "response_format", "processor_kwargs")
    return {name: vars(recipe)[name] for name in names}


def with_recorded_defaults(recipe: Recipe, out: str | PathLike[str] | None) -> Recipe:
    """Keep the old defaults for a run in `out` that release 0.1.0 began. Call it after `check_trainable`."""
    if not out or not Path(out, "run.json").exists():
        return recipe
    recorded = read_identity(Path(out))
    if "weights" in recorded:  # only later releases write this
        return recipe
    kept = {
        name: old
        for name, old in OLD_DEFAULTS.items()
        if recorded.get(name, old) == old and getattr(recipe, name) == getattr(Settings, name)
    }
    return recipe.override(**kept)


def former_hashes(path: Path, what: dict[str, Any], task_sets: dict[str, TaskSet | None]) -> dict[str, Any]:
    """The hashes that version 0.1 stored in `path` for these same rows, where it hashed them in another way."""
    stored = read_identity(path) if (path / "run.json").exists() else {}
    differing = {name: rows for name, rows in task_sets.items() if rows and stored.get(name, what[name]) != what[name]}
    return {
        name: stored[name] for name, rows in differing.items() if stored[name] == {"hash": rows.former_fingerprint()}
    }


@contextmanager
def watching_state(recipe: Recipe, tasks: TaskSet) -> Iterator[None]:
    """Around a run. What the user's code changes meanwhile will not make it another recipe for a second call."""
    with ExitStack() as stack:
        for name, value in _code(recipe, tasks).items():
            stack.enter_context(noticing_state(name, value))
        yield


def _code(recipe: Recipe, tasks: TaskSet | None) -> dict[str, Any]:
    sources = tasks.sources if tasks else []
    return {
        "agent": [source.agent or recipe.agent for source in sources],
        "reward": [source.reward or recipe.reward for source in sources],
        **{name: getattr(recipe, name) for name in _TRAINING_FUNCTIONS},
        "chat format": list(chat_options(recipe).values()),
    }


def _code_identity(name: str, value: Any) -> dict[str, Any]:
    return {"hash": source_hash(value), "places": code_fingerprint(name, value)}


def _weights(recipe: Recipe, settings: list[str]) -> dict[str, dict[str, str]]:
    """The fingerprint of each model, by the setting that names it."""
    served = {"model": recipe.endpoint, "teacher": recipe.teacher_url, "reward_model": None}
    found = {}
    for setting in settings:
        name = getattr(recipe, setting)
        if name and Path(name).is_dir():
            found[setting] = folder_fingerprint(Path(name).resolve())
        elif name and not served[setting]:
            found[setting] = hub_fingerprint(name, refresh=setting != "model")  # its config has just been loaded
    return found
