"""Sharing rows among ranks.

Every pass takes as long as the slowest rank's. So equal totals are not enough: ranks should also go through episodes of
like length at the same time. Against that, a group's episodes share their first tokens only on the same rank.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from agentrl.models.layer_kinds import ATTENTION, attention_windows, layer_kinds
from agentrl.models.pieces import grow_tree
from agentrl.models.routers import expert_count
from agentrl.models.tree import node_keys
from agentrl.trainers.stored_batch import BatchRow
from agentrl.trajectory import Segment

Share = list[int]
"""The indices of some rows that go to one rank."""
EVEN_ENOUGH = 1.05
"""No more groups are cut once the busiest rank has at most this much of the mean."""
LITTLE_SHARED = 1.1
"""A group is dealt out row by row if that makes at most this much of its work."""


class RowCost(NamedTuple):
    alone: float
    added: float
    """On a rank that also has the rows before it in its group."""


@dataclass(frozen=True)
class TokenCost:
    """The multiplications that a token takes. Those of attention grow with its depth."""

    matrices: float
    per_key: float
    windows: list[int | None]
    """Of each layer with attention."""
    shares_prefixes: bool = True

    @classmethod
    def of(cls, model: Any, shares_prefixes: bool = True) -> Self:
        text = model.config.get_text_config()
        sizes = text.to_dict()  # a size that differs between layers cannot be read as an attribute
        active = (sizes.get("num_experts_per_tok") or 1) / (expert_count(model.config) or 1)
        matrices = sum(each.numel() * (active if each.ndim == 3 else 1) for each in model.get_decoder().parameters())
        heads = getattr(text, "num_attention_heads", 1)
        width = sizes.get("head_dim") or model.get_input_embeddings().embedding_dim // heads
        kinds = layer_kinds(text)
        windows = zip(kinds, attention_windows(model) or [None] * len(kinds), strict=True)
        return cls(matrices, 2 * heads * width, [each for kind, each in windows if kind in ATTENTION], shares_prefixes)

    def of_group(self, rows: Sequence[Sequence[Segment]]) -> list[RowCost]:
        return [RowCost(self._added([row])[0], added) for row, added in zip(rows, self._added(rows), strict=True)]

    def up_to(self, depth: int) -> float:
        """For the first so many tokens of a sequence."""
        reaches = [min(depth, window or depth) for window in self.windows]
        return self.matrices * depth + self.per_key * sum(reach * (depth - reach / 2) for reach in reaches)

    def _added(self, rows: Sequence[Sequence[Segment]]) -> list[float]:
        owners = [index for index, row in enumerate(rows) for _ in row]
        segments = (each for row in rows for each in row)
        keys = (node_keys(each.peek("ids"), each.peek("images"), experts=each.peek("experts")) for each in segments)
        root, _ = grow_tree(keys, share=self.shares_prefixes)
        costs = [0.0] * len(rows)
        for limb in root.subtree():
            if limb is not root:
                costs[owners[limb.sequence]] += self.up_to(limb.end) - self.up_to(limb.start)
        return costs


def groups(rows: Sequence[BatchRow]) -> list[Share]:
    found: dict[int, Share] = defaultdict(list)
    for index, row in enumerate(rows):
        found[-1 - index if row.group is None else row.group].append(index)
    return list(found.values())


def balanced(groups: Sequence[Share], costs: Mapping[int, RowCost], ranks: int) -> list[Share]:
    """Each rank's rows, the dearest first. Groups are halved as far as that relieves the busiest rank."""

    def cost(piece: Share) -> float:
        return costs[piece[0]].alone + sum(costs[row].added for row in piece[1:])

    def dealt(pieces: list[Share]) -> tuple[list[float], list[Share]]:
        """The dearest piece goes first, always to the rank with the least so far."""
        loads = [0.0] * ranks
        shares = [Share() for _ in range(ranks)]
        for piece in sorted(pieces, key=cost, reverse=True):
            rank = loads.index(min(loads))
            loads[rank] += cost(piece)
            shares[rank] += piece
        return loads, shares

    pieces: list[Share] = []
    for group in groups:
        shares_little = sum(costs[row].alone for row in group) <= LITTLE_SHARED * cost(group)
        pieces += [[row] for row in group] if shares_little else [group]
    loads, best = dealt(pieces)
    least = max(loads)
    for _ in range(4 * ranks):
        divisible = [piece for piece in pieces if len(piece) > 1]
        if not divisible or max(loads) <= EVEN_ENOUGH * sum(loads) / ranks:
            break
        dearest = max(divisible, key=cost)
        pieces.remove(dearest)
        pieces += [dearest[: len(dearest) // 2], dearest[len(dearest) // 2 :]]
        loads, shares = dealt(pieces)
        if max(loads) < least:
            least = max(loads)
            best = shares
    return [sorted(share, key=lambda row: -costs[row].alone) for share in best]
