"""The runs that are shown. They are looked for anew at each request, since runs start, and folders are made again."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from agentrl.errors import ConfigError
from agentrl.runs.folder import RunFolder, read_identity
from agentrl.store.catalog import Catalog
from agentrl.viewer.journals import CachedRows, HeldOut, stamp_of
from agentrl.viewer.listing import Listing


class ShownRun:
    """One whose run.json cannot be read still shows what else it has."""

    def __init__(self, name: str, path: Path, tokenizer: Any = None) -> None:
        self.name = name
        self.stamp = stamp_of(path / "run.json")
        self.problem: str | None = None
        identity = {}
        try:
            identity = read_identity(path)
        except (ConfigError, OSError) as error:
            self.problem = (
                str(error) if self.stamp else f"{path} has no run.json yet. A run writes it once it has loaded."
            )
        self.folder = RunFolder(path, identity)
        self.metrics = CachedRows(self.folder.metrics)
        self.warnings = CachedRows(self.folder.warnings)
        self.stored = Listing(Catalog(self.folder.store), self.tokenizer)
        self.held_out = Listing(HeldOut(self.folder.completions), self.tokenizer)
        self._tokenizer = tokenizer
        self._model = str(identity.get("model") or "")
        self.model_name = Path(self._model).name if Path(self._model).is_absolute() else self._model

    def settings(self) -> dict[str, Any]:
        return {**self.folder.identity, **self.folder.free_settings()}

    def tokenizer(self) -> Any:
        """The run's own, or that of the model it began with if that is on this machine. Nothing is downloaded."""
        if self._tokenizer is None:
            folders = [self.folder.model, self.folder.path / "best", *([Path(self._model)] if self._model else [])]
            # Unlike Path.is_file, this does not raise if the model lies where this user may not look.
            file = next(filter(os.path.isfile, (folder / "tokenizer.json" for folder in folders)), None)
            with suppress(ValueError, OSError):  # not a hub name, or an unreadable cache or tokenizer
                if file := file or _cached_tokenizer(self._model):
                    self._tokenizer = load_tokenizer(file)
        return self._tokenizer


def _cached_tokenizer(model: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    file = try_to_load_from_cache(model, "tokenizer.json")
    return Path(file) if isinstance(file, str) else None


def load_tokenizer(path: Path) -> Any:
    from tokenizers import Tokenizer

    try:
        return Tokenizer.from_file(str(path / "tokenizer.json" if path.is_dir() else path))
    except Exception as error:  # the library raises nothing narrower
        raise ConfigError(f"cannot read a tokenizer.json from {path}: {error}") from error


class RunFinder:
    """Finds the runs in or under some folders."""

    def __init__(self, folders: Sequence[Path], tokenizer: Path | None = None) -> None:
        """Refuses a folder that is no run, holds none, and is not about to become one."""
        for folder in folders:
            if not (_runs_in(folder) or _is_unused(folder)):
                read_identity(folder)  # raises, and names the folder as it was given
        self._folders = [Path(os.path.normpath(folder.absolute())) for folder in folders]
        self._tokenizer = tokenizer and load_tokenizer(tokenizer)
        self._known: dict[Path, ShownRun] = {}
        """In the order that they were first seen, so that a new run changes no other's colour."""

    def find(self) -> dict[str, ShownRun]:
        """By name: the folder's own, or a longer path if two share a name."""
        paths = dict.fromkeys(path for folder in self._folders for path in _runs_in(folder) or [folder])
        root = os.path.commonpath([path.parent for path in paths])
        distinct = len({path.name for path in paths}) == len(paths)
        for path in paths:
            name = path.name if distinct else str(path.relative_to(root))
            run = self._known.get(path)
            if not run or (run.name, run.stamp) != (name, stamp_of(path / "run.json")):
                self._known[path] = ShownRun(name, path, self._tokenizer)
        return {run.name: run for path, run in self._known.items() if path in paths}


def _runs_in(folder: Path) -> list[Path]:
    """A run takes its lock before it loads its model, and writes run.json after."""

    def is_run(path: Path) -> bool:
        return any(os.path.lexists(path / name) for name in ("run.json", ".lock"))

    return [folder] if is_run(folder) else sorted(filter(is_run, folder.glob("*/")))


def _is_unused(folder: Path) -> bool:
    return folder.is_dir() and all(path.name.startswith((".", "starting-")) for path in folder.iterdir())
