"""JSONL, JSON, CSV and TSV. One pass checks every row and spools it, so a file edited during a run changes nothing."""

import csv
import hashlib
import itertools
import json
import marshal
import re
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self, TextIO

from agentrl.errors import ConfigError, TaskError
from agentrl.tasks.layout import Layout
from agentrl.tasks.rows import Rows, Spool
from agentrl.tasks.values import parse_float

MAX_ROW_CHARACTERS = 64 << 20
_CHUNK = 1 << 18

Record = tuple[int, Any, bytes]
"""The line that a row starts on, the row, and the bytes that it can be made from again."""


class _BadLine(Exception):
    """A line number and a cause."""


class TextRows(Rows):
    def __init__(self, label: str, spool: Spool, lines: "array[int]", decode: Callable[[bytes], Any], digest: str):
        self.label, self.size = label, len(spool)
        self._spool, self._lines, self._decode, self._digest = spool, lines, decode, digest

    @classmethod
    def read(cls, path: Path, layout: Layout) -> Self:
        suffix = path.suffix.lower()
        tabular = suffix in (".csv", ".tsv")
        spool, lines, digest = Spool(), array("q"), hashlib.sha256()
        try:
            with path.open(encoding="utf-8-sig") as file:
                records = _csv_records(file) if tabular else _JsonScanner(file).records(lone_object=suffix != ".json")
                for batch in _checked_batches(records, layout, lines):
                    spool.extend(batch)
                    digest.update(b"".join(batch))
        except _BadLine as error:
            raise ConfigError(f"{path}, line {error.args[0]}: {error.args[1]}") from None
        except UnicodeDecodeError as error:
            raise ConfigError(f"{path}, line {_undecodable_line(path)}: not UTF-8; save the file as UTF-8") from error
        return cls(str(path), spool, lines, _decode_csv if tabular else _decode_json, digest.hexdigest())

    def row(self, index: int) -> Any:
        return self._decode(self._spool[index])

    def where(self, index: int) -> str:
        return f"{self.label}, line {self._lines[index]}"

    def digest(self) -> str:
        return self._digest


def _checked_batches(records: Iterator[Record], layout: Layout, lines: "array[int]") -> Iterator[list[bytes]]:
    batch, size = [], 0
    for line, row, record in records:
        try:
            layout.to_task(row)
        except TaskError as error:
            raise _BadLine(line, error) from error
        lines.append(line)
        batch.append(record)
        size += len(record)
        if size > _CHUNK:
            yield batch
            batch, size = [], 0
    yield batch


def _undecodable_line(path: Path) -> int:
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        return next((number for number, line in enumerate(file, 1) if re.search("[\udc80-\udcff]", line)), 1)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"{key!r} appears twice")
            seen.add(key)
    return row


_JSON = json.JSONDecoder(parse_float=parse_float, object_pairs_hook=_without_repeats)
_NOT_SPACE = re.compile(r"\S")


def _decode_json(record: bytes) -> Any:
    return _JSON.decode(record.decode())


class _JsonScanner:
    """Reads one list of values, or values one after another, holding little more than a row at a time."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at = file, "", 0
        self._line, self._counted = 1, 0

    def records(self, *, lone_object: bool) -> Iterator[Record]:
        if self._peek() == "[":
            yield from self._list()
        elif self._peek():
            first = self._value()
            # It might be a task, a wrapper around the tasks, or a table by columns.
            if not self._peek() and not lone_object:
                raise _BadLine(first[0], "expected a list of tasks, or one task a line, but found a single value")
            yield first
            while self._peek():
                yield self._value()

    def _list(self) -> Iterator[Record]:
        self._at += 1
        while self._peek() != "]":
            yield self._value()
            after = self._peek()
            if after == ",":
                self._at += 1
            elif after != "]":
                raise _BadLine(self._line_at(self._at), "not valid JSON: expected ',' or ']'")
        self._at += 1
        if self._peek():
            raise _BadLine(self._line_at(self._at), "not valid JSON: more text follows the list of tasks")

    def _peek(self) -> str:
        """Move to the next character that is not white space. It is empty at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def _value(self) -> Record:
        line = self._line_at(self._at)
        while True:
            try:
                row, end = _JSON.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so more text cannot mend an error that has a line break after it.
                if self._text.find("\n", error.pos) >= 0 or not self._read_more():
                    cause = f"{error.msg.removesuffix(' at')} at {error.doc[error.pos : error.pos + 20]!r}"
                    raise _BadLine(line, f"not valid JSON: {cause}") from error
            except (ValueError, RecursionError) as error:
                raise _BadLine(line, error) from error
        record = self._text[self._at : end].encode()
        self._at = end
        return line, row, record

    def _read_more(self) -> bool:
        line, rest = self._line_at(self._at), self._text[self._at :]
        if len(rest) > MAX_ROW_CHARACTERS:
            raise _BadLine(line, f"a task may have at most {MAX_ROW_CHARACTERS:,} characters")
        more = self._file.read(max(_CHUNK, len(rest)))
        self._text, self._at, self._counted = rest + more, 0, 0
        return bool(more)

    def _line_at(self, position: int) -> int:
        self._line += self._text.count("\n", self._counted, position)
        self._counted = position
        return self._line


def _decode_csv(record: bytes) -> Any:
    return marshal.loads(record)


def _csv_records(file: TextIO) -> Iterator[Record]:
    """Every cell stays text, so `007` and `1e3` are not taken for numbers."""
    names: list[str] = []
    for line, cells in _csv_cells(file):
        if not names:
            header, names = cells, [cell.strip() for cell in cells]
            try:
                _without_repeats([(name, None) for name in names if name])
            except ValueError as error:
                raise _BadLine(line, f"the column {error}") from error
            # An unnamed first column is a data frame's index.
            unnamed = [index for index, name in enumerate(names) if index and not name]
            continue
        if len(cells) != len(names):
            raise _BadLine(line, f"{len(cells)} cells, but the header has {len(names)}: {names}")
        if cells == header:
            raise _BadLine(line, "the header appears again")
        if unnamed and any(cells[index].strip() for index in unnamed):
            raise _BadLine(line, f"a value in a column that has no name; the header is {names}")
        row = dict(zip(names, cells, strict=True))
        row.pop("", None)
        yield line, row, marshal.dumps(row, 2)  # later versions depend on reference counts, which a digest must not


def _csv_cells(file: TextIO) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, split at whichever delimiter the header uses."""
    first, header = next(((number, text) for number, text in enumerate(file, 1) if text.strip()), (1, ""))
    unquoted = re.sub(r'"[^"]*"', "", header)
    delimiter = "\t" if file.name.lower().endswith(".tsv") else max(",;\t|", key=unquoted.count)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    reader = csv.reader(itertools.chain([header], file), delimiter=delimiter, strict=True)
    line = first
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        raise _BadLine(line, f"not valid CSV, look for a stray quote: {error}") from error
