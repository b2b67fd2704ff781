"""Sequences as parts of a prefix tree, in which a token that several share is computed once."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from agentrl.sampling import derive_seed
from agentrl.trajectory import PlacedImage


@dataclass(frozen=True)
class Span:
    """The part of a sequence that a forward pass computes: `ids[start:len(path)]`. It never cuts an image."""

    ids: Sequence[int]
    images: Sequence[PlacedImage]
    positions: np.ndarray
    """`[axis, token]`, for the whole sequence."""
    path: np.ndarray
    """The slot of each token, from the root."""
    start: int
    stage: int = 0
    """Which rotary frequencies it takes, if they depend on a sequence's length."""
    experts: Sequence[bytes] = ()
    """Those to replay, for the whole sequence."""

    def __len__(self) -> int:
        return len(self.path) - self.start


def image_rows(spans: Sequence[Span], placeholder: int) -> list[tuple[int, int, np.ndarray]]:
    """For each stretch of placeholders in the packed row: its first row, its length, and the path to its end."""
    found = []
    row = 0
    for span in spans:
        depth = span.start
        for is_image, alike in groupby(span.ids[span.start : len(span.path)], placeholder.__eq__):
            length = len(list(alike))
            depth += length
            if is_image:
                found.append((row, length, span.path[:depth]))
            row += length
    return found


def node_keys(
    ids: Sequence[int], images: Sequence[PlacedImage], stage: int = 0, experts: Sequence[bytes] = ()
) -> list[int]:
    """What two sequences must agree on to share a node. Equal placeholders part ways where their images differ."""
    keys = list(ids)
    for placed in images:
        keys[placed.start] = -1 - derive_seed(placed.image.digest)
    if any(experts):  # A token that went to other experts is another node. An image parts only at its start.
        marks = list(experts)
        for placed in images:
            marks[placed.start : placed.end] = [b""] * (placed.end - placed.start)
            marks[placed.start] = b"".join(experts[placed.start : placed.end])
        keys = [key ^ (zlib.crc32(mark) << 30) for key, mark in zip(keys, marks, strict=True)]
    if stage:
        keys[0] = -1 - derive_seed(keys[0], stage)
    return keys
