"""Where tasks come from: what a user may give as `tasks`, and which reader opens it."""

import re
import sys
from collections.abc import Iterable, Mapping, Sized
from dataclasses import KW_ONLY, dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

from agentrl.errors import ConfigError, import_extra
from agentrl.tasks.layout import Layout
from agentrl.tasks.rows import ListedRows, Rows, StreamedRows
from agentrl.tasks.text_files import TextRows

_TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_SUFFIXES = (*_TEXT_SUFFIXES, ".parquet")
_HUB_NAME = re.compile(r"\w[\w-]*(/\w[\w.-]*)?")


@dataclass(frozen=True, eq=False)
class Source:
    """One source of tasks. Making one loads nothing."""

    tasks: Any = field(repr=False)
    """A file, a hub data set as `NAME[:CONFIG[:SPLIT]]`, a `datasets.Dataset`, or a list or iterable of dicts."""
    _: KW_ONLY
    name: str | None = None
    """Labels this source's metrics. By default, the name of the file or data set."""
    weight: float = 1.0
    """This source's share of the draws, relative to the others and whatever its size."""
    prompt_column: str | None = None
    config: str | None = None
    split: str | None = None
    """Of a hub data set; "train" by default."""
    agent: Any = None
    """Replaces the recipe's agent for these tasks."""
    reward: Any = None
    """Replaces the recipe's reward for these tasks."""


def default_name(source: Source) -> str:
    if isinstance(source.tasks, str | PathLike):
        return Path(_hub_parts(source)[0]).stem
    return "tasks"


def open_source(source: Source, *, needs_prompt: bool, answered: bool) -> tuple[Rows, Layout]:
    """Read a source, and check its rows as far as that is quick."""
    tasks, label = source.tasks, f"source {source.name!r}"
    path = Path(tasks).expanduser() if isinstance(tasks, str | PathLike) else None
    layout = Layout(column=source.prompt_column, needs_prompt=needs_prompt, folder=Path.cwd(), answered=answered)
    if path is not None and (path.is_file() or path.suffix.lower() in _SUFFIXES):
        layout = replace(layout, folder=path.absolute().parent)
        _refuse_hub_settings(source)
        return _open_file(path, layout), layout
    if path is not None:
        label, tasks = str(tasks), _load_dataset(source)
    elif _is_datasets(tasks, "DatasetDict") or _is_datasets(tasks, "IterableDatasetDict"):
        if (source.split or "train") not in tasks:
            raise ConfigError(f"{label} has the splits {list(tasks)}: choose one with Source(..., split=)")
        tasks = tasks[source.split or "train"]
    else:
        _refuse_hub_settings(source)
    return _open_object(tasks, label, layout), layout


def _open_file(path: Path, layout: Layout) -> Rows:
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        raise ConfigError(f"{path}: a task file's name must end in one of {', '.join(_SUFFIXES)}")
    try:
        if suffix in _TEXT_SUFFIXES:
            return TextRows.read(path, layout)
        from agentrl.tasks.tables import ParquetRows

        return ParquetRows.read(path, layout)
    except OSError as error:
        raise ConfigError(f"cannot read the task file {path}: {error.strerror or error}") from error


def _open_object(tasks: Any, label: str, layout: Layout) -> Rows:
    if _is_datasets(tasks, "Dataset"):
        from agentrl.tasks.tables import DatasetRows

        return DatasetRows.read(tasks, label, layout)
    if isinstance(tasks, Mapping | bytes) or not isinstance(tasks, Iterable):
        raise ConfigError(
            f"{label} must be a file, a data set, or a list or iterable of dicts, not a {type(tasks).__name__}"
        )
    if isinstance(tasks, Sized):
        return ListedRows.read(tasks, label, layout)
    return StreamedRows.read(tasks, label, layout, padded=_is_datasets(tasks, "IterableDataset"))


def _is_datasets(value: Any, kind: str) -> bool:
    return "datasets" in sys.modules and isinstance(value, getattr(sys.modules["datasets"], kind))


def _refuse_hub_settings(source: Source) -> None:
    if source.config or source.split:
        raise ConfigError(f"source {source.name!r} is not a hub data set, so it has no `config` or `split`")


def _hub_parts(source: Source) -> tuple[str, str | None, str]:
    name, config, split = [*str(source.tasks).split(":", 2), "", ""][:3]
    return name, source.config or config or None, source.split or split or "train"


def _load_dataset(source: Source) -> Any:
    name, config, split = _hub_parts(source)
    if not Path(name).is_dir() and not (isinstance(source.tasks, str) and _HUB_NAME.fullmatch(name)):
        raise ConfigError(f"{source.tasks} is neither a file, a folder nor the name of a hub data set")
    datasets = import_extra("datasets", "hub")
    try:
        return datasets.load_dataset(name, config, split=split)
    except Exception as error:  # the library has no common base for its errors
        raise ConfigError(
            f"cannot load {source.tasks} as a data set (NAME[:CONFIG[:SPLIT]]), and it is not a file: {error}"
        ) from error
