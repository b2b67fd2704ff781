"""The fallback for a model that is not proved exact on trees: one sequence to a pass, on the model's own cache."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from cachetools import FIFOCache
from torch import Tensor

from agentrl.engines.embedded.admission import MAX_BATCH
from agentrl.engines.embedded.decoding import Decoding
from agentrl.models.attention import agree
from agentrl.models.mixers import cache_argument
from agentrl.models.policy import Policy
from agentrl.models.routers import choosing
from agentrl.models.routes import Recording
from agentrl.models.tree import Span
from agentrl.private_apis.torch import tree_leaves


@dataclass(frozen=True, kw_only=True)
class _State:
    """The model's cache after `keys`, and the logits that follow them. A recurrent state cannot be cut shorter."""

    keys: list[int]
    cache: Any
    logits: Tensor
    experts: tuple[bytes, ...]
    """In a mixture, those of each token."""


class RowDecoder:
    """States are kept where a prompt or a reply ends."""

    capacity = math.inf

    def __init__(self, policy: Policy, cache_bytes: int) -> None:
        self.policy = policy
        self.cache_bytes = cache_bytes
        self.computed_tokens = 0
        self._argument = cache_argument(policy.model)
        self._kept: FIFOCache[int, _State] = FIFOCache(math.inf, _size)
        """By `id`. It gets the room that the running sequences leave, so `step` trims it."""
        self._resumes = self._resumes_exactly()
        self._running: list[Decoding] = []

    def step(self, sequences: list[Decoding]) -> tuple[Tensor | None, dict[Decoding, int]]:
        self._running = sequences[:MAX_BATCH]
        ready: list[Decoding] = []
        running_bytes = 0
        for sequence in self._running:
            if running_bytes > self.cache_bytes:
                sequence.state = None
                continue
            self._advance(sequence)
            running_bytes += _size(sequence.state)
            ready.append(sequence)
        while self._kept and running_bytes + self._kept.currsize > self.cache_bytes:
            self._kept.popitem()
        return torch.cat([each.state.logits for each in ready]), {each: row for row, each in enumerate(ready)}

    def _advance(self, sequence: Decoding) -> None:
        keys = sequence.keys
        is_new = sequence.state is None or sequence.state.keys[0] != keys[0]  # as at a new rotary stage
        if is_new:
            # Models whose image tokens see each other allow that only in a first pass.
            shortest = max((p.end for p in sequence.request.images), default=0) if self._resumes else len(keys)
            usable = (s for s in self._kept.values() if len(s.keys) >= shortest and s.keys == keys[: len(s.keys)])
            sequence.state = copy.deepcopy(max(usable, key=lambda state: len(state.keys), default=None))
        state = sequence.state
        if state and len(state.keys) == len(keys):
            return
        cache = state.cache if state else None
        span = sequence.span(np.arange(len(keys)), 0 if cache is None else len(state.keys))
        routes = Recording(self.policy.routers, len(span), self.policy.device) if self.policy.routers else None
        with choosing(routes.into(torch.arange(len(span), device=self.policy.device)) if routes else None):
            cache, logits = self._forward(span, cache)
        experts = state.experts[: span.start] if state else ()
        experts += routes.read(np.arange(len(span))) if routes else ()
        self.computed_tokens += len(span)
        sequence.state = _State(keys=list(keys), cache=cache, logits=logits, experts=experts)
        if is_new:
            self._keep(copy.deepcopy(sequence.state))

    def _keep(self, state: _State) -> None:
        self._kept[id(state)] = state

    def _forward(self, span: Span, cache: Any) -> tuple[Any, Tensor]:
        if self._argument is None:
            return None, self.policy.logits([span], [len(span) - 1])
        output = self.policy.forward([span], [len(span) - 1], use_cache=True, **{self._argument: cache})
        return output.get(self._argument), output.logits[0]

    def _resumes_exactly(self) -> bool:
        """Whether a cache can go on by several tokens at once. Some recurrent layers then ignore their state."""
        ids = [11, 12, 13, 14, 15, 16, 17]
        cache, _ = self._forward(self.policy.probe(ids[:5]), None)
        if cache is None:
            return False
        try:
            _, resumed = self._forward(self.policy.probe(ids, start=5), cache)
        except (RuntimeError, ValueError):
            return False
        expected = self._forward(self.policy.probe(ids), None)[1]
        return agree(resumed - expected.mean(), expected - expected.mean())  # a common offset would hide a difference

    def drafted_row(self, sequence: Decoding) -> int | None:
        return None

    def experts(self, sequences: list[Decoding]) -> list[tuple[bytes, ...]]:
        return [sequence.state.experts[sequence.routes_from :] for sequence in sequences]

    def release(self, sequence: Decoding) -> None:
        if sequence.state is not None:
            self._keep(sequence.state)
            sequence.state = None

    def clear(self) -> None:
        self._kept.clear()
        for sequence in self._running:
            sequence.state = None


def _size(state: _State) -> int:
    return sum(tensor.nbytes for tensor in _tensors(state))


def _tensors(state: _State) -> list[Tensor]:
    parts = [state.logits, *(vars(layer) for layer in getattr(state.cache, "layers", ()))]
    return [leaf for leaf in tree_leaves(parts) if isinstance(leaf, Tensor)]
