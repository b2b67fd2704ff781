"""The values inside a row: finding them by name, plain copies of them, and a hash that is equal in every process."""

import functools
import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from PIL import Image

from agentrl.errors import TaskError

UNREADABLE = (OSError, SyntaxError, Image.DecompressionBombError)
"""What PIL raises for a bad file."""


@functools.lru_cache(maxsize=1024)
def columns_named(keys: tuple[Any, ...], names: tuple[str, ...]) -> tuple[str, ...]:
    """The keys that have one of these names, in any letter case, in the order of the names."""
    return tuple(key for name in names for key in keys if str(key).strip().lower() == name.lower())


def cell(row: Mapping[str, Any], *names: str) -> Any:
    """The value of the first of these columns that is not null or empty text, or None."""
    for column in columns_named(tuple(row), names):
        if row[column] is not None and row[column] != "":
            return row[column]
    return None


def unpacked(value: Any, name: str) -> Any:
    """Parse a value that is JSON text. CSV and Parquet hold nested values in that way."""
    try:
        return json.loads(value or "null") if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise TaskError(f"`{name}` must be JSON, not {value!r:.60}: {error}") from error


class WrittenFloat(float):
    """A JSON number such as `1e3` or `2.50`: a float whose `str` is what the file says."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


def parse_float(text: str) -> float:
    number = float(text)
    return number if repr(number) == text else WrittenFloat(text)


def plain(value: Any, *, padded: bool = False) -> Any:
    """A copy made of lists and dicts. In `padded` rows a null stands for a key that only other rows have."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict | Mapping):
        return {key: plain(item, padded=padded) for key, item in value.items() if item is not None or not padded}
    if isinstance(value, list):
        return [plain(item, padded=padded) for item in value]
    if hasattr(value, "tolist"):
        return plain(value.tolist(), padded=padded)
    return value


def content_hash(value: Any) -> str:
    try:
        text = _encode(value)
    except TypeError:  # JSON refuses keys that are tuples, or of mixed types
        text = _encode(_with_text_keys(value))
    return hashlib.sha256(text.encode()).hexdigest()


def _with_text_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {repr(key): _with_text_keys(item) for key, item in value.items()}
    return [_with_text_keys(item) for item in value] if isinstance(value, list | tuple) else value


def _describe(value: Any) -> Any:
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, Image.Image):
        try:
            return [value.mode, value.size, value.tobytes()]
        except UNREADABLE:  # its task fails when it is drawn
            return [value.mode, value.size]
    if isinstance(value, Mapping) or hasattr(value, "tolist"):
        return plain(value)
    if isinstance(value, set | frozenset):
        return sorted(map(content_hash, value))
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


_encode = json.JSONEncoder(sort_keys=True, default=_describe).encode
