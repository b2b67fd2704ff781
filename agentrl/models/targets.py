"""Segments as a tree in pieces, and the tokens and targets of each pass over it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from agentrl.models.hardware import upload
from agentrl.models.pieces import Limb, TreePiece, cut_tree, down_and_up, grow_tree, one_each
from agentrl.models.policy import Policy
from agentrl.models.tree import Span, node_keys
from agentrl.models.walk import PackedRow
from agentrl.trajectory import Segment


class _Part(NamedTuple):
    """The sampled tokens of a segment that one rotary stage predicts. With most models, that is all of them."""

    segment: Segment
    depths: np.ndarray
    tokens: list[tuple[int, float, bytes]]
    """Each one's id, temperature and allowed set."""
    first_place: int
    completes: range
    """The places of the whole segment, if this is its last part."""


@dataclass(frozen=True, kw_only=True)
class Targets:
    """The sampled tokens that a pass predicts. Those with the same node and way of sampling read one row of logits."""

    rows: list[int]
    temperatures: Tensor
    allowed: list[bytes]
    readers: Tensor
    """For each target, its row of logits. It stays on the host, which cuts the logits into chunks by it."""
    ids: Tensor
    places: Tensor


class SegmentTree:
    def __init__(self, policy: Policy, parts: list[_Part], stage: int, budget: int) -> None:
        self._policy = policy
        self._parts = parts
        self._stage = stage
        # The last sampled token is only a target, and whatever follows it predicts nothing that is trained.
        keys = (_keys(part.segment)[: part.depths[-1]] for part in parts)
        root, lasts = grow_tree(keys, share=policy.shares_prefixes)
        images = [part.segment.peek("images") for part in parts]
        self.size = root.size
        self.pieces = cut_tree(root, budget, images) if policy.shares_prefixes else one_each(root)
        stacked = [piece for piece, _ in down_and_up(self.pieces) if piece.stem or piece.depth]
        self.deepest = max((piece.depth + piece.size for piece in stacked), default=0)
        self._ending: dict[Limb, list[_Part]] = defaultdict(list)
        self._predicted: dict[Limb, list[tuple[_Part, range]]] = defaultdict(list)
        for part, limb in zip(parts, lasts, strict=True):
            self._ending[limb].append(part)
            stop = len(part.depths)
            while stop and limb.parent:
                start = int(part.depths.searchsorted(limb.start, "right"))
                self._predicted[limb].append((part, range(start, stop)))
                stop = start
                limb = limb.parent

    def places_ending_in(self, piece: TreePiece) -> np.ndarray:
        parts = [part for limb in piece.stem + piece.twigs for part in self._ending.get(limb, ())]
        return np.array(sorted(place for part in parts for place in part.completes), np.int64)

    def spans(self, row: PackedRow) -> list[Span]:
        """The tokens of a pass, in the order of its row."""
        sequences = {limb.sequence for limb in row.limbs}
        segments = {index: _inputs(self._parts[index].segment) for index in sequences}
        positions = {index: self._policy.positions(each.ids, each.images) for index, each in segments.items()}
        spans = []
        for limb in row.limbs:
            own = segments[limb.sequence]
            path = row.paths[limb]
            spans.append(
                Span(own.ids, own.images, positions[limb.sequence], path, limb.start, self._stage, own.experts)
            )
        return spans

    def targets(self, row: PackedRow) -> Targets:
        found = []
        for limb, first_row in row.first_rows.items():
            for part, indices in self._predicted.get(limb, ()):
                for index, depth in zip(indices, part.depths[indices.start : indices.stop].tolist(), strict=True):
                    token, temperature, allowed = part.tokens[index]
                    predictor = first_row + depth - 1 - limb.start, temperature, allowed
                    found.append((predictor, token, part.first_place + index))
        found.sort()
        rows = {predictor: at for at, predictor in enumerate(dict.fromkeys(predictor for predictor, _, _ in found))}
        on_device = partial(upload, dtype=torch.long, device=self._policy.device)
        return Targets(
            rows=[at for at, _, _ in rows],
            temperatures=on_device([temperature for _, temperature, _ in rows], dtype=torch.float32),
            allowed=[allowed for _, _, allowed in rows],
            readers=torch.tensor([rows[predictor] for predictor, _, _ in found], dtype=torch.long),
            ids=on_device([token for _, token, _ in found]),
            places=on_device([place for _, _, place in found]),
        )


def _inputs(segment: Segment) -> Segment:
    """What the model reads, spelled out for one use. Held for all of a forking episode, it would be quadratic."""
    return Segment(ids=segment.peek("ids"), images=segment.peek("images"), experts=segment.peek("experts"))


def _keys(segment: Segment) -> list[int]:
    return node_keys(segment.peek("ids"), segment.peek("images"), experts=segment.peek("experts"))


def segment_trees(policy: Policy, segments: Sequence[Segment], budget: int) -> list[SegmentTree]:
    """A tree for each rotary stage, in rising order. Most models have a single stage."""
    by_stage: dict[int, list[_Part]] = defaultdict(list)
    place = 0
    for segment in segments:
        depths = segment.sampled_positions()
        tokens = zip(*map(segment.sampled, ("ids", "temperatures", "allowed")), strict=True)
        whole = range(place, place + len(depths))
        for stage, alike in groupby(depths, policy.rotary_stage):
            own = np.fromiter(alike, np.int64)
            is_last = place + len(own) == whole.stop
            own_tokens = list(islice(tokens, len(own)))
            by_stage[stage].append(_Part(segment, own, own_tokens, place, whole if is_last else range(0)))
            place += len(own)
    return [SegmentTree(policy, by_stage[stage], stage, budget) for stage in sorted(by_stage)]
