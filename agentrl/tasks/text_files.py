"""Text files and workbooks. One pass checks the rows and spools them, so a file edited during a run changes nothing."""

import functools
import hashlib
import itertools
import logging
import re
from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from agentrl.errors import ConfigError
from agentrl.tasks.image_parts import ImageError
from agentrl.tasks.parser import RowParser
from agentrl.tasks.rows import FULLY_CHECKED, IndexedRows, Spool

logger = logging.getLogger(__name__)

UTF8 = "utf-8-sig"
MAX_ROW_CHARACTERS = 64 << 20
_BATCH_BYTES = 1 << 18
# The encodings that Excel and Windows write.
_ENCODINGS = ["utf-16", "utf-32", "cp1252", "cp932", "cp949", "gb18030", "big5"]
_OTHER_LATIN = ["cp1250", "cp1254", "cp1257", "cp1258"]
_OTHER_ALPHABETS = ["cp1251", "cp1253", "cp1255", "cp1256", "cp874"]

Record = tuple[int, Any, bytes]
"""The line that a row starts on; the row, quickly parsed; and the bytes that give it exactly."""


class BadLine(Exception):
    """Its arguments are a line number and a cause."""


class TextRows(IndexedRows):
    def __init__(
        self, records: Iterator[Record], decode: Callable[[bytes], Any], path: Path, parser: RowParser, spool: Spool
    ) -> None:
        super().__init__(str(path), 0, (), path.absolute().parent)
        self._decode = decode
        self._spool = spool
        self._start = len(spool)
        self._lines = array("q")
        self._digest = hashlib.sha256()
        try:
            self._take(records, parser)
        except BadLine as error:
            raise ConfigError(f"{path}, line {error.args[0]}: {error.args[1]}") from None

    def row(self, index: int) -> Any:
        return self._decode(self._spool[self._start + index])

    def where(self, index: int) -> str:
        return f"{self.label}, line {self._lines[index]}"

    def digest(self) -> str:
        return self._digest.hexdigest()

    def _take(self, records: Iterator[Record], parser: RowParser) -> None:
        """Spool the records. Past the first, one is checked only if it lacks the column that held the last prompt."""
        batch = []
        batch_bytes = 0
        column = None
        for index, (line, row, record) in enumerate(records, self._start):
            if index < FULLY_CHECKED or type(row) is not dict or (parser.needs_prompt and not row.get(column)):
                try:
                    with suppress(ImageError):
                        parser.to_task(self._decode(record), self.folder)
                except (ValueError, RecursionError) as error:
                    raise BadLine(line, error) from error
                column = parser.filled_column(row)
            self.columns.update(row)
            self._lines.append(line)
            batch.append(record)
            batch_bytes += len(record)
            if batch_bytes > _BATCH_BYTES:
                self._digest.update(self._spool.extend(batch))
                batch = []
                batch_bytes = 0
        self._digest.update(self._spool.extend(batch))
        self.size = len(self._lines)


def read_text(path: Path, label: Path, read: Callable[[str], TextRows]) -> TextRows:
    """Call `read` with the file's encoding: UTF-8, or failing that, the one that chardet finds."""
    with suppress(UnicodeDecodeError):
        return read(UTF8)
    encoding = _guess_encoding(path)
    try:
        rows = read(encoding)
    except UnicodeError as error:
        with path.open(encoding=encoding, errors="replace") as file:
            line = next((number for number, text in enumerate(file, 1) if "\ufffd" in text), 1)
        name = "UTF-8" if encoding == UTF8 else f"UTF-8 or {encoding}"
        raise ConfigError(f"{label}, line {line}: not {name}; save the file as UTF-8") from error
    if not encoding.upper().startswith("UTF"):  # a code page leaves no mark, so it is a guess
        logger.warning("%s is not UTF-8, so it is read as %s. If that is wrong, save it as UTF-8", label, encoding)
    return rows


def _guess_encoding(path: Path) -> str:
    import chardet

    with path.open("rb") as file:
        lines = iter(functools.partial(file.readline, 1 << 16), b"")
        sample = b"".join(itertools.islice((line for line in lines if not line.isascii()), 200))
    marks = re.findall("[^\0-\x7f]", sample.decode(errors="replace"))
    if marks.count("\ufffd") <= len(marks) / 2:
        return UTF8  # It is damaged UTF-8. Any other encoding would garble the parts that are whole.
    # A few stray marks tell chardet too little: it would read the last letter of `café` as Greek.
    has_whole_words = re.search(rb"[\x80-\xff]{3}", sample)
    has_many_accents = len(set(re.findall(rb"[\xa0-\xff]", sample))) >= 4
    plausible = _ENCODINGS + (_OTHER_ALPHABETS if has_whole_words else []) + (_OTHER_LATIN if has_many_accents else [])
    return chardet.detect(sample, include_encodings=plausible)["encoding"] or UTF8
