"""Parquet files and `datasets.Dataset`s. Rows stay in Arrow's form, on disk, until they are drawn."""

import functools
import hashlib
import json
import mmap
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from agentrl.errors import ConfigError
from agentrl.tasks.image_parts import decoding
from agentrl.tasks.parser import RowParser
from agentrl.tasks.rows import IndexedRows
from agentrl.tasks.values import plain

_BATCH_BYTES = 16 << 20
_HEAD = 100
"""A table's rows share one schema, so only its first rows, and any with no prompt, are checked in full at the start."""


class ParquetRows(IndexedRows):
    """Parquet cannot give one row without decoding its neighbours, so the file is unpacked once and mapped."""

    def __init__(self, readable: Path, path: Path, parser: RowParser) -> None:
        suspects: list[int] = []
        size = 0
        with readable.open("rb") as file, tempfile.TemporaryFile() as unpacked:
            self._digest = hashlib.file_digest(file, "sha256").hexdigest()
            try:
                parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                with pa.ipc.new_stream(unpacked, parquet.schema_arrow) as writer:
                    for batch in _batches(parquet):
                        writer.write_batch(batch)
                        suspects += [size + index for index in _lacking_prompt(batch, parser)]
                        size += len(batch)
            except pa.ArrowException as error:
                raise ConfigError(f"{path} is not a readable Parquet file: {error}") from error
            unpacked.flush()
            self._mapped = mmap.mmap(unpacked.fileno(), 0, access=mmap.ACCESS_READ)
        self._table = pa.ipc.open_stream(pa.py_buffer(self._mapped)).read_all()
        self._type = pa.struct(self._table.schema)
        super().__init__(str(path), size, self._table.schema.names, path.absolute().parent)
        self.check([*range(self.count(_HEAD)), *suspects], parser)

    def row(self, index: int) -> Any:
        row = self._table.slice(index, 1).to_pylist()[0]
        self._mapped.madvise(mmap.MADV_DONTNEED)  # or scattered reads would make the whole file count as our memory
        return _unpadded(row, self._type)

    def digest(self) -> str:
        return self._digest


class DatasetRows(IndexedRows):
    def __init__(self, dataset: Any, label: str, parser: RowParser) -> None:
        super().__init__(label, len(dataset), dataset.column_names)
        self._dataset = dataset
        self.check(range(self.count(_HEAD)), parser)
        for number, batch in enumerate(self._batches()):
            self.check([number * 1000 + index for index in _lacking_prompt(batch, parser)], parser)

    def row(self, index: int) -> Any:
        with decoding():  # the library decodes a row's images as it reads the row
            return plain(self._dataset[index], padded=True)

    def digest(self) -> str:
        """Hash the contents. The library's own fingerprint changes with a file's path and date."""
        digest = hashlib.sha256(repr(self._dataset.column_names).encode())
        for table in self._batches():
            for batch in table.combine_chunks().to_batches():
                digest.update(batch.serialize())
        return digest.hexdigest()

    def _batches(self) -> Iterator[pa.Table]:
        return self._dataset.with_format("arrow").iter(1000)


def _batches(parquet: pq.ParquetFile) -> Iterator[pa.RecordBatch]:
    for number in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(number)
        rows = _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
        yield from parquet.iter_batches(min(max(rows, 1), 16384), row_groups=[number], use_threads=False)


def _lacking_prompt(batch: pa.RecordBatch | pa.Table, parser: RowParser) -> list[int]:
    """The rows in which every column that could hold the prompt is null or empty."""
    names = parser.prompt_columns(tuple(batch.schema.names)) if parser.needs_prompt else ()
    empties = [_is_empty(batch[name]) for name in names]
    return pc.indices_nonzero(functools.reduce(pc.and_, empties)).to_pylist() if empties else []


def _is_empty(column: pa.Array) -> pa.Array:
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        return pc.or_(pc.equal(column, ""), pc.utf8_is_space(column)).fill_null(True)
    if pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
        return pc.equal(pc.list_value_length(column), 0).fill_null(True)
    return column.is_null()


def _unpadded(value: Any, kind: pa.DataType) -> Any:
    """Take out the nulls with which Arrow gives every struct the keys of all the others."""
    if value is None:
        return None
    if pa.types.is_struct(kind):
        return {key: _unpadded(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if pa.types.is_map(kind):
        return {key: _unpadded(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_unpadded(item, kind.value_type) for item in value]
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    return value
