"""Recurrent and convolution layers over a prefix tree.

A mixer is a module that carries its past in a fixed-size state. It cannot read a packed row, so it is called for each
unbranched run of the tree, from the state that the run's parent left. Runs that can go together form a batch.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from agentrl.models.attention_blocks import Paths
from agentrl.models.hardware import upload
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


class _Run(NamedTuple):
    depth: int
    first_row: int
    length: int
    source: int
    """The slot before its first token."""
    end: int


class Runs:
    """The order in which a pass without the engine's cache goes through its mixers.

    Spans that follow a token of an earlier pass all follow the same one, and `before` holds each mixer's state there.
    The states after the token in slot `last` are left in `after`.
    """

    def __init__(
        self, paths: Paths, device: torch.device, before: dict[int, State] | None = None, last: int | None = None
    ) -> None:
        self.after: dict[int, State] = {}
        self._before = before or {}
        self._last = last
        runs = _cut(paths, last)
        self._needed = {last, *(run.source for run in runs)}
        self._batches = _group(runs, self._needed)
        self._lengths = [max(run.length for run in batch) for batch in self._batches]
        rows = []
        places = np.empty(sum(run.length for run in runs), np.int64)
        offset = 0
        for batch, length in zip(self._batches, self._lengths, strict=True):
            for run in batch:
                rows.append(run.first_row + np.arange(length).clip(max=run.length - 1))
                places[run.first_row : run.first_row + run.length] = offset + np.arange(run.length)
                offset += length
        self._rows = upload(np.concatenate(rows), device)
        self._places = upload(places, device)

    def through(self, call: int, mix: Mix, inputs: dict[str, Tensor]) -> Any:
        sizes = [len(batch) * length for batch, length in zip(self._batches, self._lengths, strict=True)]
        parts = {name: row.squeeze(0).index_select(0, self._rows).split(sizes) for name, row in inputs.items()}
        before = self._before.get(call, {})
        found: dict[int, State] = {}
        outputs = []
        for index, batch in enumerate(self._batches):
            tokens = {name: part[index].unflatten(0, (len(batch), -1)) for name, part in parts.items()}
            states = [found.get(run.source, before) for run in batch]
            state = {name: torch.cat([each[name] for each in states]) for name in states[0]}
            output, state = _without_decoding(mix, tokens, state)
            outputs.append(output)
            if batch[0].end in self._needed:
                rows = zip(*(tensor.split(1) for tensor in state.values()), strict=True)
                found |= {run.end: dict(zip(state, row, strict=True)) for run, row in zip(batch, rows, strict=True)}
        if self._last is not None:
            self.after.setdefault(call, found[self._last])  # a checkpointed layer comes through twice
        return tree_map(self._packed, *outputs)

    def _packed(self, *outputs: Tensor) -> Tensor:
        return torch.cat([output.flatten(0, 1) for output in outputs]).index_select(0, self._places)[None]


def _without_decoding(mix: Mix, tokens: dict[str, Tensor], state: State) -> tuple[Any, State]:
    """Mix at least two tokens. A lone one waits in the state, and is taken in with those that follow it.

    A stock mixer takes a single token by its decoding path, which may have no gradient, or give slightly other values.
    """
    waiting = {name: state.pop(WAITING + name) for name in tokens if WAITING + name in state}
    if waiting:
        output, state = mix({name: torch.cat([waiting[name], tokens[name]], 1) for name in tokens}, state)
        return tree_map(lambda each: each[:, 1:], output), state
    if state and next(iter(tokens.values())).shape[1] == 1:
        output, _ = mix({name: torch.cat([token, token], 1) for name, token in tokens.items()}, state)
        return tree_map(lambda each: each[:, :1], output), state | {WAITING + name: tokens[name] for name in tokens}
    return mix(tokens, state)


def _cut(paths: Paths, last: int | None) -> list[_Run]:
    """Cut the spans after each token whose state is needed. Parents come before their children."""
    sources = [int(path[-length - 1]) if length < len(path) else ROOT for path, length in paths]
    needed = {last, *sources}
    runs = []
    row = 0
    for (path, length), source in zip(paths, sources, strict=True):
        slots = [source, *path[-length:].tolist()]
        cuts = [0, *(count for count in range(1, length) if slots[count] in needed), length]
        for start, stop in pairwise(cuts):
            runs.append(_Run(len(path) - length + start, row + start, stop - start, slots[start], slots[stop]))
        row += length
    return sorted(runs)


def _group(runs: list[_Run], needed: set[int | None]) -> list[list[_Run]]:
    """Batches of runs, each after those that it continues."""
    lengths = {run.end: run.length for run in runs}
    levels: dict[int, int] = {}
    batches = defaultdict(list)
    for run in runs:
        levels[run.end] = levels.get(run.source, 0) + 1
        if run.end in needed:
            size = (levels[run.end], run.length)
        else:
            size = (len(runs) + 1, math.ceil(math.log(max(run.length, 8), PADDING)))
        # A state that is empty, or in which a token may be waiting, has other tensors than the rest.
        unusual = lengths.get(run.source, 1) == 1
        batches[size, run.source if unusual else None].append(run)
    return [batches[key] for key in sorted(batches, key=lambda key: key[0])]
