"""A store's episodes as one JSONL or Parquet file."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from agentrl.errors import ConfigError
from agentrl.store.atomic import replacing
from agentrl.store.catalog import Catalog
from agentrl.store.cells import StoreError
from agentrl.store.log import writing_to
from agentrl.store.repair import summary

_ROW_GROUP_BYTES = 8 * 2**20
_JSON_COLUMNS = ("task", "messages", "counters", "rewards", "untrained")
"""Their keys differ from row to row, and a Parquet struct would pad each row with the keys of the others."""


def export_episodes(folder: str | Path, file: str | Path) -> int:
    """Write every episode of the store in `folder` to a new file, and return how many there were.

    If the store is damaged, the file gets every whole episode, and a StoreError then says what is lost.
    """
    file = Path(file)
    write = {".jsonl": _write_jsonl, ".parquet": _write_parquet}.get(file.suffix)
    if write is None:
        raise ConfigError(f"cannot export to {file}: the name must end in .jsonl or .parquet")
    if file.exists():
        raise ConfigError(f"{file} already exists; remove it or choose another name")
    catalog = Catalog(Path(folder))
    with writing_to(file), replacing(file) as draft:
        file.parent.mkdir(parents=True, exist_ok=True)
        count = write((episode.exported() for episode in catalog.episodes()), draft)
    if catalog.problems:
        raise StoreError(
            f"wrote the {count} whole episodes to {file}, but the store has losses: {summary(catalog.problems)}"
        )
    return count


def _write_jsonl(rows: Iterable[dict[str, Any]], path: Path) -> int:
    count = 0
    with path.open("w") as file:
        for row in rows:
            file.write(json.dumps(row) + "\n")
            count += 1
    return count


def _write_parquet(rows: Iterable[dict[str, Any]], path: Path) -> int:
    import pyarrow as pa
    import pyarrow.parquet as pq

    segment = pa.struct({"ids": pa.list_(pa.int32()), "mask": pa.list_(pa.int8()), "logprobs": pa.list_(pa.float64())})
    texts = ("id", "group", "task_id", "role", "stop_reason", "error")
    others = {"step": pa.int64(), "reward": pa.float64(), "segments": pa.list_(segment)}
    schema = pa.schema(dict.fromkeys(texts + _JSON_COLUMNS, pa.string()) | others)
    count = size = 0
    group = []
    with path.open("wb") as file, pq.ParquetWriter(file, schema) as writer:
        for row in rows:
            row |= {name: json.dumps(row[name]) for name in _JSON_COLUMNS if name in row}
            row |= {name: row[name].encode(errors="backslashreplace") for name in texts if row.get(name)}
            group.append(pa.RecordBatch.from_pylist([row], schema))
            count += 1
            size += group[-1].nbytes
            if size > _ROW_GROUP_BYTES or len(group) == 1024:
                writer.write_table(pa.Table.from_batches(group))
                group.clear()
                size = 0
        writer.write_table(pa.Table.from_batches(group, schema))
    return count
