"""Checksums that show whether a run's files are still as they were written."""

import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash

from agentrl.errors import ConfigError

FORMAT = 2
"""Of a record. Format 1 has no checksums. Later formats must keep `checksum` as it is, or they will look damaged."""


class DamagedFile(ConfigError):
    """A file is missing, or is not as it was written."""


def write_record(file: Path, content: Mapping[str, Any]) -> None:
    """Write a small JSON file that carries its format and its own checksum."""
    content = {"format": FORMAT, **content}
    file.write_text(json.dumps(content | {"checksum": _json_checksum(content)}))


def read_record(file: Path, shape: Mapping[str, Any]) -> dict[str, Any]:
    """Read such a file. `shape` gives the type of each key, which is all that can be checked in format 1."""
    try:
        content = json.loads(file.read_bytes())
    except OSError as error:
        raise _unreadable(file, error) from error
    except ValueError as error:
        raise DamagedFile(f"{file} is damaged: {error}") from error
    if not isinstance(content, dict):
        raise DamagedFile(f"{file} is damaged: it is not a JSON object")
    checksum = content.pop("checksum", None)
    version = content.get("format")
    if checksum not in (None, _json_checksum(content)):
        raise DamagedFile(f"{file} is damaged: it does not match its checksum")
    if isinstance(version, int) and version > FORMAT:
        raise ConfigError(f"{file} has format {version}, and this agentrl reads up to format {FORMAT}; upgrade it")
    if version != (FORMAT if checksum else 1) or not _has_shape(content, shape):
        raise DamagedFile(f"{file} is damaged: a key is missing, or has the wrong kind of value")
    return content


def seal(record: Path, content: Mapping[str, Any]) -> None:
    """Write a record that also holds the checksum of every other file in its folder."""
    folder = record.parent
    names = sorted(
        path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file() and path != record
    )
    write_record(record, {**content, "files": _file_checksums(folder, names)})


def verify(record: Path, shape: Mapping[str, Any]) -> dict[str, Any]:
    """Check every file that a sealed record lists, and return the record."""
    content = read_record(record, shape)
    expected = content.get("files", {})  # format 1 lists none
    try:
        found = _file_checksums(record.parent, list(expected))
    except OSError as error:
        raise _unreadable(Path(error.filename or record.parent), error) from error
    for name, checksum in expected.items():
        if found[name] != checksum:
            raise DamagedFile(f"{record.parent / name} is damaged: it does not match its checksum")
    return content


def _json_checksum(content: Mapping[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content).encode())


def _file_checksums(folder: Path, names: list[str]) -> dict[str, str]:
    def checksum(name: str) -> str:
        with (folder / name).open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()

    with ThreadPoolExecutor() as threads:
        return dict(zip(names, threads.map(checksum, names), strict=True))


def _unreadable(file: Path, error: OSError) -> ConfigError:
    """The error to raise. Only a missing file is damage: a passing error must not cost a good checkpoint."""
    if isinstance(error, FileNotFoundError):
        return DamagedFile(f"{file} is missing")
    return ConfigError(f"cannot read {file}: {error.strerror}")


def _has_shape(value: Any, shape: Any) -> bool:
    if isinstance(shape, Mapping):
        return isinstance(value, dict) and all(_has_shape(value.get(key), part) for key, part in shape.items())
    return isinstance(value, shape)
