"""What identifies a model wherever it lies: a hash of its files, or its revision on the hub."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from huggingface_hub import try_to_load_from_cache

_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
_DESCRIPTIONS = ("config.json", "*_config.json", "tokenizer.*", "chat_template.*", "vocab.*", "merges.txt")
_WHOLE_BYTES = 2**30
"""Weights up to this size are read whole."""
_EMBEDDING_BYTES = 2**32
_BLOCK = 2**12
_STRIDE = 2**22


def folder_fingerprint(folder: Path) -> dict[str, str]:
    weights = sorted({file for pattern in _WEIGHTS for file in folder.glob(pattern)})
    descriptions = sorted({file for pattern in _DESCRIPTIONS for file in folder.glob(pattern)})
    digest = hashlib.sha256()
    with suppress(OSError):  # loading the model says what is wrong
        is_small = sum(file.stat().st_size for file in weights) <= _WHOLE_BYTES
        for path in weights + descriptions:
            with path.open("rb") as file:
                size = path.stat().st_size
                digest.update(f"{path.name} {size}".encode())
                for start, stop in _whole(0, size) if is_small or path in descriptions else _samples(file, size):
                    digest.update(os.pread(file.fileno(), stop - start, start))
    # A folder of the hub's cache stands for its revision, so a run can go on from there when the hub's model changes.
    revision = {"revision": folder.name} if folder.parent.name == "snapshots" else {}
    return {"hash": digest.hexdigest()[:32]} | revision


def hub_fingerprint(name: str, *, refresh: bool) -> dict[str, str]:
    """A model's revision, or nothing if the hub does not know it. Without `refresh`, only the cache is asked."""
    from agentrl.private_apis.transformers import cached_file  # slow to import, and `rescore` rarely needs it

    with suppress(OSError, ValueError):
        config = cached_file(name, "config.json") if refresh else try_to_load_from_cache(name, "config.json")
        if isinstance(config, str):
            return {"revision": Path(config).parent.name}
    return {}


def _samples(file: BinaryIO, size: int) -> Iterator[tuple[int, int]]:
    """The byte ranges to hash: both ends of every tensor, and a thousandth of the rest."""
    for name, (start, stop) in _tensors(file, size).items():
        # Training changes a tensor throughout or not at all, except an embedding, where a few rows may change.
        if stop - start <= 16 * _BLOCK or ("embed" in name and stop - start <= _EMBEDDING_BYTES):
            yield from _whole(start, stop)
        else:
            yield from ((at, min(at + _BLOCK, stop)) for at in [*range(start, stop, _STRIDE), stop - _BLOCK])


def _tensors(file: BinaryIO, size: int) -> dict[str, tuple[int, int]]:
    """Where each tensor of a safetensors file lies. Any other file counts as one tensor."""
    data = 8 + int.from_bytes(file.read(8), "little")
    if file.name.endswith(".safetensors") and data <= min(size, _WHOLE_BYTES):
        with suppress(ValueError, KeyError, TypeError):
            header = json.loads(file.read(data - 8))
            offsets = {name: header[name]["data_offsets"] for name in header if name != "__metadata__"}
            return {"": (0, data)} | {name: (data + start, data + stop) for name, (start, stop) in offsets.items()}
    return {"": (0, size)}


def _whole(start: int, stop: int) -> Iterator[tuple[int, int]]:
    return ((at, min(at + _STRIDE, stop)) for at in range(start, stop, _STRIDE))
