"""Splitting CSV files, TSV files and workbooks into rows. Every cell stays text, so `007` is not taken for 7."""

import csv
import datetime
import itertools
import logging
import marshal
import re
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from agentrl.errors import ConfigError
from agentrl.tasks.files import choose_split
from agentrl.tasks.parser import RowParser
from agentrl.tasks.text_files import MAX_ROW_CHARACTERS, BadLine, Record

logger = logging.getLogger(__name__)

Line = tuple[int, list[str]]
"""A line's number, and its cells."""

_TOP = 30
"""The header is looked for among this many lines."""
_QUOTED = re.compile(r'"(?:[^"]|"")+"')


def workbook_records(path: Path, sheet: str | None, parser: RowParser, default_splits: list[str]) -> Iterator[Record]:
    """Read the sheet that holds tasks. Several such sheets are splits, chosen by their names."""
    from python_calamine import CalamineError, SheetVisibleEnum, load_workbook

    try:
        with load_workbook(path) as book:
            names = [each.name for each in book.sheets_metadata if sheet or each.visible == SheetVisibleEnum.Visible]
            sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in names}
    except CalamineError as error:
        raise ConfigError(f"{path} is not a readable workbook: {error}") from error
    tops = {name: [list(map(_text, row)) for row in each.to_python(nrows=_TOP)] for name, each in sheets.items()}
    with_prompts = [name for name, top in tops.items() if any(map(parser.is_header, top))]
    if not sheet:
        names = with_prompts or [name for name, top in tops.items() if top]
    if not names:
        return iter(())
    name = choose_split(names, sheet, default_splits, str(path)) if sheet or len(names) > 1 else names[0]
    header = _find_header(tops[name], parser)
    first_row, _ = sheets[name].start or (0, 0)
    rows = (list(map(_text, row)) for row in sheets[name].to_python()[header:])
    return _records(enumerate(rows, first_row + header + 1))


def _text(value: Any) -> str:
    """A workbook's cell, as it is written when the cell has no special format."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return format(Decimal(f"{value:.15g}"), "f")  # a spreadsheet shows 15 digits
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return str(value)


def _records(lines: Iterator[Line]) -> Iterator[Record]:
    """Name the cells of each line after those of the first."""
    filled = ((line, cells) for line, cells in lines if any(map(str.strip, cells)))
    line, header = next(filled, (1, []))
    names = [cell.strip() for cell in header]
    cells: list[str] = []
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise BadLine(line, f"the column {repeated[0]!r} appears twice")
    unnamed = [index for index, name in enumerate(names) if index and not name]  # the first is a data frame's index
    for line, cells in filled:
        if len(cells) != len(names):
            raise BadLine(line, f"{len(cells)} cells, but the header has {len(names)}: {names}")
        if cells == header:
            raise BadLine(line, "the header appears again")
        if unnamed and any(cells[index].strip() for index in unnamed):
            raise BadLine(line, f"a value in a column that has no name; the header is {names}")
        row = dict(zip(names, cells))  # noqa: B905 (checked above, and the keyword is slow)
        row.pop("", None)
        yield line, row, marshal.dumps(row, 2)  # later versions depend on reference counts, which a digest must not
    if "" in cells and cells[0].strip().lower() in ("total", "totals", "grand total"):
        raise BadLine(line, "this is a spreadsheet's row of totals, not a task: delete it")


def _find_header(top: list[list[str]], parser: RowParser) -> int:
    """The index of the header among a table's first rows. A title or notes may stand above it."""
    widths = [_width(cells) for cells in top]
    first = next((index for index, width in enumerate(widths) if width), 0)

    def is_widest(index: int) -> bool:
        return widths[index] > max(widths[:index], default=0)

    def follows_gap(index: int) -> bool:
        return not widths[index - 1] and any(widths[index + 1 : index + 2])

    for index, cells in enumerate(top):
        if parser.is_header(cells) and (is_widest(index) or follows_gap(index)):
            return index
    # An env's columns may have any names, so only lone cells that are set off from the table are taken for a title.
    wide = next((index for index, width in enumerate(widths) if width > 1), first)
    return wide if wide > first and (follows_gap(wide) or len(top[first]) > 1) else first


def _width(cells: list[str]) -> int:
    """How many cells are filled. The first always counts, since a data frame's index has no name."""
    return 1 + sum(bool(cell.strip()) for cell in cells[1:]) if any(map(str.strip, cells)) else 0


def csv_records(path: Path, encoding: str, parser: RowParser) -> Iterator[Record]:
    return _records(_csv_lines(path, encoding, parser))


def _csv_lines(path: Path, encoding: str, parser: RowParser) -> Iterator[Line]:
    """The lines from the header on, split in the way that the header is."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    is_tsv = path.suffix.lower() == ".tsv"
    with path.open(encoding=encoding) as file:
        top = ["" if re.fullmatch(r"sep=.\n", text) else text for text in itertools.islice(file, _TOP)]
        if not top:
            return
        cells = [next(csv.reader([text], **_dialect(text, is_tsv)), []) for text in top]
        above = _find_header(cells, parser)
        dialect = _dialect(top[above], is_tsv)
        if len(cells[above]) == 1 and is_tsv:
            dialect["delimiter"] = "\t"
        elif len(cells[above]) == 1 and parser.is_header(cells[above]):
            dialect["delimiter"] = "\x1f"  # with one column, a comma is part of the text
        if is_tsv and dialect["delimiter"] == "\t" and _has_plain_quotes(path, encoding, above):
            dialect["quoting"] = csv.QUOTE_NONE
        reader = csv.reader(itertools.chain(top[above:], file), strict=True, **dialect)
        line = above + 1
        try:
            for row in reader:
                yield line, row
                line = above + 1 + reader.line_num
        except csv.Error as error:
            raise BadLine(line, f"not valid CSV, look for a stray quote: {error}") from error


def _dialect(header: str, is_tsv: bool) -> dict[str, Any]:
    bare = re.sub(r'"[^"]*"', "x", header)
    delimiter = "\t" if is_tsv and "\t" in bare else max(",;\t|", key=bare.count)
    return {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in bare}


def _has_plain_quotes(path: Path, encoding: str, above: int) -> bool:
    """Whether the quotes of a TSV file are part of its text, and not put around cells as Excel and pandas do.

    Those quote a cell only if it holds a quote, a tab, a line break or (Excel) a comma, and never leave a quote bare.
    """
    plain = doubled = bare_comma = False
    wrapped_comma = None  # the first line with quotes that only a comma explains
    with path.open(encoding=encoding) as file:
        lines = itertools.islice(enumerate(file, 1), above, None)
        _, header = next(lines)
        if header.startswith('"') or '\t"' in header:
            return False
        for number, line in lines:
            if line.strip() and line.count("\t") != header.count("\t"):
                return False  # a quoted cell holds a tab or a line break
            for cell in line.rstrip("\n").split("\t"):
                if '"' not in cell:
                    bare_comma |= "," in cell
                elif "\t" not in header and cell.startswith('"') and cell.count('"') % 2:
                    raise BadLine(number, "this quote may be text, or open a cell of several lines: use .csv or .jsonl")
                elif not _QUOTED.fullmatch(cell) or not re.search('[",]', cell[1:-1]):
                    plain = True
                elif '"' in cell[1:-1]:
                    doubled = True
                else:
                    wrapped_comma = wrapped_comma or number
    if plain or doubled or not wrapped_comma:
        return plain
    if not bare_comma:
        logger.warning("%s, line %d: took the quotes around a cell for Excel's, and left them out", path, wrapped_comma)
    return bare_comma
