"""Cutting a prefix tree into pieces that each fit in one pass.

A piece is a stem, which is a stretch of one path, and twigs, which are whole subtrees that hang from the stem or from
its start. The rest of the tree goes on from the stem's end. So only stems are needed again, and they form one path.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from agentrl.models.attention_blocks import common_length
from agentrl.trajectory import PlacedImage


@dataclass(eq=False, kw_only=True)
class Limb:
    """Tokens of the tree with no fork between them."""

    sequence: int
    """One of the sequences that go through it."""
    start: int
    keys: np.ndarray
    parent: "Limb | None" = None
    children: "dict[int, Limb]" = field(default_factory=dict)
    """By their first key."""
    size: int = 0
    """Its tokens and all those below it."""

    @property
    def end(self) -> int:
        return self.start + len(self.keys)

    def split(self, count: int) -> "Limb":
        """Hand the first `count` tokens to a new parent, and return it."""
        assert self.parent
        upper = Limb(sequence=self.sequence, start=self.start, keys=self.keys[:count], parent=self.parent)
        upper.size = self.size
        upper.children[int(self.keys[count])] = self
        self.parent.children[int(self.keys[0])] = upper
        self.parent = upper
        self.start += count
        self.keys = self.keys[count:]
        self.size -= count
        return upper

    def subtree(self) -> Iterator["Limb"]:
        """Depth first."""
        waiting = [self]
        while waiting:
            limb = waiting.pop()
            yield limb
            waiting.extend(reversed(limb.children.values()))


@dataclass(eq=False)
class TreePiece:
    depth: int
    """How many tokens come before it."""
    stem: list[Limb] = field(default_factory=list)
    twigs: list[Limb] = field(default_factory=list)
    """The limbs of its whole subtrees, depth first."""
    children: list["TreePiece"] = field(default_factory=list)
    size: int = 0

    def add_twig(self, limb: Limb) -> None:
        self.twigs += limb.subtree()
        self.size += limb.size


def grow_tree(sequences: Iterable[Sequence[int]], *, share: bool = True) -> tuple[Limb, list[Limb]]:
    """The empty root of a tree of these node keys, and the limb with which each sequence ends."""
    root = Limb(sequence=0, start=0, keys=np.empty(0, np.int64))
    lasts = []
    for index, sequence in enumerate(sequences):
        keys = np.array(sequence, np.int64)
        keys[:1] = keys[:1] if share else index
        limb = root
        while limb.end < len(keys):
            rest = keys[limb.end :]
            first = int(rest[0])
            if first not in limb.children:
                limb.children[first] = Limb(sequence=index, start=limb.end, keys=rest.copy(), parent=limb)
            limb = limb.children[first]
            if (common := common_length(limb.keys, rest)) < len(limb.keys):
                limb = limb.split(common)
        lasts.append(limb)
    for limb in reversed(list(root.subtree())):
        limb.size = len(limb.keys) + sum(child.size for child in limb.children.values())
    return root, lasts


def one_each(root: Limb) -> list[TreePiece]:
    """A piece for each sequence of a tree that shares nothing."""
    return [TreePiece(0, twigs=[limb], size=limb.size) for limb in root.children.values()]


def cut_tree(root: Limb, budget: int, images: Sequence[Sequence[PlacedImage]]) -> list[TreePiece]:
    """The pieces that begin at the root. Each has at most `budget` tokens, except that no image is cut."""
    top = TreePiece(0)
    waiting = [(top, list(root.children.values()))]
    while waiting:
        parent, limbs = waiting.pop()
        piece = TreePiece(limbs[0].start if limbs else 0)
        for limb in sorted(limbs, key=lambda limb: limb.size > budget):
            is_twig = limb.size <= budget
            # A long stem starts afresh if little room is left, since stems that are short make many passes.
            if piece.stem or piece.size + (limb.size if is_twig else budget // 2 + 1) > budget:
                piece = TreePiece(piece.depth)
            if not piece.size:
                parent.children.append(piece)
            if is_twig:
                piece.add_twig(limb)
            else:
                waiting.append((piece, _grow_stem(piece, limb, budget, images)))
    return top.children


def _grow_stem(piece: TreePiece, limb: Limb, budget: int, images: Sequence[Sequence[PlacedImage]]) -> list[Limb]:
    """Fill the piece from a limb whose subtree is too large for it. Returns the limbs that go on from its stem."""
    while True:
        # The stem stops where the rest fits in one piece, since a stem's forward pass is run twice.
        end = limb.start + min(budget - piece.size, limb.size - budget)
        end = next((placed.end for placed in images[limb.sequence] if placed.start < end < placed.end), end)
        if end < limb.end:
            limb = limb.split(end - limb.start)
        piece.stem.append(limb)
        piece.size += len(limb.keys)
        rest = []
        for child in limb.children.values():
            if piece.size + child.size <= budget:
                piece.add_twig(child)
            else:
                rest.append(child)
        if len(rest) != 1 or rest[0].size <= budget or piece.size >= budget:
            return rest
        limb = rest[0]


def down_and_up(pieces: list[TreePiece]) -> Iterator[tuple[TreePiece, bool]]:
    """Each piece before those below it, with True, and again after them, with False."""
    waiting = [(piece, True) for piece in reversed(pieces)]
    while waiting:
        piece, going_down = waiting.pop()
        yield piece, going_down
        if going_down:
            waiting.append((piece, False))
            waiting.extend((child, True) for child in reversed(piece.children))
