"""Sending the user's code to workers, on machines that may not have its files."""

import importlib.util
import pickle
import sys
from dataclasses import dataclass
from importlib.abc import SourceLoader
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any, Self

import cloudpickle

from agentrl.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class ShippedCode(SourceLoader):
    """What a script, notebook or recipe file defines goes by value. The modules beside it go as source.

    So a module may hold a lock or a connection, and a worker that restarts after an edit runs the code that the run
    began with.
    """

    content: bytes
    search_path: list[str]
    files: dict[str, str]
    """By module."""
    sources: dict[str, bytes]
    """By file."""

    @classmethod
    def of(cls, content: Any) -> Self:
        try:
            pickled = cloudpickle.dumps(content)
        except Exception as error:
            raise ConfigError(
                f"the agent, its tools or the reward cannot be sent to workers: {error}. Create that object where "
                "it is used, or define it in a module that the recipe imports"
            ) from error
        files = _modules_beside_scripts()
        sources = {file: Path(file).read_bytes() if Path(file).is_file() else b"" for file in files.values()}
        search_path = [str(Path(entry).absolute()) for entry in sys.path]
        return cls(content=pickled, search_path=search_path, files=files, sources=sources)

    def load(self) -> Any:
        sys.path += [entry for entry in self.search_path if entry not in sys.path]
        sys.meta_path.insert(0, self)
        try:
            return pickle.loads(self.content)
        except Exception as error:
            raise ConfigError(f"a worker cannot load the agent, its tools or the reward: {error!r}") from error

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return importlib.util.spec_from_loader(fullname, self) if fullname in self.files else None

    def get_filename(self, fullname: str) -> str:
        return self.files[fullname]

    def get_data(self, path: str) -> bytes:
        return self.sources[path] if path in self.sources else Path(path).read_bytes()


def _modules_beside_scripts() -> dict[str, str]:
    """The loaded modules that were found in the working directory, or beside the script or a recipe file."""
    scripts = [sys.modules.get(name) for name in ("__main__", *cloudpickle.list_registry_pickle_by_value())]
    roots = {Path.cwd(), *(Path(file).resolve().parent for s in scripts if (file := getattr(s, "__file__", None)))}
    names = {path.stem for root in roots for path in root.glob("*")} - {"agentrl", "__main__"}
    files = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] not in names:
            continue
        # A namespace package has no file, and goes as an empty one.
        folders = getattr(module, "__path__", ())
        file = getattr(module, "__file__", None) or next((f"{folder}/__init__.py" for folder in folders), "")
        places = [root.joinpath(*name.split(".")) for root in roots]
        if any(
            Path(file).resolve() in (at.with_suffix(".py").resolve(), at.resolve() / "__init__.py") for at in places
        ):
            files[name] = file
    return files
