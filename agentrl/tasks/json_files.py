"""Splitting JSONL and JSON files into rows, each with its line number, in bounded memory."""

import functools
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from pydantic_core import from_json

from agentrl.tasks.text_files import MAX_ROW_CHARACTERS, UTF8, BadLine, Record
from agentrl.tasks.values import parse_float

_CHUNK = 1 << 18
_TOO_LONG = f"a task may have at most {MAX_ROW_CHARACTERS:,} characters"
_NOT_SPACE = re.compile(r"\S")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        repeated = [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]
        raise ValueError(f"{repeated[0]!r} appears twice")
    return row


_EXACT = json.JSONDecoder(parse_float=parse_float, object_pairs_hook=_without_repeats)
_QUICK = json.JSONDecoder()


def decode_json(record: bytes) -> Any:
    return _EXACT.decode(record.decode(UTF8))


def json_records(path: Path, encoding: str) -> Iterator[Record]:
    """Read a list of rows, or one row a line, whatever the suffix: `datasets` writes the latter into `.json`."""
    with path.open("rb", buffering=_CHUNK) as file:
        lines = iter(functools.partial(file.readline, MAX_ROW_CHARACTERS + 1), b"")
        head = list(itertools.islice(lines, 2))
        if encoding == UTF8 and len(head) == 2 and all(_is_object(line) for line in head):
            yield from _line_records(itertools.chain(head, lines))
            return
    del head
    with path.open(encoding=encoding) as text:
        yield from _JsonScanner(text).records(lone_object=path.suffix.lower() != ".json")


def _is_object(line: bytes) -> bool:
    try:
        return line.startswith(b"{") and isinstance(from_json(line), dict)
    except ValueError:
        return False


def _line_records(lines: Iterator[bytes]) -> Iterator[Record]:
    """Read the usual file, with one row a line. This is twice as fast as the scanner."""
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise BadLine(number, _TOO_LONG)
        try:
            row = from_json(line, cache_strings="keys")
        except ValueError:
            if line.isspace():
                continue
            try:
                row = decode_json(line)
            except UnicodeDecodeError:
                raise
            except (ValueError, RecursionError) as error:
                raise _not_json(number, error) from error
        yield number, row, line


def _not_json(line: int, error: Exception) -> BadLine:
    if isinstance(error, json.JSONDecodeError):
        return BadLine(line, f"not valid JSON: {error.msg.removesuffix(' at')} at {error.doc[error.pos :][:20]!r}")
    return BadLine(line, error)


class _JsonScanner:
    """Reads one list of values, or values one after another, holding little more than a row at a time.

    Streaming parsers such as ijson give neither a row's line number nor its exact text, which the digest is made of.
    """

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._text = ""
        self._at = 0  # the position in `_text`
        self._line = 1  # the line of the position `_counted`
        self._counted = 0

    def records(self, *, lone_object: bool) -> Iterator[Record]:
        if self._peek() == "[":
            yield from self._list()
        elif self._peek():
            first = self._value()
            # It might be a task, a wrapper around the tasks, or a table by columns.
            if not self._peek() and not lone_object:
                raise BadLine(first[0], "expected a list of tasks, or one task a line, but found a single value")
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
                raise BadLine(self._line_number(), "not valid JSON: expected ',' or ']'")
        self._at += 1
        if self._peek():
            raise BadLine(self._line_number(), "not valid JSON: more text follows the list of tasks")

    def _peek(self) -> str:
        """Move to the next character that is not white space. It is empty at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def _value(self) -> Record:
        line = self._line_number()
        while True:
            try:
                row, end = _QUICK.raw_decode(self._text, self._at)
                break
            except (ValueError, RecursionError) as error:
                # No JSON token spans lines, so more text cannot mend an error that has a line break after it.
                may_be_cut = isinstance(error, json.JSONDecodeError) and self._text.find("\n", error.pos) < 0
                if not (may_be_cut and self._read_more()):
                    raise _not_json(line, error) from error
        record = self._text[self._at : end].encode()
        self._at = end
        return line, row, record

    def _read_more(self) -> bool:
        line = self._line_number()
        rest = self._text[self._at :]
        if len(rest) > MAX_ROW_CHARACTERS:
            raise BadLine(line, _TOO_LONG)
        more = self._file.read(max(_CHUNK, len(rest)))
        self._text = rest + more
        self._at = self._counted = 0
        return bool(more)

    def _line_number(self) -> int:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line
