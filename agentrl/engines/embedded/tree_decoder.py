"""Decoding on a prefix tree: each step computes every distinct new token once, prompts and replies together."""

from functools import partial

import numpy as np
from torch import Tensor

from agentrl.engines.embedded.cuda_graphs import CudaRecorder, DecodeGraphs, replays_exactly
from agentrl.engines.embedded.decoding import Decoding
from agentrl.engines.embedded.prefix_cache import PrefixCache
from agentrl.models.policy import Policy
from agentrl.models.tree import Span

NO_PATH = np.empty(0, np.int64)


class TreeDecoder:
    """A sequence's state is the path of cache slots that it holds."""

    def __init__(self, policy: Policy, cache_bytes: int) -> None:
        self.policy = policy
        self.prefill_tokens = 8192 if policy.device.type == "cuda" else 1024
        self.computed_tokens = 0
        # The size of a slot is measured on a small cache, since models lay out their keys in many ways.
        sample = PrefixCache(2)
        sample.grow(NO_PATH, [0, 0])
        sample.reserve()
        policy.logits([policy.probe([11])], [0], sample)
        self.cache = PrefixCache(cache_bytes // sample.bytes_per_slot)
        self.graphs: DecodeGraphs | None = None
        if policy.device.type == "cuda":
            recorder = partial(CudaRecorder, policy.device)
            if replays_exactly(DecodeGraphs(policy, sample, recorder), policy, sample):
                self.graphs = DecodeGraphs(policy, self.cache, recorder)

    def step(self, sequences: list[Decoding]) -> tuple[Tensor | None, dict[Decoding, int]]:
        spans, ready = self._schedule(sequences)
        if not spans:
            return None, {}
        # Neighbours in the tree become neighbours in the row, where attention gathers their common prefix once.
        spans.sort(key=lambda span: span.path.tobytes())
        slots = np.concatenate([span.path[span.start :] for span in spans]).tolist()
        places = {slot: place for place, slot in enumerate(slots)}
        rows = {slot: row for row, slot in enumerate(dict.fromkeys(ready.values()))}
        self.computed_tokens += len(slots)
        if self.cache.reserve() and self.graphs:
            self.graphs.clear()
        wanted = [places[slot] for slot in rows]
        logits = self.graphs.logits(spans, wanted) if self.graphs else None
        if logits is None:
            logits = self.policy.logits(spans, wanted, self.cache)
        return logits, {sequence: rows[slot] for sequence, slot in ready.items()}

    def _schedule(self, sequences: list[Decoding]) -> tuple[list[Span], dict[Decoding, int]]:
        """The spans to compute, and the last slot of each sequence that they complete."""
        spans = []
        ready = {}
        scheduled = set()
        budget = self.prefill_tokens
        for rank, sequence in enumerate(sequences):
            sequence.state = self.cache.follow(NO_PATH if sequence.state is None else sequence.state, sequence.keys)
            start = len(sequence.state)
            length = len(sequence.keys)
            if start == length:
                # Logits are not cached, so the last token runs again unless this step has it already.
                if int(sequence.state[-1]) not in scheduled:
                    start = sequence.image_around(length - 1)[0]
            elif length - start == 1 or budget > 0:
                if not self._make_room(length - start, sequences[rank + 1 :]):
                    break
                end = sequence.image_around(min(length, start + max(budget, 1)))[1]
                sequence.state = self.cache.grow(sequence.state, sequence.keys[start:end])
                budget -= end - start - 1
            if start < len(sequence.state):
                spans.append(sequence.span(sequence.state, start))
                scheduled.update(sequence.state[start:].tolist())
            if len(sequence.state) == length:
                ready[sequence] = int(sequence.state[-1])
        return spans, ready

    def _make_room(self, slots: int, younger: list[Decoding]) -> bool:
        """Free slots, if need be those of younger sequences, which are recomputed later. So the oldest finishes."""
        while not self.cache.make_room(slots):
            if not younger:
                return False
            self.release(younger.pop())
        return True

    def release(self, sequence: Decoding) -> None:
        if sequence.state is not None:
            self.cache.release(sequence.state)
            sequence.state = None

    def clear(self) -> None:
        self.cache.clear()
