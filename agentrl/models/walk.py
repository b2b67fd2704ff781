"""What a model carries from one piece of a tree to the next: a path's keys and values, and its recurrent states."""

from collections.abc import Sequence
from itertools import accumulate, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from agentrl.models.attention import ReadRows, TreePlan
from agentrl.models.flex_kernel import FLEX_DEVICES
from agentrl.models.lasting import Lasting
from agentrl.models.path_attention import PiecePlan, Stack
from agentrl.models.pieces import Limb, TreePiece
from agentrl.models.policy import Policy
from agentrl.models.recurrent import Runs, State
from agentrl.models.sight import LONGEST_GATHER, Sight

EARLIER = -2
"""The slot of every token before the piece. A token of the piece has its row as its slot."""


class PackedRow:
    """A piece's limbs laid end to end, the stem first."""

    def __init__(self, piece: TreePiece, *, with_twigs: bool) -> None:
        self.piece = piece
        self.limbs = piece.stem + piece.twigs if with_twigs else piece.stem
        lengths = [len(limb.keys) for limb in self.limbs]
        self.first_rows = dict(zip(self.limbs, accumulate(lengths, initial=0), strict=False))
        self.size = sum(lengths)
        self.stem = sum(lengths[: len(piece.stem)])
        self.paths: dict[Limb | None, np.ndarray] = {}
        before = np.full(piece.depth, EARLIER)
        for limb, row in self.first_rows.items():
            self.paths[limb] = np.concatenate([self.paths.get(limb.parent, before), row + np.arange(len(limb.keys))])

    def sight(self, device: torch.device) -> Sight:
        depths = np.concatenate([np.arange(limb.start, limb.end) for limb in self.limbs])
        reach = depths + 1
        ends = np.zeros_like(depths)
        for limb in self.limbs[len(self.piece.stem) :]:
            row = self.first_rows[limb]
            parent_row = self.first_rows.get(limb.parent, -1) if limb.parent else -1
            reach[row : row + len(limb.keys)] = reach[parent_row] if parent_row >= self.stem else limb.start
            ends[row : row + len(limb.keys)] = row + limb.size
        return Sight(
            stem=self.stem, depths=depths, reach=reach, horizon=np.arange(self.size) + 1, ends=ends, device=device
        )


class _Entry(NamedTuple):
    stems: int
    """How many came before it."""
    mixer: int
    name: str
    value: Lasting


class _PathStates:
    """Each mixer's state at the end of each stem of the path."""

    def __init__(self) -> None:
        self._stems = 0
        self._entries: list[_Entry] = []
        self._learning: dict[int, dict[int, State]] = {}
        """Those that a pass with gradients has read. They gather the gradient of the pieces below."""

    def push(self, states: dict[int, State]) -> None:
        self._stems += 1
        for mixer, state in states.items():
            self._entries += [_Entry(self._stems, mixer, name, Lasting.copy_of(x)) for name, x in state.items()]

    def last(self) -> dict[int, State]:
        if self._stems in self._learning:
            return self._learning[self._stems]
        states: dict[int, State] = {}
        for _, mixer, name, value in self._last_entries():
            states.setdefault(mixer, {})[name] = value.tensor().requires_grad_(value.dtype.is_floating_point)
        if torch.is_grad_enabled():
            self._learning[self._stems] = states
        return states

    def pop(self) -> dict[int, State]:
        """Returns the last states if they may have a gradient."""
        del self._entries[len(self._entries) - len(self._last_entries()) :]
        self._stems -= 1
        return self._learning.pop(self._stems + 1, {})

    def _last_entries(self) -> list[_Entry]:
        return list(takewhile(lambda entry: entry.stems == self._stems, reversed(self._entries)))[::-1]


class Walk:
    """One model's way through the pieces of a tree. `deepest` is the room that its stacks need."""

    def __init__(self, policy: Policy, deepest: int) -> None:
        self.policy = policy
        self._deepest = deepest
        self._stacks: dict[int, Stack] = {}
        self._states = _PathStates()
        self._after: dict[int, State] = {}
        """What the last pass left at the end of its stem."""
        if policy.last_layer:
            policy.last_layer.install(policy.model)

    def plan(self, row: PackedRow, read: Sequence[int]) -> TreePlan | None:
        """For a pass over a piece that goes on from the end of the path. Only the rows in `read` give an output."""
        policy = self.policy
        if policy.windows is None:
            return None
        plan = self._plan(row)
        # Even if all rows are read: ranks whose graphs differ would start to recompute at different collectives.
        if policy.last_layer:
            plan.read = ReadRows.of(read, row.size, policy.last_layer.number, policy.device)
        return plan

    def _plan(self, row: PackedRow) -> TreePlan:
        policy = self.policy
        paths = [(row.paths[limb], len(limb.keys)) for limb in row.limbs]
        slots = torch.arange(row.size, device=policy.device)
        last = row.stem - 1 if row.stem else None
        runs = Runs(paths, policy.device, self._states.last(), last) if policy.recurrent else None
        self._after = runs.after if runs else {}
        gathers = policy.device.type not in FLEX_DEVICES and max(limb.end for limb in row.limbs) <= LONGEST_GATHER
        if gathers and not (row.stem or row.piece.depth):
            return policy.plan(paths, slots, None, {}, runs)
        shared: tuple[Any, ...] = paths, policy.windows, slots, policy.large_scores, None, {}, runs
        return PiecePlan(*shared, sight=row.sight(policy.device), stacks=self._stacks, capacity=self._deepest)

    def descend(self) -> None:
        """Lengthen the path by the stem that was just computed."""
        self._states.push(self._after)
        self._after = {}

    def ascend(self) -> dict[int, State]:
        """Take the last stem off the path. Returns its states, for `owed`."""
        return self._states.pop()

    def owed(self, states: dict[int, State]) -> list[tuple[Tensor, Tensor]]:
        """The states that the last pass left, each with the gradient that the pieces below gave to its twin."""
        pairs = [(self._after[mixer][name], x.grad) for mixer in states for name, x in states[mixer].items()]
        self._after = {}
        return [(tensor, gradient) for tensor, gradient in pairs if gradient is not None]
