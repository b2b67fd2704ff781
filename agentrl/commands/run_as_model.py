"""Turning a run or a checkpoint, given as a model, into a model's folder that every engine and rank can load."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock

from agentrl.chat import ChatFormat
from agentrl.chat.exported import save_chat_files
from agentrl.errors import ConfigError
from agentrl.identity.saved_step import STARTING, SavedStep, finished_model, run_named_by
from agentrl.models.pretrained import load_processor
from agentrl.recipe import Recipe
from agentrl.runs.checksums import read_record, seal
from agentrl.runs.files import publishing
from agentrl.runs.folder import MODEL_RECORD, read_identity, verify_model
from agentrl.trainers.torch.restored import export_checkpoint

_BUILT_SHAPE = {"step": int, "source": str, "key": str}


@contextmanager
def with_whole_models(recipe: Recipe, out: Path | None) -> Iterator[Recipe]:
    """The recipe, with a model's folder wherever it named a run or a checkpoint.

    One that has to be built is kept in `out`, since its checkpoint may be deleted before that run is resumed.
    Without `out`, it lasts until the block ends.
    """
    served = {"model": recipe.endpoint, "teacher": recipe.teacher_url}
    with ExitStack() as stack:
        found = {}
        for setting in STARTING:
            if vars(recipe)[setting] and not served[setting]:
                found[setting] = _whole_model(setting, recipe, out, stack)
                verify_model(Path(found[setting]))
        yield recipe.override(**found)


def described_by(model: str) -> str:
    """A model that has the same config as this one. Nothing is built."""
    if finished := finished_model(model):
        return str(finished)
    saved = SavedStep.named_by(model)
    return saved.base() if saved else model


def _whole_model(setting: str, recipe: Recipe, out: Path | None, stack: ExitStack) -> str:
    name = vars(recipe)[setting]
    kept = out / STARTING[setting] if out else None
    run = run_named_by(name)
    if run and kept and kept.resolve().is_relative_to(run):
        raise ConfigError(
            f"the model comes from the run in {run}, which must stay as it is: choose a folder outside it. "
            "To go on with that run, give it the model that it began with"
        )
    resumed = read_identity(kept.parent) if kept and (kept.parent / "run.json").exists() else None
    if resumed and kept and kept.exists():
        return _built_earlier(name, kept)
    if finished := finished_model(name):
        return str(finished)
    saved = SavedStep.named_by(name)
    if not saved:
        return name
    if kept is None:
        kept = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="agentrl-")), saved.folder.name)
    elif resumed and Path(resumed.get(setting) or "").name != kept.name:
        raise ConfigError(
            f"{kept.parent} holds a different run: its {setting} was {resumed.get(setting)!r} and is now {name!r}. "
            "Undo that, or choose another folder"
        )
    elif kept.exists() and not (kept / MODEL_RECORD).exists():
        raise ConfigError(f"{kept} is in the way of the model that is built from {name}; choose another folder")
    _build(saved, recipe, kept)
    return str(kept)


def _built_earlier(name: str, kept: Path) -> str:
    """The model of a run that is being resumed, if `name` still means it."""
    record = read_record(kept / MODEL_RECORD, _BUILT_SHAPE)
    path = Path(name).resolve()
    checkpoint = Path(record["source"])
    if path in (checkpoint, checkpoint.parent.parent) and not path.exists():  # it, or its whole run, has been deleted
        return str(kept)
    saved = SavedStep.named_by(name)
    if not saved:
        return name
    if saved.key != record["key"]:
        raise ConfigError(
            f"{kept.parent} holds a different run: it began with {record['source']}, and {name} has other weights. "
            f"To go on with it, give it the model {kept}"
        )
    return str(kept)


def _build(saved: SavedStep, recipe: Recipe, folder: Path) -> None:
    saved.verify()
    base = saved.base()
    tokenizer_folder, options = saved.chat(recipe)
    processor = load_processor(str(tokenizer_folder or base), options["processor_kwargs"])
    chat_format = ChatFormat(
        processor,
        chat_template=options["chat_template"],
        template_kwargs=options["template_kwargs"],
        response_format=options["response_format"],
    )
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot use {folder.parent} as a run folder: {error.strerror}") from error
    settings = saved.identity
    with filelock.FileLock(folder.with_name(".building")), publishing(folder) as draft:
        export_checkpoint(saved.folder, base, draft, lora_rank=settings["lora_rank"], lora_alpha=settings["lora_alpha"])
        save_chat_files(processor, chat_format, draft)
        seal(draft / MODEL_RECORD, {"step": saved.step, "source": str(saved.folder), "key": saved.key})
