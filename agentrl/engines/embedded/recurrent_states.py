"""The states of recurrent and convolution layers. Each is known by the slot of the last token that it took in.

They lie in one tensor for each layer. Those of the replies being decoded are its first rows, which a step updates in
place. A state moves only when a reply joins or leaves the batch.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from agentrl.engines.embedded.pages import PathPiece
from agentrl.models.recurrent import Mix, State
from agentrl.private_apis.torch import tree_map


class _Prompts(NamedTuple):
    """Pieces of one length, which go through a mixer together."""

    length: int
    sources: Tensor | None
    """The rows of the states that they begin from. None at the start of a sequence."""
    ends: Tensor


class StatePool:
    def __init__(self, capacity: int, device: torch.device) -> None:
        self._device = device
        self.resize(capacity)

    def resize(self, capacity: int) -> None:
        """Free all memory, and set how many states it may come to hold."""
        self.capacity = capacity
        self.layers: list[State] = []
        self.allocated = 0
        self.clear()

    def clear(self) -> None:
        self.rows: dict[int, int] = {}
        """By slot, with the least recently used first."""
        self._lasting: set[int] = set()

    @property
    def bytes_per_state(self) -> int:
        return sum(tensor[0].nbytes for layer in self.layers for tensor in layer.values())

    def keep(self, slot: int) -> None:
        """Let this state outlast the passes that go on from it. It may be one that the coming pass makes."""
        self._lasting.add(slot)

    def forget(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self.rows.pop(slot, None)
            self._lasting.discard(slot)

    def arrange(
        self, decoding: Sequence[PathPiece], width: int, prompts: Sequence[PathPiece], wanted: Sequence[int]
    ) -> tuple[list[PathPiece], "StatePass"]:
        """Make ready for a pass. Returns the decoding pieces in the order that it needs, and its way through mixers.

        The first `width` rows are given to decoding. If states must go, those in `wanted` go last, from its end.
        """
        ordered = self._in_row_order(decoding)
        moves = {row: self.rows[piece.source] for row, piece in enumerate(ordered)}
        read = {piece.source for piece in prompts if piece.start}
        for slot in read.union(piece.source for piece in decoding):
            row = self.rows.pop(slot)
            if slot in self._lasting or slot in read:
                self.rows[slot] = row
        self._evict(width + len(self.rows) + len(prompts) - self.capacity, read, wanted)
        self._reserve(width + len(self.rows) + len(prompts))

        taken = set(self.rows.values())
        free = (row for row in range(width, self.allocated) if row not in taken)
        for slot, row in self.rows.items():
            if row < width:
                self.rows[slot] = next(free)
                moves[self.rows[slot]] = row
        self._move({target: source for target, source in moves.items() if target != source})

        ends = {piece.last: next(free) for piece in prompts}
        batches = []
        for (length, resumes), group in groupby(prompts, lambda piece: (len(piece), piece.start > 0)):
            alike = list(group)
            sources = self._index(self.rows[piece.source] for piece in alike) if resumes else None
            batches.append(_Prompts(length, sources, self._index(ends[piece.last] for piece in alike)))
        self.forget(read - self._lasting)
        self.rows |= ends | {piece.last: row for row, piece in enumerate(ordered)}
        return ordered, StatePass(self, len(decoding), batches)

    def _in_row_order(self, pieces: Sequence[PathPiece]) -> list[PathPiece]:
        """A piece stays in the row that holds its state if it can. The others fill the gaps."""
        staying = {self.rows[piece.source]: piece for piece in pieces if self.rows[piece.source] < len(pieces)}
        others = (piece for piece in pieces if staying.get(self.rows[piece.source]) is not piece)
        return [staying[row] if row in staying else next(others) for row in range(len(pieces))]

    def _evict(self, count: int, spared: set[int], wanted: Sequence[int]) -> None:
        if count > 0:
            worth = {slot: rank for rank, slot in enumerate(reversed(wanted), 1)}
            candidates = [slot for slot in self.rows if slot not in spared]
            self.forget(sorted(candidates, key=lambda slot: worth.get(slot, 0))[:count])

    def _reserve(self, rows: int) -> None:
        if rows > self.allocated:
            self.allocated = min(self.capacity, 2 * rows)
            for layer in self.layers:
                for name, tensor in layer.items():
                    layer[name] = tensor.new_zeros(self.allocated, *tensor.shape[1:])
                    layer[name][: len(tensor)] = tensor

    def _move(self, moves: dict[int, int]) -> None:
        if moves:
            targets = self._index(moves)
            sources = self._index(moves.values())
            for layer in self.layers:
                for tensor in layer.values():
                    tensor.index_copy_(0, targets, tensor.index_select(0, sources))

    def _index(self, rows: Iterable[int]) -> Tensor:
        return torch.tensor(list(rows)).to(self._device, non_blocking=True)


@dataclass(frozen=True)
class StatePass:
    """Takes one pass through each mixer: its first `decoding` tokens as one batch, and then the prompts."""

    pool: StatePool
    decoding: int
    prompts: Sequence[_Prompts] = ()
    rehearsal: bool = False
    """If so, decoding leaves the states as they are."""

    def through(self, call: int, mix: Mix, inputs: dict[str, Tensor]) -> Any:
        outputs = []
        if self.decoding:
            outputs.append(
                self._decode(call, mix, {name: row[0, : self.decoding, None] for name, row in inputs.items()})
            )
        first = self.decoding
        for batch in self.prompts:
            rows = slice(first, first + len(batch.ends) * batch.length)
            tokens = {name: row[0, rows].unflatten(0, (-1, batch.length)) for name, row in inputs.items()}
            outputs.append(self._prefill(call, mix, tokens, batch))
            first = rows.stop
        return tree_map(lambda *parts: torch.cat([part.flatten(0, 1) for part in parts])[None], *outputs)

    def _decode(self, call: int, mix: Mix, tokens: dict[str, Tensor]) -> Any:
        before = {name: tensor[: self.decoding] for name, tensor in self.pool.layers[call].items()}
        if self.rehearsal:
            before = {name: tensor.clone() for name, tensor in before.items()}
        output, after = mix(tokens, dict(before))
        for name, tensor in after.items():
            if tensor is not before[name]:
                before[name].copy_(tensor)
        return output

    def _prefill(self, call: int, mix: Mix, tokens: dict[str, Tensor], batch: _Prompts) -> Any:
        layers = self.pool.layers
        sources = batch.sources
        before = {} if sources is None else {name: held.index_select(0, sources) for name, held in layers[call].items()}
        output, after = mix(tokens, before)
        if call == len(layers):  # the first pass shows the shapes
            layers.append({name: new.new_zeros(self.pool.allocated, *new.shape[1:]) for name, new in after.items()})
        for name, held in layers[call].items():
            held.index_copy_(0, batch.ends, after[name].to(held.dtype))
        return output
