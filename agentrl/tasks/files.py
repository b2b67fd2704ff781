"""Finding task files, and the one reader that opens each of them."""

import glob
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from agentrl.errors import ConfigError
from agentrl.tasks.layout import Layout
from agentrl.tasks.records import decode_json, json_records
from agentrl.tasks.rows import Rows, Spool
from agentrl.tasks.splits import Use
from agentrl.tasks.spreadsheets import csv_records, decode_cells, workbook_records
from agentrl.tasks.text_files import TextRows, read_text

_JSON = (".jsonl", ".ndjson", ".json")
_CSV = (".csv", ".tsv")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_SUFFIXES = (*_JSON, *_CSV, ".parquet", *_WORKBOOKS)
_COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
_NOT_TASKS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "metadata.json")


def unpacked_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSIONS else path


def is_task_file(path: Path) -> bool:
    return unpacked_name(path).suffix.lower() in _SUFFIXES


def is_workbook(path: Path) -> bool:
    return unpacked_name(path).suffix.lower() in _WORKBOOKS


def within(folder: Path) -> list[Path]:
    """The task files in a folder and its subfolders, without hidden files and those that tools leave behind."""
    names = map(Path, glob.glob("**", root_dir=folder, recursive=True))  # noqa: PTH207 (it follows links to folders)
    listed = [name for name in names if not _is_left_over(name)]
    return sorted(folder / name for name in listed if is_task_file(name) and not (folder / name).is_dir())


def matching(pattern: str) -> list[Path]:
    """The task files that a glob matches, and those in the folders that it matches."""
    found: set[Path] = set()
    for path in map(Path, glob.glob(pattern, recursive=True)):  # noqa: PTH207 (Path.glob takes no absolute pattern)
        if path.is_dir():
            found.update(within(path))
        elif is_task_file(path) and not _is_left_over(Path(path.name)):
            found.add(path)
    if not found:
        raise ConfigError(f"no task file matches {pattern}")
    return sorted(found)


def _is_left_over(name: Path) -> bool:
    """Such as a data set's description, `__MACOSX`, or Excel's lock file."""
    return name.name in _NOT_TASKS or any(part.startswith(("__", "~$")) for part in name.parts)


class Reader:
    """Reads the files of one source. They share a spool, so that many files cost no more than one."""

    def __init__(self, layout: Layout, use: Use) -> None:
        self.layout, self.use = layout, use
        self._spool = Spool()

    def read(self, path: Path, sheet: str | None = None) -> Rows:
        if not is_task_file(path):
            raise ConfigError(
                f"{path}: a task file's name must end in one of {', '.join(_SUFFIXES)}, "
                f"with {', '.join(_COMPRESSIONS)} or nothing after it"
            )
        folder = path.absolute().parent
        try:
            with _unpacked(path) as plain:
                return self._rows(plain, str(path), sheet, replace(self.layout, folder=folder)).in_folder(folder)
        except OSError as error:
            raise ConfigError(f"cannot read the task file {path}: {error.strerror or error}") from error

    def _rows(self, path: Path, label: str, sheet: str | None, layout: Layout) -> Rows:
        suffix = path.suffix.lower()
        if suffix == ".parquet":
            from agentrl.tasks.tables import ParquetRows

            return ParquetRows.read(path, label, layout)
        if suffix in _WORKBOOKS:
            return TextRows(workbook_records(path, sheet, layout, self.use), decode_cells, label, layout, self._spool)

        def rows(encoding: str) -> Rows:
            if suffix in _CSV:
                return TextRows(csv_records(path, encoding, layout), decode_cells, label, layout, self._spool)
            return TextRows(json_records(path, encoding), decode_json, label, layout, self._spool)

        return read_text(path, label, rows)


@contextmanager
def _unpacked(path: Path) -> Iterator[Path]:
    """The file itself, or if it is compressed, a temporary copy that is not."""
    if unpacked_name(path) == path:
        yield path
        return
    from xopen import xopen

    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, unpacked_name(path).name)
        try:
            with xopen(path, "rb", threads=0) as packed, copy.open("wb") as file:
                shutil.copyfileobj(packed, file)
        except Exception as error:  # each codec has errors of its own
            raise ConfigError(f"cannot unpack the task file {path}: {error}") from error
        yield copy
