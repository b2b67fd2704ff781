"""The runs that are shown: their names, metrics and tokenizers."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from agentrl.errors import ConfigError
from agentrl.runs.folder import RunFolder, read_identity
from agentrl.store.catalog import Catalog
from agentrl.viewer.held_out import HeldOut
from agentrl.viewer.listing import Listing


class ShownRun:
    def __init__(self, name: str, path: Path, tokenizer: Any = None) -> None:
        self.name = name
        self.folder = RunFolder.open(path)
        self.stored = Listing(Catalog(self.folder.store))
        self.held_out = Listing(HeldOut(self.folder.completions))
        self._tokenizer = tokenizer
        self._model = str(self.folder.identity.get("model"))
        self.model_name = Path(self._model).name if Path(self._model).is_absolute() else self._model

    def tokenizer(self) -> Any:
        """The run's own, or that of the model it began with if that is on this machine. Nothing is downloaded."""
        if self._tokenizer is None:
            folders = (self.folder.model, self.folder.path / "best", Path(self._model))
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


def find_runs(folders: Sequence[Path], tokenizer: Path | None = None) -> dict[str, ShownRun]:
    """The runs in or under these folders, by name: the folder's own, or a longer path if two share a name."""
    found: list[Path] = []
    for folder in folders:
        inside = [] if (folder / "run.json").exists() else sorted(file.parent for file in folder.glob("*/run.json"))
        found += inside or [folder]
    for folder in found:
        read_identity(folder)  # so that an error names the folder as it was given
    paths = list(dict.fromkeys(Path(os.path.normpath(folder.absolute())) for folder in found))
    root = os.path.commonpath([path.parent for path in paths])
    distinct = len({path.name for path in paths}) == len(paths)
    given = tokenizer and load_tokenizer(tokenizer)
    runs = [ShownRun(path.name if distinct else str(path.relative_to(root)), path, given) for path in paths]
    return {run.name: run for run in runs}
