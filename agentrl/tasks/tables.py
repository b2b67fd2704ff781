"""Parquet files and `datasets.Dataset`s. Rows stay in Arrow's form, on disk, until they are drawn."""

import hashlib
import json
import mmap
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from agentrl.errors import ConfigError
from agentrl.tasks.layout import Layout
from agentrl.tasks.pictures import UNREADABLE, PictureError
from agentrl.tasks.rows import Rows
from agentrl.tasks.values import plain

_BATCH_BYTES = 16 << 20
_HEAD = 100
"""A table's rows share one schema, so only its first rows, and any with no prompt, are checked in full at the start."""


class ParquetRows(Rows):
    def __init__(self, table: pa.Table, mapped: mmap.mmap, label: str, digest: str) -> None:
        self._mapped = mapped
        self._table, self.label, self._digest, self.size = table, label, digest, len(table)
        self._type = pa.struct(table.schema)
        self.columns = set(table.schema.names)

    @classmethod
    def read(cls, path: Path, label: str, layout: Layout) -> Self:
        """Parquet cannot give one row without decoding its neighbours, so it is unpacked once and mapped."""
        suspects: list[int] = []
        with path.open("rb") as file, tempfile.TemporaryFile() as unpacked:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            try:
                parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                with pa.ipc.new_stream(unpacked, parquet.schema_arrow) as writer:
                    start = 0
                    for batch in _batches(parquet):
                        writer.write_batch(batch)
                        suspects += [start + index for index in _lacking_prompt(batch, layout)]
                        start += len(batch)
            except pa.ArrowException as error:
                raise ConfigError(f"{label} is not a readable Parquet file: {error}") from error
            unpacked.flush()
            mapped = mmap.mmap(unpacked.fileno(), 0, access=mmap.ACCESS_READ)
        rows = cls(pa.ipc.open_stream(pa.py_buffer(mapped)).read_all(), mapped, label, digest)
        return rows.check([*range(rows.count(_HEAD)), *suspects], layout)

    def row(self, index: int) -> Any:
        row = self._table.slice(index, 1).to_pylist()[0]
        self._mapped.madvise(mmap.MADV_DONTNEED)  # or scattered reads would make the whole file count as our memory
        return _unpadded(row, self._type)

    def digest(self) -> str:
        return self._digest


class DatasetRows(Rows):
    def __init__(self, dataset: Any, label: str) -> None:
        self._dataset, self.label, self.size = dataset, label, len(dataset)
        self.columns = set(dataset.column_names)

    @classmethod
    def read(cls, dataset: Any, label: str, layout: Layout) -> Self:
        rows = cls(dataset, label)
        rows.check(range(rows.count(_HEAD)), layout)
        for number, batch in enumerate(rows._batches()):
            rows.check([number * 1000 + index for index in _lacking_prompt(batch, layout)], layout)
        return rows

    def row(self, index: int) -> Any:
        try:
            return plain(self._dataset[index], padded=True)
        except UNREADABLE as error:  # the library decodes a row's images as it reads it
            raise PictureError(f"an image cannot be read: {error}") from error

    def digest(self) -> str:
        """Of the contents: the library's own fingerprint changes with a file's path and date."""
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


def _lacking_prompt(batch: pa.RecordBatch | pa.Table, layout: Layout) -> list[int]:
    """The rows in which every column that could hold the prompt is null or empty."""
    lacking = None
    for name in layout.prompt_columns(tuple(batch.schema.names)) if layout.needs_prompt else ():
        column = batch[name]
        if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            empty = pc.or_(pc.equal(column, ""), pc.utf8_is_space(column)).fill_null(True)
        elif pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
            empty = pc.equal(pc.list_value_length(column), 0).fill_null(True)
        else:
            empty = column.is_null()
        lacking = empty if lacking is None else pc.and_(lacking, empty)
    return [] if lacking is None else pc.indices_nonzero(lacking).to_pylist()


def _unpadded(value: Any, kind: pa.DataType) -> Any:
    """Arrow gives every struct the keys of all the others, as nulls. Take them out again."""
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
