"""Sharing rows among ranks. A group stays together where it can, since its episodes share their first tokens."""

from collections import defaultdict
from collections.abc import Sequence

from agentrl.models.pieces import grow_tree
from agentrl.models.tree import node_keys
from agentrl.trainers.stored_batch import BatchRow
from agentrl.trajectory import Segment

Piece = list[int]
"""The indices of some rows that go to one rank."""


def distinct_tokens(segments: Sequence[Segment]) -> int:
    root, _ = grow_tree(node_keys(segment.ids, segment.images) for segment in segments)
    return root.size


def pieces(rows: Sequence[BatchRow], ranks: int) -> list[Piece]:
    """The groups, of which the largest are halved while a rank would otherwise have nothing."""
    groups: dict[int, Piece] = defaultdict(list)
    for index, row in enumerate(rows):
        groups[-1 - index if row.group is None else row.group].append(index)
    found = list(groups.values())
    while len(found) < min(ranks, len(rows)):
        largest = max(found, key=len)
        found.remove(largest)
        found += [largest[: len(largest) // 2], largest[len(largest) // 2 :]]
    return found


def balanced(found: Sequence[Piece], costs: Sequence[int], ranks: int) -> list[Piece]:
    """Each rank's rows, in their order. The dearest piece goes first, always to the rank with the least so far."""
    loads = [0] * ranks
    shares = [Piece() for _ in range(ranks)]
    for cost, piece in sorted(zip(costs, found, strict=True), key=lambda pair: -pair[0]):
        rank = loads.index(min(loads))
        loads[rank] += cost
        shares[rank] += piece
    return [sorted(share) for share in shares]
