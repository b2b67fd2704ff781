"""Text files of tasks. One pass checks the rows and spools them, so a file edited during a run changes nothing."""

import hashlib
import re
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from agentrl.errors import ConfigError
from agentrl.tasks.layout import Layout
from agentrl.tasks.records import BadLine, Record, csv_records, decode_csv, decode_json, json_records
from agentrl.tasks.rows import FULLY_CHECKED, Rows, Spool

_BATCH_BYTES = 1 << 18


class TextRows(Rows):
    def __init__(self, label: str, decode: Callable[[bytes], Any]) -> None:
        self.label, self._decode = label, decode
        self._spool, self._lines, self._digest = Spool(), array("q"), hashlib.sha256()

    @classmethod
    def read(cls, path: Path, layout: Layout) -> Self:
        tabular = path.suffix.lower() in (".csv", ".tsv")
        rows = cls(str(path), decode_csv if tabular else decode_json)
        try:
            rows._take(csv_records(path) if tabular else json_records(path), layout)
        except BadLine as error:
            raise ConfigError(f"{path}, line {error.args[0]}: {error.args[1]}") from None
        except UnicodeDecodeError as error:
            raise ConfigError(f"{path}, line {_undecodable_line(path)}: not UTF-8; save the file as UTF-8") from error
        return rows

    def row(self, index: int) -> Any:
        return self._decode(self._spool[index])

    def where(self, index: int) -> str:
        return f"{self.label}, line {self._lines[index]}"

    def digest(self) -> str:
        return self._digest.hexdigest()

    def _take(self, records: Iterator[Record], layout: Layout) -> None:
        """Past the first rows, one is checked in full only if it lacks the column that held the last prompt."""
        batch, size, column = [], 0, None
        for index, (line, row, record) in enumerate(records):
            if index < FULLY_CHECKED or type(row) is not dict or (layout.needs_prompt and not row.get(column)):
                try:
                    layout.check(self._decode(record))
                except (ValueError, RecursionError) as error:
                    raise BadLine(line, error) from error
                column = next((name for name in layout.prompt_columns(tuple(row)) if row[name]), None)
            self._lines.append(line)
            batch.append(record)
            size += len(record)
            if size > _BATCH_BYTES:
                self._digest.update(self._spool.extend(batch))
                batch, size = [], 0
        self._digest.update(self._spool.extend(batch))
        self.size = len(self._spool)


def _undecodable_line(path: Path) -> int:
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        return next((number for number, line in enumerate(file, 1) if re.search("[\udc80-\udcff]", line)), 1)
