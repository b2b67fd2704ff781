"""The order of training: sources interleaved by weight, and each one shuffled afresh in every epoch."""

import contextlib
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Self

import numpy as np

from agentrl.errors import ConfigError, TaskError
from agentrl.messages import Task, opening_messages
from agentrl.naming import unused_name
from agentrl.tasks.image_parts import decode_images
from agentrl.tasks.parser import RowParser
from agentrl.tasks.rows import IndexedRows
from agentrl.tasks.source import Source, SourceOpener, default_name
from agentrl.tasks.streams import StreamedRows
from agentrl.tasks.values import columns_named, content_hash


@dataclass(frozen=True, kw_only=True)
class Draw:
    task: Task
    """A fresh copy."""
    id: str
    """A hash of the row: the same in every run and wherever the row stands. Identical rows share it."""
    source: str


class TaskSet:
    def __init__(self, sources: list[Source], opened: list[tuple[IndexedRows, RowParser]], seed: int) -> None:
        self.sources = sources
        self._opened = opened
        self._seed = seed
        weights = [Fraction(str(source.weight)) for source in sources]
        self._shares = [weight / sum(weights[number:]) for number, weight in enumerate(weights)]
        """Each source's share of the draws that the sources before it leave."""
        self._shuffle = functools.lru_cache(maxsize=2 * len(sources))(_shuffle)

    @classmethod
    def load(
        cls,
        spec: Any,
        *,
        seed: int = 0,
        needs_prompt: bool | Callable[[Source], bool] = True,
        answered: bool = False,
        held_out_from: Sequence[Any] | None = None,
    ) -> Self:
        """Open every source of `spec`.

        For held-out rows, `held_out_from` lists what is trained on. A source that has splits then gives its
        validation or test split. If it has neither, and is trained on too, it is refused.
        """
        sources = named_sources(spec)
        opened = []
        trained = [source for each in held_out_from or () if each is not None for source in named_sources(each)]
        for source in sources:
            needed = needs_prompt(source) if callable(needs_prompt) else needs_prompt
            parser = RowParser(column=source.prompt_column, needs_prompt=needed and not answered, answered=answered)
            splits = ["train"] if held_out_from is None else ["validation", "test"]
            if held_out_from is not None and not any(map(source.reads_same, trained)):
                splits.append("train")  # many benchmarks call their only split `train`
            rows = SourceOpener(parser, splits).open(source)
            if not rows.count(1):
                raise ConfigError(f"{rows.label} holds no tasks")
            opened.append((rows, parser))
        return cls(sources, opened, seed)

    @property
    def size(self) -> int | None:
        """The number of tasks in all sources; None if one is a generator or another iterable with no length."""
        sizes = [rows.size for rows, _ in self._opened]
        return None if None in sizes else sum(filter(None, sizes))

    def draw(self, position: int) -> Draw:
        """The task at `position` of the endless training order, which depends on nothing else but the seed.

        Raises TaskError for a bad row that `load` could not see, as in a generator.
        """
        if position < 0:
            raise IndexError(f"position {position} is negative")
        number, earlier = self._interleave(position)
        rows = self._opened[number][0]
        size = rows.size or rows.count(earlier + 1)
        epoch, index = divmod(earlier, size)
        if epoch or rows.size:  # a stream's length is unknown until its first pass ends
            index = int(self._shuffle(f"{self._seed} {number} {epoch}", size)[index])
        return self._read(number, index)

    def once(self) -> Iterator[Draw]:
        """Every task once, in the order given. It never ends on an endless generator."""
        return (read() for read in self.readers())

    def readers(self) -> Iterator[Callable[[], Draw]]:
        """Like `once`, but each task is read by a call of its own, so a bad row does not end the pass."""
        for number, (rows, _) in enumerate(self._opened):
            for index in itertools.count():
                if rows.count(index + 1) <= index:
                    break
                yield functools.partial(self._read, number, index)

    def fingerprint(self) -> str:
        """A hash that changes with the data, its order, the weights and the prompt column; not with names or paths."""
        return self._fingerprint

    @functools.cached_property
    def _fingerprint(self) -> str:
        return self._hash([rows.digest() for rows, _ in self._opened])

    def former_fingerprint(self) -> str:
        """The fingerprint in a run that version 0.1 began. It read folders, and chose episodes, in other ways."""
        return self._hash([rows.former_digest() for rows, _ in self._opened])

    def _hash(self, digests: list[str]) -> str:
        contents = [(digest, parser.column) for digest, (_, parser) in zip(digests, self._opened, strict=True)]
        return content_hash([contents, [str(share) for share in self._shares]])[:32]

    def streams(self) -> dict[Source, StreamedRows]:
        """The sources that are generators, or other iterables with no length."""
        opened = zip(self.sources, self._opened, strict=True)
        return {source: rows for source, (rows, _) in opened if isinstance(rows, StreamedRows)}

    def narrow(self, pick: Callable[[IndexedRows], IndexedRows]) -> Self:
        """The same sources, each with the rows that `pick` makes of its own."""
        return type(self)(self.sources, [(pick(rows), parser) for rows, parser in self._opened], self._seed)

    def vet(self, source: Source, columns: tuple[str, ...], check: Callable[[Task], None]) -> None:
        """Pass every task of a source through `check` from now on. If it has any of `columns`, check it now too."""
        number = self.sources.index(source)
        rows, parser = self._opened[number]
        parser = replace(parser, vet=check)
        self._opened[number] = rows, parser
        if columns_named(tuple(rows.columns), columns):
            rows.check(rows.first(), parser)

    def prompt_hashes(self) -> Iterator[str]:
        """A hash of what each row asks, or of the whole row where an env or an agent decides that.

        It skips bad rows, and reads no generator further than it has been read.
        """
        for rows, parser in self._opened:
            for index in range(rows.taken if isinstance(rows, StreamedRows) else rows.size or 0):
                with contextlib.suppress(ValueError, OSError, RecursionError):
                    task = parser.to_task(rows.row(index), rows.locate(index)[0].folder)
                    has_prompt = parser.needs_prompt or (parser.answered and "messages" in task)
                    messages = opening_messages(task) if has_prompt else []
                    yield content_hash([each["content"] for each in messages if each["role"] == "user"] or task)

    def _interleave(self, position: int) -> tuple[int, int]:
        """Which source has this position, and how many it had before. Of n draws a source takes round(n * share)."""
        for number, share in enumerate(self._shares[:-1]):
            before, after = ((2 * n * share + 1) // 2 for n in (position, position + 1))
            if after > before:
                return number, before
            position -= before
        return len(self._shares) - 1, position

    def _read(self, number: int, index: int) -> Draw:
        rows, parser = self._opened[number]
        holder, index = rows.locate(index)
        try:
            row = holder.row(index)
            name = content_hash(row)[:16]
            task = parser.to_task(row, holder.folder)
            decode_images(task)
            return Draw(id=name, task=task, source=str(self.sources[number].name))
        except (ValueError, OSError, RecursionError) as error:
            raise TaskError(f"{holder.where(index)}: {error}") from error


def _shuffle(key: str, size: int) -> np.ndarray:
    # RandomState, because numpy promises that its streams never change, and a run may resume after an upgrade.
    return np.random.RandomState(list(hashlib.sha256(key.encode()).digest())).permutation(size)


def named_sources(spec: Any) -> list[Source]:
    """The sources of what a user gave as `tasks`, each with a name of its own."""
    if isinstance(spec, list | tuple) and any(isinstance(item, Source) for item in spec):
        if not all(isinstance(item, Source) for item in spec):
            raise ConfigError("tasks mixes Sources with other things: wrap each part in Source(...)")
        sources = list(spec)
    else:
        sources = [spec if isinstance(spec, Source) else Source(spec)]
    taken = [source.name for source in sources if source.name]
    if len(set(taken)) < len(taken):
        raise ConfigError(f"sources need different names, not {taken}")
    for number, source in enumerate(sources):
        if not source.name:
            sources[number] = source = replace(source, name=unused_name(default_name(source), taken))
            taken.append(source.name)
        weight = source.weight
        if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 < weight < math.inf:
            raise ConfigError(f"the weight of source {source.name!r} must be a number above 0, not {weight!r}")
    return sources
