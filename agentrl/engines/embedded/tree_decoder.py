"""Decoding on a prefix tree, for attention, sliding, recurrent and convolution layers alike."""

from torch import Tensor

from agentrl.engines.embedded import flex_attention
from agentrl.engines.embedded.admission import MAX_BATCH
from agentrl.engines.embedded.bag_attention import BagStore
from agentrl.engines.embedded.decoding import Decoding
from agentrl.engines.embedded.model_passes import ModelPasses, exact_recorder, flex_works, measured
from agentrl.engines.embedded.prefix_cache import PrefixCache
from agentrl.engines.embedded.scheduler import STATES_PER_EPISODE, Scheduler
from agentrl.models.attention_blocks import power_of_two
from agentrl.models.policy import Policy
from agentrl.models.pretrained import context_length

CPU_PAGE_SIZE = 64
FEWEST_PAGES = 512
"""A small cache gets smaller pages, since the last page of every branch is partly empty."""
LEAST_TOKEN_BYTES = 64
"""A model without attention stores no keys, but the tree still lists its tokens."""


class TreeDecoder:
    """A sequence's state is its episode, which holds a path in the cache."""

    def __init__(self, policy: Policy, cache_bytes: int) -> None:
        on_gpu = policy.device.type == "cuda"
        self.prefill_tokens = 8192 if on_gpu else 1024
        self.computed_tokens = 0
        sample = measured(policy)
        state_bytes = sample.states.bytes_per_state if sample.states else 0
        states = _state_count(cache_bytes, state_bytes) if state_bytes else 0
        slots = max(0, cache_bytes - states * state_bytes) // max(sample.store.bytes_per_slot, LEAST_TOKEN_BYTES)
        flex = on_gpu and slots >= 16 * flex_attention.PAGE_SIZE and flex_works(policy, sample.store)
        page_size = flex_attention.PAGE_SIZE if flex else _cpu_page_size(slots)
        pages = max(0, slots // page_size - 1)  # one is the scratch page
        store = (flex_attention.FlexStore if flex else BagStore)(pages, page_size, policy.device)
        self.passes = ModelPasses(policy, store, states, exact_recorder(policy) if flex else None)
        pool = self.passes.states
        self.cache = PrefixCache(pages, page_size, pool.forget if pool else lambda slots: None)
        self.scheduler = Scheduler(self.cache, pool, context_length(policy.model.config) or self.cache.capacity)

    @property
    def capacity(self) -> int:
        return self.cache.capacity

    def step(self, sequences: list[Decoding]) -> tuple[Tensor | None, dict[Decoding, int]]:
        schedule = self.scheduler.schedule(sequences, self.prefill_tokens)
        if not schedule.pieces:
            return None, {}
        self.computed_tokens += sum(map(len, schedule.pieces))
        rows = {slot: row for row, slot in enumerate(dict.fromkeys(schedule.ready.values()))}
        logits = self.passes.logits(schedule.pieces, rows, self.scheduler.wanted_states())
        return logits, {sequence: rows[slot] for sequence, slot in schedule.ready.items()}

    def release(self, sequence: Decoding) -> None:
        self.scheduler.release(sequence)

    def clear(self) -> None:
        self.scheduler.clear()
        self.passes.store.clear()


def _state_count(cache_bytes: int, state_bytes: int) -> int:
    """Recurrent states get half of the cache, unless a full batch needs less or one episode needs more."""
    fitting = cache_bytes // 2 // state_bytes
    return max(STATES_PER_EPISODE, min(fitting, 2 * STATES_PER_EPISODE * MAX_BATCH))


def _cpu_page_size(slots: int) -> int:
    return min(CPU_PAGE_SIZE, power_of_two(slots // FEWEST_PAGES + 2) // 2)
