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
from enum import Enum
from fractions import Fraction
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np
from PIL import Image

from agentrl.images import png_file, stretched

_KIND = "$kind"
_MAX_DEPTH = 100
_MAX_INT_BITS = 10_000  # Python refuses to print integers not much longer than this
_REPR = reprlib.Repr()  # unlike repr(), it survives an object whose __repr__ raises
_REPR.maxother = 10_000


def _array_bytes(array: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return file.getvalue()


_CODECS: dict[str, tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "url": (str, methodcaller("encode", errors="surrogatepass"), methodcaller("decode", errors="surrogatepass")),
    "bytes": (bytes | bytearray, bytes, bytes),
    "array": (np.ndarray, _array_bytes, lambda data: np.load(io.BytesIO(data), allow_pickle=False)),
    "int": (int, hex, lambda text: int(text, 16)),
    "dict": (Mapping, lambda mapping: [list(pair) for pair in mapping.items()], dict),
    "timedelta": (timedelta, lambda span: [span.days, span.seconds, span.microseconds], lambda n: timedelta(*n)),
    "tuple": (tuple, list, tuple),
    "set": (set, partial(sorted, key=repr), set),
    "frozenset": (frozenset, partial(sorted, key=repr), frozenset),
    "datetime": (datetime, str, datetime.fromisoformat),
    "date": (date, str, date.fromisoformat),
    "time": (time, str, time.fromisoformat),
    "decimal": (Decimal, str, Decimal),
    "fraction": (Fraction, str, Fraction),
    "complex": (complex, str, complex),
    "path": (Path, str, Path),
    "uuid": (UUID, str, UUID),
}
"""For each stored kind: its type, a function to a simpler value, and the way back. Bytes are stored as a blob."""


class Encoder:
    """Data URLs, images, bytes and arrays go into `blobs` by digest, so that equal ones can be stored once."""

    def __init__(self) -> None:
        self.blobs: dict[str, bytes] = {}
        self.inexact: list[str] = []
        """The types of the values that will not come back as they were."""

    def encode(self, value: Any, parents: tuple[int, ...] = ()) -> Any:
        """Never fails: what has no encoding, or holds itself, becomes its `repr`."""
        if id(value) in parents or len(parents) > _MAX_DEPTH:
            return self._stand_in(value)
        try:
            return self._encode(value, (*parents, id(value)))
        except Exception:
            return self._stand_in(value)

    def _stand_in(self, value: Any) -> str:
        self.inexact.append(type(value).__qualname__)
        return _REPR.repr(value)

    def _encode(self, value: Any, parents: tuple[int, ...]) -> Any:
        if isinstance(value, Enum) or (isinstance(value, tuple) and type(value) is not tuple):
            self.inexact.append(type(value).__qualname__)
        match value:
            case None | float():
                return value
            case str() if not value.startswith("data:"):
                return value
            case int() if value.bit_length() <= _MAX_INT_BITS:
                return value
            case list():
                return [self.encode(item, parents) for item in value]
            case Mapping() if _KIND not in value and all(isinstance(key, str) for key in value):
                return {key: self.encode(item, parents) for key, item in value.items()}
            case str() if file := _file_in(value):
                return self._blob("file", file) | {"head": value.partition(",")[0]}
            case Image.Image() if value.mode == "RGB" and value.width and value.height:
                return self._blob("png", png_file(value))  # the very file that a message shows it as
            case Image.Image():
                details = {"mode": value.mode, "size": value.size, "palette": value.getpalette()}
                return self._blob("picture", value.tobytes()) | details
        if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.dtype.hasobject):
            return self.encode(value.tolist(), parents)
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            return {_KIND: "tensor", "value": self.encode(value.numpy(force=True), parents)}
        for kind, (cls, simplify, restore) in _CODECS.items():
            if isinstance(value, cls):
                simple = simplify(value)
                if isinstance(simple, bytes):
                    return self._blob(kind, simple)
                if isinstance(simple, str):
                    restore(simple)  # a subclass may print itself in a way that could never be read back
                return {_KIND: kind, "value": self.encode(simple, parents)}
        return self._stand_in(value)

    def _blob(self, kind: str, data: bytes) -> dict[str, Any]:
        digest = hashlib.sha256(data).hexdigest()
        self.blobs[digest] = data
        return {_KIND: kind, "blob": digest}


def _file_in(url: str) -> bytes | None:
    """The file of a data URL, if the URL can be spelled again from it."""
    text = url.partition(",")[2]
    with suppress(ValueError):
        file = base64.b64decode(text)
        if base64.b64encode(file).decode() == text:
            return file
    return None


def decode(value: Any, blobs: Mapping[str, bytes]) -> Any:
    if isinstance(value, list):
        return [decode(item, blobs) for item in value]
    if not isinstance(value, dict):
        return value
    if _KIND not in value:
        return {key: decode(item, blobs) for key, item in value.items()}
    kind = value[_KIND]
    inner: Any = blobs[value["blob"]] if "blob" in value else decode(value["value"], blobs)
    if kind == "file":
        return f"{value['head']},{base64.b64encode(inner).decode()}"
    if kind == "png":
        return Image.open(io.BytesIO(inner), formats=["PNG"]).copy()
    if kind == "picture":
        image = Image.frombytes(value["mode"], tuple(value["size"]), inner)
        if value["palette"]:
            image.putpalette(value["palette"])
        return image
    if kind == "tensor":
        import torch

        return torch.from_numpy(inner)
    _, _, restore = _CODECS[kind]
    return restore(inner)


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
            with suppress(ValueError, SystemError):  # PNG cannot hold an empty image; Pillow 11 raises the latter
                value = stretched(value) if value.mode.startswith(("I", "F")) and value.width else value
                value.convert("RGBA" if value.has_transparency_data else "RGB").save(file := io.BytesIO(), "PNG")
                return "data:image/png;base64," + plain(file.getvalue())
    return plain(value.tolist()) if hasattr(value, "tolist") else str(value)
