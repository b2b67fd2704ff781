"""A per-token field of an episode as one array, and back."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from agentrl.trajectory import BYTES


def to_array(values: Sequence[Any], dtype: str) -> np.ndarray:
    """Bytes are stored once for each distinct value: their number, their sizes, each token's choice, then the data."""
    if dtype != BYTES:
        return np.array(values, dtype)
    if not any(values):
        return np.empty(0, np.uint8)
    places = {value: place for place, value in enumerate(dict.fromkeys(values))}
    head = np.array([len(places), *map(len, places), *(places[value] for value in values)], "<u4")
    return np.frombuffer(b"".join([head.tobytes(), *places]), np.uint8)


def from_buffer(buffer: memoryview, dtype: str, tokens: int) -> list[Any]:
    if dtype != BYTES:
        return np.frombuffer(buffer, dtype).tolist()
    if not buffer:
        return [b""] * tokens
    count = int.from_bytes(buffer[:4], "little")
    head = np.frombuffer(buffer, "<u4", 1 + count + tokens)
    edges = np.cumsum([head.nbytes, *head[1 : 1 + count].tolist()]).tolist()
    distinct = [bytes(buffer[start:end]) for start, end in pairwise(edges)]
    return [distinct[place] for place in head[1 + count :].tolist()]
