"""Decoding on a prefix tree, for attention, sliding, recurrent and convolution layers alike."""

import math
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
from torch import Tensor

from agentrl.engines.embedded.admission import MAX_BATCH
from agentrl.engines.embedded.bag_attention import BagStore
from agentrl.engines.embedded.decoding import Decoding
from agentrl.engines.embedded.drafting import Drafter
from agentrl.engines.embedded.flex_attention import PAGE_SIZE, FlexStore
from agentrl.engines.embedded.model_passes import ModelPasses, exact_recorder, flex_works, measured, with_cpu_kernels
from agentrl.engines.embedded.pages import PathPiece
from agentrl.engines.embedded.prefix_cache import PrefixCache
from agentrl.engines.embedded.scheduler import STATES_PER_EPISODE, Schedule, Scheduler
from agentrl.models.attention_blocks import power_of_two
from agentrl.models.policy import Policy
from agentrl.models.pretrained import context_length
from agentrl.models.routers import expert_count
from agentrl.models.routes import Recording

BAG_PAGE_SIZE = 64
FEWEST_PAGES = 512
"""A small cache gets smaller pages, since the last page of every branch is partly empty."""
FEWEST_FLEX_PAGES = 16
LEAST_TOKEN_BYTES = 64
"""A model without attention stores no keys, but the tree still lists its tokens."""
WORTH_COMPILING = 10**12
"""Parameters times tokens. With less work than this on a CPU, loading or compiling kernels costs more than it saves."""


@dataclass(frozen=True, kw_only=True)
class CacheBudget:
    """How the cache's bytes are divided between tokens and recurrent states."""

    total_bytes: int
    token_bytes: int
    state_bytes: int

    def states(self, growth: float) -> int:
        """They get half, or as little as an eighth if episodes grow by so many tokens that few fit anyway."""
        if not self.state_bytes:
            return 0
        episode_bytes = STATES_PER_EPISODE * self.state_bytes
        needed = episode_bytes / (episode_bytes + growth * self.token_bytes)
        share = next((share for share in (1 / 8, 1 / 4) if share >= needed), 1 / 2)
        fitting = int(share * self.total_bytes) // self.state_bytes
        return max(STATES_PER_EPISODE, min(fitting, 2 * STATES_PER_EPISODE * MAX_BATCH))

    def slots(self, states: int) -> int:
        return max(0, self.total_bytes - states * self.state_bytes) // self.token_bytes

    def pages(self, states: int, page_size: int) -> int:
        return max(0, self.slots(states) // page_size - 1)  # one is the scratch page


class TreeDecoder:
    """A sequence's state is its episode, which holds a path in the cache."""

    def __init__(self, policy: Policy, cache_bytes: int, parameters: int) -> None:
        on_gpu = policy.device.type == "cuda"
        self.prefill_tokens = 8192 if on_gpu else 1024
        self.computed_tokens = 0
        self._tokens_before_compiling = math.inf if on_gpu else WORTH_COMPILING / parameters
        sample = measured(policy)
        route_bytes = policy.routers.bytes_per_token if policy.routers else 0
        self._budget = CacheBudget(
            total_bytes=cache_bytes,
            token_bytes=max(sample.store.bytes_per_slot, LEAST_TOKEN_BYTES) + route_bytes,
            state_bytes=sample.states.bytes_per_state if sample.states else 0,
        )
        states = self._budget.states(growth=0)
        slots = self._budget.slots(states)
        flex = on_gpu and slots >= FEWEST_FLEX_PAGES * PAGE_SIZE and flex_works(policy, sample.store)
        page_size = PAGE_SIZE if flex else _bag_page_size(slots)
        pages = self._budget.pages(states, page_size)
        self.capacity = pages * page_size
        store = (FlexStore if flex else BagStore)(pages, page_size, policy.device)
        most_slots = self._budget.slots(0) + page_size
        self._routes = Recording(policy.routers, most_slots, policy.device) if policy.routers else None
        self.passes = ModelPasses(policy, store, states, exact_recorder(policy) if flex else None, self._routes)
        pool = self.passes.states
        self.cache = PrefixCache(pages, page_size, pool.forget if pool else lambda slots: None)
        self.scheduler = Scheduler(self.cache, pool, context_length(policy.model.config) or self.capacity)
        self.drafter: Drafter | None = None
        self._drafts: dict[Decoding, list[tuple[int, int]]] = {}
        """Of the last step: each token that was guessed for a sequence, and the row of the logits after it."""

    def expect(self, tokens: int) -> None:
        """So many more tokens are to come. Once they are worth it, passes on a CPU use compiled kernels, and guess."""
        if tokens < self._tokens_before_compiling:
            self._tokens_before_compiling -= tokens
            return
        self._tokens_before_compiling = math.inf
        policy = self.passes.policy
        store = with_cpu_kernels(policy, self.cache.page_size)
        if store is BagStore:
            return
        bags = self.passes.store
        self.passes.store = store(self.cache.pages, self.cache.page_size, policy.device)
        self.passes.store.take_over(bags)
        # A state cannot be taken back, a stage may end inside a draft, and in a mixture each guess reads more experts.
        if not (policy.recurrent or policy.stages or expert_count(policy.model.config) > 1):
            self.drafter = Drafter(policy.banned_ids)

    def step(self, sequences: list[Decoding]) -> tuple[Tensor | None, dict[Decoding, int]]:
        self.expect(sum(sequence.longest for sequence in sequences if sequence.state is None))
        schedule = self.scheduler.schedule(sequences, self.prefill_tokens)
        if not schedule.pieces:
            return None, {}
        rows = {slot: row for row, slot in enumerate(dict.fromkeys(schedule.ready.values()))}
        self._drafts = self._add_drafts(self.drafter, schedule, rows) if self.drafter else {}
        self.computed_tokens += sum(map(len, schedule.pieces))
        logits = self.passes.logits(schedule.pieces, rows, self.scheduler.wanted_states())
        return logits, {sequence: rows[slot] for sequence, slot in schedule.ready.items()}

    def _add_drafts(
        self, drafter: Drafter, schedule: Schedule, rows: dict[int, int]
    ) -> dict[Decoding, list[tuple[int, int]]]:
        """Lengthen pieces by guessed tokens, and give those rows. The cache lists one only once it is sampled."""
        by_slot = {}
        sampled_rows = len(rows)
        for place, piece in enumerate(schedule.pieces):
            sequence = piece.sequence
            if sequence not in schedule.ready:
                continue
            draft = drafter.draft(sequence, sampled_rows)[: sequence.longest - piece.end - 1]
            if draft and len(path := self.cache.ahead(piece.path, len(draft))) > piece.end:
                schedule.pieces[place] = PathPiece(
                    replace(sequence, ids=sequence.ids + draft), path, piece.start, len(path)
                )
                guessed = zip(draft, path.slots[piece.end :].tolist(), strict=False)
                by_slot[piece.last] = [(token, rows.setdefault(slot, len(rows))) for token, slot in guessed]
        return {sequence: by_slot[slot] for sequence, slot in schedule.ready.items() if slot in by_slot}

    def drafted_row(self, sequence: Decoding) -> int | None:
        draft = self._drafts.pop(sequence, None)
        if not draft or draft[0][0] != sequence.ids[-1]:
            return None
        self._drafts[sequence] = draft[1:]
        path = sequence.state.path
        self.cache.follow(path, sequence.keys)  # a sibling may have sampled it too
        self.cache.grow(path, sequence.keys[len(path) :])
        return draft[0][1]

    def experts(self, sequences: list[Decoding]) -> list[tuple[bytes, ...]]:
        assert self._routes
        slots = [each.state.path.slots[each.routes_from : len(each.ids)] for each in sequences]
        experts = iter(self._routes.read(np.concatenate(slots)))
        return [tuple(islice(experts, len(own))) for own in slots]

    def release(self, sequence: Decoding) -> None:
        self.scheduler.release(sequence)
        if self.drafter:
            self.drafter.finish(sequence)

    def clear(self) -> None:
        self.scheduler.clear()
        self.passes.store.clear()
        pool = self.passes.states
        states = self._budget.states(self.scheduler.admission.usual_growth())
        if pool and states != pool.capacity:  # only an empty cache can be divided anew
            pool.resize(states)
            self.cache.pages = self._budget.pages(states, self.cache.page_size)
            self.passes.store.resize(self.cache.pages)
            if self.passes.graphs:
                self.passes.graphs.clear()


def _bag_page_size(slots: int) -> int:
    return min(BAG_PAGE_SIZE, power_of_two(slots // FEWEST_PAGES + 2) // 2)
