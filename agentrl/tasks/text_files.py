"""Text files of tasks. One pass checks the rows and spools them, so a file edited during a run changes nothing."""

import functools
import hashlib
import itertools
import logging
import re
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from agentrl.errors import ConfigError
from agentrl.tasks.layout import Layout
from agentrl.tasks.records import UTF8, BadLine, Record
from agentrl.tasks.rows import FULLY_CHECKED, Rows, Spool

logger = logging.getLogger(__name__)

_BATCH_BYTES = 1 << 18
# The encodings that Excel and Windows write.
_ENCODINGS = ["utf-16", "utf-32", "cp1252", "cp932", "cp949", "gb18030", "big5"]
_OTHER_LATIN = ["cp1250", "cp1254", "cp1257", "cp1258"]
_OTHER_ALPHABETS = ["cp1251", "cp1253", "cp1255", "cp1256", "cp874"]


class TextRows(Rows):
    def __init__(
        self, records: Iterator[Record], decode: Callable[[bytes], Any], label: str, layout: Layout, spool: Spool
    ) -> None:
        self.label, self._decode = label, decode
        self._spool, self._start = spool, len(spool)
        self._lines, self._digest = array("q"), hashlib.sha256()
        self.columns = set()
        try:
            self._take(records, layout)
        except BadLine as error:
            raise ConfigError(f"{label}, line {error.args[0]}: {error.args[1]}") from None

    def row(self, index: int) -> Any:
        return self._decode(self._spool[self._start + index])

    def where(self, index: int) -> str:
        return f"{self.label}, line {self._lines[index]}"

    def digest(self) -> str:
        return self._digest.hexdigest()

    def _take(self, records: Iterator[Record], layout: Layout) -> None:
        """Past the first rows, one is checked in full only if it lacks the column that held the last prompt."""
        batch, size, column = [], 0, None
        for index, (line, row, record) in enumerate(records, self._start):
            if index < FULLY_CHECKED or type(row) is not dict or (layout.needs_prompt and not row.get(column)):
                try:
                    layout.check(self._decode(record))
                except (ValueError, RecursionError) as error:
                    raise BadLine(line, error) from error
                column = next((name for name in layout.prompt_columns(tuple(row)) if row[name]), None)
            self.columns.update(row)
            self._lines.append(line)
            batch.append(record)
            size += len(record)
            if size > _BATCH_BYTES:
                self._digest.update(self._spool.extend(batch))
                batch, size = [], 0
        self._digest.update(self._spool.extend(batch))
        self.size = len(self._lines)


def read_text(path: Path, label: str, read: Callable[[str], Rows]) -> Rows:
    """Call `read` with the file's encoding: UTF-8, or failing that, the one that chardet finds."""
    try:
        return read(UTF8)
    except UnicodeDecodeError:
        encoding = _other_encoding(path)
    try:
        rows = read(encoding)
    except UnicodeError as error:
        line = _undecodable_line(path, encoding)
        name = "UTF-8" if encoding == UTF8 else f"UTF-8 or {encoding}"
        raise ConfigError(f"{label}, line {line}: not {name}; save the file as UTF-8") from error
    if not encoding.upper().startswith("UTF"):  # a code page leaves no mark, so it is a guess
        logger.warning("%s is not UTF-8, so it is read as %s. If that is wrong, save it as UTF-8", label, encoding)
    return rows


def _other_encoding(path: Path) -> str:
    import chardet

    with path.open("rb") as file:
        lines = iter(functools.partial(file.readline, 1 << 16), b"")
        sample = b"".join(itertools.islice((line for line in lines if not line.isascii()), 200))
    marks = re.findall("[^\0-\x7f]", sample.decode(errors="replace"))
    if marks.count("\ufffd") <= len(marks) / 2:
        return UTF8  # with damage in it. Any other encoding would garble all the rest.
    return chardet.detect(sample, include_encodings=_plausible(sample))["encoding"] or UTF8


def _plausible(sample: bytes) -> list[str]:
    """A few stray marks tell chardet too little: it would read the last letter of `café` as Greek."""
    has_whole_words = re.search(rb"[\x80-\xff]{3}", sample)
    has_many_accents = len(set(re.findall(rb"[\xa0-\xff]", sample))) >= 4
    return _ENCODINGS + (_OTHER_ALPHABETS if has_whole_words else []) + (_OTHER_LATIN if has_many_accents else [])


def _undecodable_line(path: Path, encoding: str) -> int:
    with path.open(encoding=encoding, errors="replace") as file:
        return next((number for number, line in enumerate(file, 1) if "\ufffd" in line), 1)
