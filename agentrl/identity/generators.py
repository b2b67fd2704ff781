"""Noticing that a generator gives other rows than it gave before a run was stopped."""

import json
from pathlib import Path
from typing import Any

from agentrl.errors import ConfigError
from agentrl.runs.files import publishing
from agentrl.tasks import TaskSet

FORMAT = 1


class GeneratorRecord:
    """A hash of all the rows that a run has taken from each generator. run.json knows only the first few."""

    def __init__(self, folder: Path, *task_sets: TaskSet | None) -> None:
        self._path = folder / "generators" / "taken.json"
        self._streams = [stream for tasks in task_sets if tasks for stream in tasks.streams().values()]
        self._saved: list[dict[str, Any]] = []

    def check(self) -> None:
        """Run each generator as far as it had come, and raise ConfigError if its rows have changed."""
        if not self._streams or not self._path.exists():
            return
        way_out = f"To go on without this check, delete {self._path}"
        try:
            record = json.loads(self._path.read_bytes())
            if record["format"] != FORMAT:
                raise ValueError(f"it has format {record['format']}, and this agentrl reads format {FORMAT}")
            marks = zip(self._streams, record["generators"], strict=True)
            changed = [stream.label for stream, mark in marks if not stream.gives(mark)]
        except ConfigError:  # the generator raised
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ConfigError(f"cannot read {self._path}: {error!r}. {way_out}") from error
        if changed:
            raise ConfigError(
                f"this is a different run: the generator of {changed[0]} gives other tasks than it gave before. "
                f"Seed it, undo the change, or choose another folder. {way_out}"
            )

    def save(self) -> None:
        marks = [stream.mark() for stream in self._streams]
        if marks != self._saved:
            with publishing(self._path) as draft:
                draft.parent.mkdir(exist_ok=True)
                draft.write_text(json.dumps({"format": FORMAT, "generators": marks}))
            self._saved = marks
