"""Where tasks come from: what a user may give as `tasks`, and which reader opens it."""

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from agentrl.errors import ConfigError, import_extra
from agentrl.tasks import files
from agentrl.tasks.layout import Layout
from agentrl.tasks.rows import JoinedRows, ListedRows, PickedRows, Rows
from agentrl.tasks.splits import Use, files_by_split
from agentrl.tasks.streams import StreamedRows

_HUB_NAME = re.compile(r"\w[\w-]*(/\w[\w.-]*)?")
_PATTERN = re.compile(r"[*?\[]")
_CARD_CONFIGS = re.compile(rb"^configs:", re.MULTILINE)


@dataclass(frozen=True, eq=False)
class Source:
    """One source of tasks. Making one loads nothing."""

    tasks: Any = field(repr=False)
    """A file, folder or glob, a list of those, a hub data set as `NAME[:CONFIG[:SPLIT]]`, a data set, or dicts."""
    _: KW_ONLY
    name: str | None = None
    """Labels this source's metrics. By default, the name of the file or data set."""
    weight: float = 1.0
    """This source's share of the draws, relative to the others and whatever its size."""
    prompt_column: str | None = None
    config: str | None = None
    split: str | None = None
    """Of a data set or folder, or a workbook's sheet. By default "train", or for held-out rows validation or test."""
    agent: Any = None
    """Replaces the recipe's agent for these tasks."""
    reward: Any = None
    """Replaces the recipe's reward for these tasks."""

    def reads_same(self, other: "Source") -> bool:
        """Whether both name one data set, folder or file, whatever their splits."""
        if not (_is_path(self.tasks) and _is_path(other.tasks)):
            return self.tasks is other.tasks
        (name, config, _), (other_name, other_config, _) = _parts(self), _parts(other)
        return Path(name).resolve() == Path(other_name).resolve() and config == other_config


def default_name(source: Source) -> str:
    if not _is_path(source.tasks) or _is_pattern(_parts(source)[0]):
        return "tasks"
    return files.unpacked_name(Path(_parts(source)[0])).stem


def open_source(source: Source, layout: Layout, use: Use) -> Rows:
    """Read a source, and check its rows as far as that is quick."""
    tasks, label = source.tasks, f"source {source.name!r}"
    if _is_path(tasks):
        return _open_path(source, files.Reader(layout, use))
    if isinstance(tasks, list | tuple) and tasks and all(map(_is_path, tasks)):
        reader = files.Reader(layout, use)
        return JoinedRows([_open_path(replace(source, tasks=path), reader) for path in tasks], label)
    if _is_datasets(tasks, "DatasetDict") or _is_datasets(tasks, "IterableDatasetDict"):
        return _open_object(tasks[use.choose(list(tasks), source.split, label)], label, layout)
    _refuse_splits(source)
    return tasks if isinstance(tasks, Rows) else _open_object(tasks, label, layout)


def _open_path(source: Source, reader: files.Reader) -> Rows:
    name, _, split = _parts(source)
    path = Path(name)
    if path.is_dir():
        return _open_folder(source, reader)
    if _is_pattern(name):
        _refuse_splits(source)
        return JoinedRows([reader.read(each) for each in files.matching(name)], name)
    if path.is_file() or files.is_task_file(path):
        if not files.is_workbook(path):
            _refuse_splits(source)
        return reader.read(path, sheet=split)
    if not (isinstance(source.tasks, str) and _HUB_NAME.fullmatch(name)):
        raise ConfigError(f"{source.tasks} is neither a file, a folder nor the name of a hub data set")
    return _open_data_set(source, reader)


def _open_folder(source: Source, reader: files.Reader) -> Rows:
    """Each file is read as it is alone. `datasets` would guess types, and make 7.0 of `007`."""
    name, config, split = _parts(source)
    folder, card = Path(name), Path(name, "README.md")
    paths = files.within(folder)
    if not paths or any(path.stem == "metadata" for path in paths):  # Arrow files, or a folder of images
        return _open_data_set(source, reader)
    if config or (card.is_file() and _CARD_CONFIGS.search(card.read_bytes())):
        with _loading(source) as datasets:
            listed = datasets.load_dataset_builder(name, config).config.data_files
        splits = {str(each): [Path(path) for path in found] for each, found in listed.items()}
    else:
        splits = files_by_split(folder, paths)

    def read(wanted: str | None) -> Rows:
        chosen = splits[reader.use.choose(list(splits), wanted, name)] if splits or wanted else paths
        return JoinedRows([reader.read(path) for path in chosen], name)

    if split is None or split.isidentifier():
        parts = [read(split)]
    else:  # such as `train[:100]+test`
        whole = {each: read(each) for each in re.findall(r"(?:^|\+)\s*(\w+)", split)}
        with _loading(source) as datasets:
            spans = datasets.ReadInstruction.from_spec(split).to_absolute({k: v.size for k, v in whole.items()})
        parts = [PickedRows(whole[span.splitname], range(span.from_, span.to)) for span in spans]
    return JoinedRows(parts, name, former_digest=partial(_former_digest, source, reader))


def _former_digest(source: Source, reader: files.Reader) -> str:
    """Version 0.1 read a folder with `datasets`. If that cannot read this one, no run began on it."""
    try:
        return _open_data_set(source, reader).digest()
    except ConfigError:
        return ""


def _open_data_set(source: Source, reader: files.Reader) -> Rows:
    name, config, split = _parts(source)
    with _loading(source) as datasets:
        loaded = datasets.load_dataset(name, config, split=split)
    if split is None:
        loaded = loaded[reader.use.choose(list(loaded), None, str(source.tasks))]
    return _open_object(loaded, str(source.tasks), reader.layout)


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


def _is_path(value: Any) -> bool:
    return isinstance(value, str | PathLike)


def _is_pattern(name: str) -> bool:
    return _PATTERN.search(name) is not None and not Path(name).exists()


def _refuse_splits(source: Source) -> None:
    named = _parts(source)[1:] if _is_path(source.tasks) else (source.config, source.split)
    if any(named):
        raise ConfigError(f"source {source.name!r} is not a hub data set or folder, so it has no `config` or `split`")


def _parts(source: Source) -> tuple[str, str | None, str | None]:
    """The name, config and split in `NAME[:CONFIG[:SPLIT]]`. A path that exists is whole, colons and all."""
    text = os.path.expanduser(source.tasks)  # noqa: PTH111 (a hub name is not a path)
    name, config, split = [*([text] if Path(text).exists() else text.split(":", 2)), "", ""][:3]
    return name, source.config or config or None, source.split or split or None


@contextlib.contextmanager
def _loading(source: Source) -> Iterator[Any]:
    """Gives the `datasets` library, and turns its errors into ours."""
    datasets = import_extra("datasets", "hub")
    try:
        yield datasets
    except Exception as error:  # the library has no common base for its errors
        raise ConfigError(
            f"cannot load {source.tasks} as a data set (NAME[:CONFIG[:SPLIT]]), and it is not a file: {error}"
        ) from error
