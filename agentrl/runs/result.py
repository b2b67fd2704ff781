"""A run that is on disk, finished or not, as a notebook wants it: an object that shows itself, or a DataFrame."""

from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

from agentrl import render
from agentrl.errors import ConfigError, import_extra
from agentrl.runs.folder import RunFolder, verify_model
from agentrl.store import read_episodes


@dataclass(frozen=True, kw_only=True)
class Run:
    folder: Path
    metrics: list[dict[str, Any]] = field(repr=False)
    """The rows of metrics.jsonl."""

    @classmethod
    def load(cls, folder: str | PathLike[str]) -> Self:
        """Read a run's folder. It takes no lock, so the run may still be going."""
        found = RunFolder.open(folder)
        return cls(folder=found.path, metrics=list(found.metrics.rows()))

    @cached_property
    def model(self) -> Path:
        """The trained model and its tokenizer, for `from_pretrained`. It is there once training has finished.

        Its files are checked against their checksums when this is first read."""
        folder = RunFolder.open(self.folder).model
        verify_model(folder)
        return folder

    def _repr_html_(self) -> str:
        return render.standalone(f"The run in {self.folder}", render.curves_html({self.folder.name: self.metrics}))


def dataframe(run: Run | str | PathLike[str], table: Literal["episodes", "metrics", "completions"] = "episodes") -> Any:
    """A pandas DataFrame with a row for each stored episode, each step, or each held-out episode."""
    pandas = import_extra("pandas", "notebook")
    found = RunFolder.open(run.folder if isinstance(run, Run) else run)
    readers = {
        "episodes": lambda: (episode.table_row() for episode in read_episodes(found.store)),
        "metrics": found.metrics.rows,
        "completions": found.completions.rows,
    }
    if table not in readers:
        raise ConfigError(f"table must be one of {', '.join(readers)}, not {table!r:.80}")
    return pandas.DataFrame(list(readers[table]()))
