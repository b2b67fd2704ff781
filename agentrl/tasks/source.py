"""Where tasks come from: what a user may give as `tasks`, and how each kind of source is opened."""

import marshal
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from agentrl.errors import ConfigError, import_extra
from agentrl.tasks import files
from agentrl.tasks.files import choose_split
from agentrl.tasks.json_files import decode_json, json_records
from agentrl.tasks.parser import RowParser
from agentrl.tasks.rows import IndexedRows, JoinedRows, ListedRows, PickedRows, Spool
from agentrl.tasks.spreadsheets import csv_records, workbook_records
from agentrl.tasks.streams import StreamedRows
from agentrl.tasks.text_files import TextRows, read_text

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
        name, config, _ = _parts(self)
        other_name, other_config, _ = _parts(other)
        return Path(name).resolve() == Path(other_name).resolve() and config == other_config


def default_name(source: Source) -> str:
    if not _is_path(source.tasks) or _is_pattern(_parts(source)[0]):
        return "tasks"
    return files.unpacked_name(Path(_parts(source)[0])).stem


class SourceOpener:
    """Opens one source, and checks its rows as far as that is quick."""

    def __init__(self, parser: RowParser, default_splits: list[str]) -> None:
        self._parser = parser
        self._default_splits = default_splits
        self._spool = Spool()  # shared, so that many files cost no more than one

    def open(self, source: Source) -> IndexedRows:
        tasks = source.tasks
        label = f"source {source.name!r}"
        if _is_path(tasks):
            return self._path(source)
        if isinstance(tasks, list | tuple) and tasks and all(map(_is_path, tasks)):
            return JoinedRows([self._path(replace(source, tasks=path)) for path in tasks], label)
        if _is_datasets(tasks, "DatasetDict") or _is_datasets(tasks, "IterableDatasetDict"):
            return self._object(tasks[choose_split(tasks, source.split, self._default_splits, label)], label)
        _refuse_splits(source)
        return tasks if isinstance(tasks, IndexedRows) else self._object(tasks, label)

    def _path(self, source: Source) -> IndexedRows:
        name, _, split = _parts(source)
        path = Path(name)
        if path.is_dir():
            return self._folder(source)
        if _is_pattern(name):
            _refuse_splits(source)
            return JoinedRows([self._file(each) for each in files.matching(name)], name)
        if path.is_file() or files.suffix_of(path) in files.SUFFIXES:
            if files.suffix_of(path) not in files.WORKBOOKS:
                _refuse_splits(source)
            return self._file(path, sheet=split)
        if not (isinstance(source.tasks, str) and _HUB_NAME.fullmatch(name)):
            raise ConfigError(f"{source.tasks} is neither a file, a folder nor the name of a hub data set")
        return self._data_set(source)

    def _file(self, path: Path, sheet: str | None = None) -> IndexedRows:
        suffix = files.suffix_of(path)
        if suffix not in files.SUFFIXES:
            raise ConfigError(
                f"{path}: a task file's name must end in one of {', '.join(files.SUFFIXES)}, "
                f"with {', '.join(files.COMPRESSIONS)} or nothing after it"
            )
        parser = self._parser
        spooled = partial(TextRows, path=path, parser=parser, spool=self._spool)

        def text_rows(file: Path, encoding: str) -> TextRows:
            if suffix in files.CSV:
                return spooled(csv_records(file, encoding, parser), marshal.loads)
            return spooled(json_records(file, encoding), decode_json)

        with _readable(path) as file:
            if suffix == ".parquet":
                from agentrl.tasks.arrow import ParquetRows

                return ParquetRows(file, path, parser)
            if suffix in files.WORKBOOKS:
                return spooled(workbook_records(file, sheet, parser, self._default_splits), marshal.loads)
            return read_text(file, path, partial(text_rows, file))

    def _folder(self, source: Source) -> IndexedRows:
        """Read each file as it is alone. `datasets` would guess types, and make 7.0 of `007`."""
        name, config, split = _parts(source)
        paths = files.within(Path(name))
        if not paths or any(path.stem == "metadata" for path in paths):  # Arrow files, or a folder of images
            return self._data_set(source)
        card = Path(name, "README.md")
        if config or (card.is_file() and _CARD_CONFIGS.search(card.read_bytes())):
            with _loading(source) as datasets:
                listed = datasets.load_dataset_builder(name, config).config.data_files
            splits = {str(each): [Path(path) for path in found] for each, found in listed.items()}
        else:
            splits = files.by_split(Path(name), paths)

        def read(wanted: str | None) -> IndexedRows:
            chosen = splits[choose_split(splits, wanted, self._default_splits, name)] if splits or wanted else paths
            return JoinedRows([self._file(path) for path in chosen], name)

        if split is None or split.isidentifier():
            parts = [read(split)]
        else:  # such as `train[:100]+test`
            whole = {each: read(each) for each in re.findall(r"(?:^|\+)\s*(\w+)", split)}
            with _loading(source) as datasets:
                spans = datasets.ReadInstruction.from_spec(split).to_absolute({k: v.size for k, v in whole.items()})
            parts = [PickedRows(whole[span.splitname], range(span.from_, span.to)) for span in spans]
        return JoinedRows(parts, name, former_digest=partial(self._former_digest, source))

    def _former_digest(self, source: Source) -> str:
        """Version 0.1 read a folder with `datasets`. If that cannot read this one, no run began on it."""
        try:
            return self._data_set(source).digest()
        except ConfigError:
            return ""

    def _data_set(self, source: Source) -> IndexedRows:
        name, config, split = _parts(source)
        with _loading(source) as datasets:
            loaded = datasets.load_dataset(name, config, split=split)
        if split is None:
            loaded = loaded[choose_split(loaded, None, self._default_splits, str(source.tasks))]
        return self._object(loaded, str(source.tasks))

    def _object(self, tasks: Any, label: str) -> IndexedRows:
        if _is_datasets(tasks, "Dataset"):
            from agentrl.tasks.arrow import DatasetRows

            return DatasetRows(tasks, label, self._parser)
        if isinstance(tasks, Mapping | bytes) or not isinstance(tasks, Iterable):
            raise ConfigError(
                f"{label} must be a file, a data set, or a list or iterable of dicts, not a {type(tasks).__name__}"
            )
        if isinstance(tasks, Sized):
            rows: IndexedRows = ListedRows(list(tasks), label)
        else:
            rows = StreamedRows(iter(tasks), label, padded=_is_datasets(tasks, "IterableDataset"))
        rows.check(rows.first(), self._parser)
        return rows


def _is_datasets(value: Any, kind: str) -> bool:
    return "datasets" in sys.modules and isinstance(value, getattr(sys.modules["datasets"], kind))


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_pattern(name: str) -> bool:
    return _PATTERN.search(name) is not None and not Path(name).exists()


def _refuse_splits(source: Source) -> None:
    named = _parts(source)[1:] if _is_path(source.tasks) else (source.config, source.split)
    if any(named):
        raise ConfigError(f"source {source.name!r} is not a hub data set or folder, so it has no `config` or `split`")


def _parts(source: Source) -> tuple[str, str | None, str | None]:
    """The name, config and split in `NAME[:CONFIG[:SPLIT]]`. A path that exists is whole, colons and all."""
    text = os.path.expanduser(source.tasks)  # noqa: PTH111 (a hub name is not a path)
    parts = [text] if Path(text).exists() else text.split(":", 2)
    name, config, split = [*parts, "", ""][:3]
    return name, source.config or config or None, source.split or split or None


@contextmanager
def _readable(path: Path) -> Iterator[Path]:
    """Gives the file itself, or a temporary copy that is not compressed, and turns an OSError into ours."""
    try:
        if files.unpacked_name(path) == path:
            yield path
            return
        from xopen import xopen

        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, files.unpacked_name(path).name)
            try:
                with xopen(path, "rb", threads=0) as packed, copy.open("wb") as file:
                    shutil.copyfileobj(packed, file)
            except Exception as error:  # each codec has errors of its own
                raise ConfigError(f"cannot unpack the task file {path}: {error}") from error
            yield copy
    except OSError as error:
        raise ConfigError(f"cannot read the task file {path}: {error.strerror or error}") from error


@contextmanager
def _loading(source: Source) -> Iterator[Any]:
    """Gives the `datasets` library, and turns its errors into ours."""
    datasets = import_extra("datasets", "hub")
    try:
        yield datasets
    except Exception as error:  # the library has no common base for its errors
        raise ConfigError(
            f"cannot load {source.tasks} as a data set (NAME[:CONFIG[:SPLIT]]), and it is not a file: {error}"
        ) from error
