"""Recurrent and convolution layers over a prefix tree, for the engine and the trainer alike.

A mixer is a module that carries its past in a fixed-size state. It cannot read a packed row, so it is called for each
unbranched run of the tree, from the state that the run's parent left. Runs that can go together form a batch.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from agentrl.models.attention_blocks import Paths
from agentrl.private_apis.torch import tree_map

ROOT = -1
"""Stands for the slot before a sequence's first token."""
PADDING = 1.25
"""Runs whose last state nobody needs are padded to share a batch, by at most this factor."""
WAITING = "waiting "
"""Starts the name of an input that a state has yet to take in."""

State = dict[str, Tensor]
"""What one mixer carries. Each tensor has a row for each sequence."""
Mix = Callable[[dict[str, Tensor], State], tuple[Any, State]]
"""From a mixer's inputs `[run, token, ...]` and its state, to its output and its next state.

The state is empty at the start of a sequence."""


class Mixers(Protocol):
    """Takes a packed row through each mixer, by as many calls of `mix` as it needs."""

    def through(self, call: int, mix: Mix, inputs: dict[str, Tensor]) -> Any:
        """The output of the pass's `call`-th mixer. Inputs and outputs are `[1, token, ...]`."""
        ...


class States(Protocol):
    """Holds states between passes. Each is known by the slot of the last token that it took in."""

    def read(self, mixer: int, slots: Sequence[int]) -> State:
        """A copy, which the mixer may overwrite."""
        ...

    def write(self, mixer: int, slots: Sequence[int], state: State) -> None: ...


class _Run(NamedTuple):
    depth: int
    first_row: int
    length: int
    source: int
    """The slot before its first token."""
    end: int


@dataclass(frozen=True, kw_only=True)
class _Batch:
    sources: tuple[int, ...]
    ends: tuple[int, ...]
    length: int
    stored: bool
    """Whether the sources belong to an earlier pass."""
    kept: bool
    continued: bool


class Runs:
    """The order in which one pass goes through its mixers. The states after the slots in `keep` go to `states`.

    A stock mixer takes a single token by its decoding path, which may have no gradient, or give slightly other values.
    With `decoding` off, that path is never taken.
    """

    def __init__(
        self,
        paths: Paths,
        device: torch.device,
        states: States | None = None,
        keep: Collection[int] = (),
        *,
        decoding: bool = True,
    ) -> None:
        self._states = states
        self._decoding = decoding
        self._batches: list[_Batch] = []
        keep = set(keep)
        runs = _cut(paths, keep)
        computed = {run.end for run in runs}
        sources = {run.source for run in runs}
        rows = []
        places = np.empty(sum(run.length for run in runs), np.int64)
        offset = 0
        for alike in _group(runs, keep, decoding):
            length = max(run.length for run in alike)
            steps = np.arange(length)
            for run in alike:
                rows.append(run.first_row + np.minimum(steps, run.length - 1))
                places[run.first_row : run.first_row + run.length] = offset + steps[: run.length]
                offset += length
            batch = _Batch(
                sources=tuple(run.source for run in alike),
                ends=tuple(run.end for run in alike),
                length=length,
                stored=alike[0].source not in computed,
                kept=alike[0].end in keep,
                continued=any(run.end in sources for run in alike),
            )
            self._batches.append(batch)
        self._rows = torch.from_numpy(np.concatenate(rows)).to(device)
        self._places = torch.from_numpy(places).to(device)

    def through(self, call: int, mix: Mix, inputs: dict[str, Tensor]) -> Any:
        sizes = [len(batch.ends) * batch.length for batch in self._batches]
        parts = {name: row.squeeze(0).index_select(0, self._rows).split(sizes) for name, row in inputs.items()}
        found: dict[int, State] = {}
        outputs = []
        for index, batch in enumerate(self._batches):
            tokens = {name: part[index].unflatten(0, (-1, batch.length)) for name, part in parts.items()}
            state = self._incoming(call, batch, found)
            output, state = mix(tokens, state) if self._decoding else _without_decoding(mix, tokens, state)
            outputs.append(output)
            if batch.kept and self._states is not None:
                self._states.write(call, batch.ends, state)
            if batch.continued:
                rows = zip(*(tensor.split(1) for tensor in state.values()), strict=True)
                found |= {end: dict(zip(state, row, strict=True)) for end, row in zip(batch.ends, rows, strict=True)}
        return tree_map(self._packed, *outputs)

    def _incoming(self, mixer: int, batch: _Batch, found: dict[int, State]) -> State:
        if batch.sources[0] == ROOT:
            return {}
        if batch.stored:
            assert self._states is not None
            return self._states.read(mixer, batch.sources)
        states = [found[source] for source in batch.sources]
        return {name: torch.cat([state[name] for state in states]) for name in states[0]}

    def _packed(self, *outputs: Tensor) -> Tensor:
        return torch.cat([output.flatten(0, 1) for output in outputs]).index_select(0, self._places)[None]


def _without_decoding(mix: Mix, tokens: dict[str, Tensor], state: State) -> tuple[Any, State]:
    """Mix at least two tokens. A lone one waits in the state, and is taken in with those that follow it."""
    waiting = {name: state.pop(WAITING + name) for name in tokens if WAITING + name in state}
    if waiting:
        output, state = mix({name: torch.cat([waiting[name], tokens[name]], 1) for name in tokens}, state)
        return tree_map(lambda each: each[:, 1:], output), state
    if state and next(iter(tokens.values())).shape[1] == 1:
        output, _ = mix({name: torch.cat([token, token], 1) for name, token in tokens.items()}, state)
        return tree_map(lambda each: each[:, :1], output), state | {WAITING + name: tokens[name] for name in tokens}
    return mix(tokens, state)


def _cut(paths: Paths, keep: set[int]) -> list[_Run]:
    """Cut the spans after each token whose state is needed. Parents come before their children."""
    sources = [int(path[-length - 1]) if length < len(path) else ROOT for path, length in paths]
    needed = keep.union(sources)
    runs = []
    row = 0
    for (path, length), source in zip(paths, sources, strict=True):
        slots = [source, *path[-length:].tolist()]
        cuts = [0, *(count for count in range(1, length) if slots[count] in needed), length]
        for start, stop in pairwise(cuts):
            runs.append(_Run(len(path) - length + start, row + start, stop - start, slots[start], slots[stop]))
        row += length
    return sorted(runs)


def _group(runs: list[_Run], keep: set[int], decoding: bool) -> list[list[_Run]]:
    """Batches of runs, each after those that it continues."""
    sources = {run.source for run in runs}
    lengths = {run.end: run.length for run in runs}
    levels: dict[int, int] = {}
    batches = defaultdict(list)
    for run in runs:
        levels[run.end] = levels.get(run.source, 0) + 1
        if run.end in keep or run.end in sources:
            size = (levels[run.end], run.length)
        else:
            size = (len(runs) + 1, math.ceil(math.log(max(run.length, 8), PADDING)))
        # A state that is empty, or in which a token may be waiting, has other tensors than the rest.
        unusual = run.source == ROOT or (not decoding and lengths.get(run.source, 1) == 1)
        batches[size, run.source if unusual else None, run.source in lengths, run.end in keep].append(run)
    return [batches[key] for key in sorted(batches, key=lambda key: key[0])]
