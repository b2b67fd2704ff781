"""Any Python value as JSON, without pickle. Rewards read a task back from the store, so common types must survive."""

import base64
import hashlib
import io
import math
import reprlib
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np
from PIL import Image

from agentrl.images import stretched

_KIND = "$kind"
_MAX_DEPTH = 100
_MAX_INT_BITS = 10_000  # Python refuses to print integers not much longer than this
_REPR = reprlib.Repr()  # unlike repr(), it survives an object whose __repr__ raises
_REPR.maxother = 10_000

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
_PRINTED: dict[str, tuple[type, Callable[[str], Any]]] = {
    "datetime": (datetime, datetime.fromisoformat),
    "date": (date, date.fromisoformat),
    "time": (time, time.fromisoformat),
    "decimal": (Decimal, Decimal),
    "fraction": (Fraction, Fraction),
    "complex": (complex, complex),
    "path": (Path, Path),
    "uuid": (UUID, UUID),
}


class Encoder:
    """Data URLs, pictures, bytes and arrays go into `blobs` by digest, so that equal ones can be stored once."""

    def __init__(self) -> None:
        self.blobs: dict[str, bytes] = {}

    def encode(self, value: Any, parents: tuple[int, ...] = ()) -> Any:
        """Never fails: what has no encoding, or holds itself, becomes its `repr`."""
        if id(value) in parents or len(parents) > _MAX_DEPTH:
            return _REPR.repr(value)
        try:
            return self._encode(value, (*parents, id(value)))
        except Exception:
            return _REPR.repr(value)

    def _encode(self, value: Any, parents: tuple[int, ...]) -> Any:
        match value:
            case str() if value.startswith("data:"):
                return self._blob("url", value.encode(errors="surrogatepass"))
            case int() if value.bit_length() > _MAX_INT_BITS:
                return {_KIND: "int", "value": hex(value)}
            case None | str() | int() | float():
                return value
            case list():
                return [self.encode(item, parents) for item in value]
            case Mapping() if _KIND not in value and all(isinstance(key, str) for key in value):
                return {key: self.encode(item, parents) for key, item in value.items()}
            case Mapping():
                return {_KIND: "dict", "value": [self.encode(list(pair), parents) for pair in value.items()]}
            case bytes() | bytearray():
                return self._blob("bytes", bytes(value))
            case timedelta():
                return {_KIND: "timedelta", "value": [value.days, value.seconds, value.microseconds]}
            case Image.Image():
                details = {"mode": value.mode, "size": value.size, "palette": value.getpalette()}
                return self._blob("picture", value.tobytes()) | details
            case np.ndarray() if not value.dtype.hasobject:
                np.save(file := io.BytesIO(), value, allow_pickle=False)
                return self._blob("array", file.getvalue())
            case np.ndarray() | np.generic():
                return self.encode(value.tolist(), parents)
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            return {_KIND: "tensor", "value": self.encode(value.numpy(force=True), parents)}
        for kind, collection in _COLLECTIONS.items():
            if isinstance(value, collection):
                return {_KIND: kind, "value": self.encode(list(value), parents)}
        for kind, (printed, parse) in _PRINTED.items():
            if isinstance(value, printed):
                parse(str(value))  # a subclass may print itself in a way that could never be read back
                return {_KIND: kind, "value": str(value)}
        return _REPR.repr(value)

    def _blob(self, kind: str, data: bytes) -> dict[str, Any]:
        digest = hashlib.sha256(data).hexdigest()
        self.blobs[digest] = data
        return {_KIND: kind, "blob": digest}


def decode(value: Any, blobs: Mapping[str, bytes]) -> Any:
    if isinstance(value, list):
        return [decode(item, blobs) for item in value]
    if not isinstance(value, dict):
        return value
    if _KIND not in value:
        return {key: decode(item, blobs) for key, item in value.items()}
    kind = value[_KIND]
    inner: Any = blobs[value["blob"]] if "blob" in value else decode(value["value"], blobs)
    match kind:
        case "url":
            return inner.decode(errors="surrogatepass")
        case "int":
            return int(inner, 16)
        case "dict":
            return dict(inner)
        case "bytes":
            return inner
        case "timedelta":
            return timedelta(*inner)
        case "picture":
            picture = Image.frombytes(value["mode"], tuple(value["size"]), inner)
            if value["palette"]:
                picture.putpalette(value["palette"])
            return picture
        case "array":
            return np.load(io.BytesIO(inner), allow_pickle=False)
        case "tensor":
            import torch

            return torch.from_numpy(inner)
    return _COLLECTIONS[kind](inner) if kind in _COLLECTIONS else _PRINTED[kind][1](inner)


def plain(value: Any) -> Any:
    """A decoded value as strict JSON, for other programs to read."""
    match value:
        case float() if not math.isfinite(value):
            return None
        case int() if value.bit_length() > _MAX_INT_BITS:
            return hex(value)
        case None | str() | int() | float():
            return value
        case dict():
            return {str(plain(key)): plain(item) for key, item in value.items()}
        case list() | tuple() | set() | frozenset():
            return [plain(item) for item in value]
        case bytes():
            return base64.b64encode(value).decode()
        case date() | time():
            return value.isoformat()
        case Image.Image():
            with suppress(ValueError, SystemError):  # PNG cannot hold an empty picture; Pillow 11 raises the latter
                value = stretched(value) if value.mode.startswith(("I", "F")) and value.width else value
                value.convert("RGBA" if value.has_transparency_data else "RGB").save(file := io.BytesIO(), "PNG")
                return "data:image/png;base64," + plain(file.getvalue())
    return plain(value.tolist()) if hasattr(value, "tolist") else str(value)
