"""Packing sequences as prefix trees, so that a token which several share is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise

import numpy as np

from agentrl.models.attention_blocks import common_length
from agentrl.sampling import derive_seed
from agentrl.trajectory import PlacedImage

PASS_COST = 32
"""A forward pass costs about this many tokens before it has computed any."""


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


def node_keys(ids: Sequence[int], images: Sequence[PlacedImage], stage: int = 0) -> list[int]:
    """What two sequences must agree on to share a node. Equal placeholders part ways where their images differ."""
    keys = list(ids)
    for placed in images:
        keys[placed.start] = -1 - derive_seed(placed.image.digest)
    if stage:
        keys[0] = -1 - derive_seed(keys[0], stage)
    return keys


@dataclass(frozen=True, kw_only=True)
class Branch:
    """One sequence in a tree. Its first `shared` nodes belong to earlier branches."""

    index: int
    path: np.ndarray
    shared: int


def pack_trees(sequences: Sequence[list[int]], budget: int) -> list[list[Branch]]:
    """Split sequences of node keys into trees of at most `budget` nodes, numbered depth first.

    Cuts fall where they repeat the fewest nodes, and then where the trees are most even. A sequence longer than the
    budget gets a tree to itself.
    """
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    arrays = [np.array(sequences[index], np.int64) for index in order]
    shared = [0, *(common_length(*pair) for pair in pairwise(arrays))]
    nodes_before = [0, *accumulate(len(array) - common for array, common in zip(arrays, shared, strict=False))]

    # overhead[end] is the least for the first `end` sequences, whose last tree then begins at begins[end].
    overhead = [0.0]
    begins = [0]
    for end in range(1, len(order) + 1):
        options: list[tuple[float, int]] = []
        for begin in reversed(range(end)):
            size = shared[begin] + nodes_before[end] - nodes_before[begin]
            if size > budget and options:
                break
            imbalance = min(1.0, size / max(budget, 1)) ** 2  # less than a token, so it only breaks ties
            options.append((overhead[begin] + shared[begin] + PASS_COST + imbalance, begin))
        least, begin = min(options)
        overhead.append(least)
        begins.append(begin)

    trees = []
    end = len(order)
    while end:
        tree: list[Branch] = []
        path = np.empty(0, np.int64)
        size = 0
        for rank in range(begins[end], end):
            common = shared[rank] if tree else 0
            fresh = np.arange(size, size + len(arrays[rank]) - common)
            path = np.concatenate([path[:common], fresh])
            size += len(fresh)
            tree.append(Branch(index=order[rank], path=path, shared=common))
        trees.append(tree)
        end = begins[end]
    return trees[::-1]
