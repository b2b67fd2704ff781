"""The set of tokens that a sampler could choose from, as a few bytes. Empty bytes stand for the whole vocabulary.

A small set is a list of ids. A large one is a compressed bitmap: short if it holds few tokens or nearly all of them,
and never much over one bit for each token of the vocabulary.
"""

import zlib
from functools import lru_cache

import numpy as np

_IDS, _BITMAP = b"i", b"b"
MOST_LISTED = 256
CACHED_SETS = 1024
"""A grammar gives the same few sets again and again."""


def from_ids(ids: np.ndarray) -> bytes:
    if len(ids) <= MOST_LISTED:
        return _IDS + np.sort(ids).astype("<u4").tobytes()
    flags = np.zeros(ids.max() + 1, bool)
    flags[ids] = True
    return _compressed(np.packbits(flags, bitorder="little").tobytes())


@lru_cache(CACHED_SETS)
def from_bitmap(bitmap: bytes) -> bytes:
    """Token `i` is bit `i % 8` of byte `i // 8`. A set that recurs is one object, and so takes memory once."""
    octets = np.frombuffer(bitmap, np.uint8)
    if np.count_nonzero(octets) > MOST_LISTED:
        return _compressed(bitmap)
    return from_ids(_set_bits(octets))


def ids_of(allowed: bytes) -> np.ndarray:
    """The ids of a set that is not the whole vocabulary, in rising order."""
    if allowed.startswith(_IDS):
        return np.frombuffer(allowed, "<u4", offset=1).astype(np.int64)
    return _set_bits(np.frombuffer(zlib.decompress(allowed[1:]), np.uint8))


@lru_cache(CACHED_SETS)
def bitmap_of(allowed: bytes, vocabulary: int) -> np.ndarray:
    """The set as a bitmap of just enough bytes for this vocabulary. It is shared, so do not change it."""
    bitmap = np.full(-(-vocabulary // 8), 0 if allowed else 255, np.uint8)
    if allowed.startswith(_BITMAP):
        stored = np.frombuffer(zlib.decompress(allowed[1:]), np.uint8)[: len(bitmap)]
        bitmap[: len(stored)] = stored
    elif allowed:
        ids = ids_of(allowed)
        ids = ids[ids < vocabulary]
        np.bitwise_or.at(bitmap, ids // 8, (1 << ids % 8).astype(np.uint8))
    return bitmap


def _compressed(bitmap: bytes) -> bytes:
    return _BITMAP + zlib.compress(bitmap.rstrip(b"\0"), level=1)


def _set_bits(octets: np.ndarray) -> np.ndarray:
    used = np.flatnonzero(octets)
    rows, bits = np.nonzero(np.unpackbits(octets[used, None], axis=1, bitorder="little"))
    return used[rows] * 8 + bits
