"""Finding task files, and choosing the split of a folder, workbook or data set to read."""

import glob
import re
from collections.abc import Collection
from pathlib import Path

from agentrl.errors import ConfigError

CSV = (".csv", ".tsv")
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
SUFFIXES = (".jsonl", ".ndjson", ".json", *CSV, ".parquet", *WORKBOOKS)
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
_NOT_TASKS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "metadata.json")
_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "heldout", "holdout"), "test"),
}


def unpacked_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def suffix_of(path: Path) -> str:
    """The suffix that names the file's format: `.csv` for `Train.CSV.gz`."""
    return unpacked_name(path).suffix.lower()


def within(folder: Path) -> list[Path]:
    """The task files in a folder and its subfolders, without hidden files and those that tools leave behind."""
    names = map(Path, glob.glob("**", root_dir=folder, recursive=True))  # noqa: PTH207 (it follows links to folders)
    return sorted(folder / name for name in names if _holds_tasks(name) and not (folder / name).is_dir())


def matching(pattern: str) -> list[Path]:
    """The task files that a glob matches, and those in the folders that it matches."""
    found: set[Path] = set()
    for path in map(Path, glob.glob(pattern, recursive=True)):  # noqa: PTH207 (Path.glob takes no absolute pattern)
        if path.is_dir():
            found.update(within(path))
        elif _holds_tasks(Path(path.name)):
            found.add(path)
    if not found:
        raise ConfigError(f"no task file matches {pattern}")
    return sorted(found)


def _holds_tasks(name: Path) -> bool:
    """Whether a file has a known format, and is not a data set's description, in `__MACOSX`, or Excel's lock file."""
    is_left_over = name.name in _NOT_TASKS or any(part.startswith(("__", "~$")) for part in name.parts)
    return suffix_of(name) in SUFFIXES and not is_left_over


def _split_of(name: str) -> str | None:
    """The split that the first telling word of a name stands for: `val-003.jsonl` is validation."""
    words = re.findall("[a-z]+", re.sub("(held|hold)[-_ ]out", r"\1out", name.lower()))
    return next((_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD), None)


def by_split(folder: Path, paths: list[Path]) -> dict[str, list[Path]]:
    """Group a folder's files. One that names no split is for training. If none names one, there are no splits."""
    named = {path: _split_of(str(path.relative_to(folder))) for path in paths}
    splits: dict[str, list[Path]] = {}
    if any(named.values()):
        for path, split in named.items():
            splits.setdefault(split or "train", []).append(path)
    return splits


def choose_split(splits: Collection[str], wanted: str | None, defaults: list[str], label: str) -> str:
    """The split that the user named, or else the first of `defaults` that exactly one split stands for."""
    if wanted in splits:
        return str(wanted)
    for kind in [_SPLIT_OF_WORD.get(wanted)] if wanted else defaults:
        fitting = [kind] if kind in splits else [name for name in splits if kind and _split_of(name) == kind]
        if len(fitting) == 1:
            return str(fitting[0])
    advice = "name one, as NAME::SPLIT or with Source(..., split=)"
    if "validation" in defaults and not wanted:
        raise ConfigError(
            f"{label} has no single validation or test split to hold out, only {list(splits)}. "
            f"Give other rows as the held-out ones, or {advice}"
        )
    raise ConfigError(f"{label} has the splits {list(splits)}, and not {wanted or 'train'!r}: {advice}")
