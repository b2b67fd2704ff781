"""The cache is read where it lies, and a hybrid's states are kept where prompts will part."""

import asyncio
import random
from contextlib import suppress

import pytest
import torch
import transformers as tf
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from agentrl.engines.embedded.bag_attention import BagStore
from agentrl.engines.embedded.decoding import Decoding
from agentrl.engines.embedded.engine import EmbeddedEngine
from agentrl.engines.embedded.model_passes import measured
from agentrl.engines.embedded.pages import PageTable, PathPiece
from agentrl.engines.embedded.prefix_cache import Path, PrefixCache
from agentrl.models import sight
from tests.architectures import HYBRIDS, SIZES, VOCABULARY, policy_of, stock_model
from tests.engines.test_embedded import assert_exact, engine_of, ids_of, request
from tests.peak_memory import PeakMemory


class BytesMade(TorchDispatchMode):
    """Counts the bytes of new tensors."""

    total = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        if all(each.alias_info is None for each in operation._schema.returns):
            self.total += sum(leaf.nbytes for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        return result


def advance(engine, sequences):
    logits, rows = engine.decoder.step(sequences)
    for sequence, row in rows.items():
        sequence.append(int(logits[row].argmax()))
    return len(rows)


def decoding(engine, prompts):
    """Sequences whose prompts are computed."""
    sequences = [Decoding.begin(request(prompt, 100), engine.policy) for prompt in prompts]
    while advance(engine, sequences) < len(sequences):
        pass
    advance(engine, sequences)
    return sequences


@torch.no_grad()
def test_a_decoding_step_does_not_copy_the_cache():
    sizes = SIZES | {"num_hidden_layers": 4, "num_attention_heads": 1, "num_key_value_heads": 1}
    engine = EmbeddedEngine(policy_of(tf.Qwen3ForCausalLM(tf.Qwen3Config(**sizes, head_dim=128))))
    lengths = [1000, 1000, 900, 200]
    sequences = decoding(engine, [[first] * length for first, length in enumerate(lengths)])
    with BytesMade() as made:
        assert advance(engine, sequences) == 4
    assert made.total < 0.1 * sum(lengths) * engine.decoder.passes.store.bytes_per_slot


@pytest.mark.parametrize("name", ["qwen3", "gpt-oss, sinks and experts", "gemma2, soft caps"])
async def test_prompts_that_attend_in_tiles_are_exact(name, monkeypatch):
    monkeypatch.setitem(sight.TILE, "cpu", 8)
    monkeypatch.setattr(sight, "FUSED_KEYS", 3)
    monkeypatch.setattr("agentrl.engines.embedded.bag_attention.LONGEST_GATHER", 4)
    model, rng = stock_model(name), random.Random(0)
    engine = engine_of(model)
    engine.decoder.prefill_tokens = 80
    common = rng.choices(range(VOCABULARY), k=90)
    asked = [request(common + rng.choices(range(VOCABULARY), k=length), 2) for length in (3, 40, 5, 33)]
    for each, generation in zip(asked, await asyncio.gather(*map(engine.generate, asked)), strict=True):
        assert_exact(model, each, generation)


@torch.no_grad()
def test_what_a_prompts_attention_holds_does_not_grow_with_its_path():
    peaks = []
    for length in (8192, 16384):
        store, path = BagStore(256, 64, torch.device("cpu")), Path(length)
        PrefixCache(256, 64, lambda slots: None).grow(path, [1] * length)
        store.reserve(256)
        cached = store.write(0, torch.tensor([64]), torch.ones(1, 2, 8), torch.ones(1, 2, 8))
        with PeakMemory() as memory:
            kernel = store.attention([], [PathPiece(None, path, length - 256, length)], None)
            kernel(torch.ones(256, 4, 8), *cached, 1.0)
        peaks.append(memory.peak)
    assert peaks[1] < 1.1 * peaks[0]


def test_the_table_for_256_sequences_of_16k_tokens_is_small():
    cache, pieces = PrefixCache(2**15, 128, lambda slots: None), []
    for first in range(256):
        path = Path(16_000)
        cache.grow(path, [first] * 16_000)
        pieces.append(PathPiece(None, path, 15_999, 16_000))
    assert sum(part.nbytes for part in PageTable.of(pieces, None)) < 400_000
    assert PageTable.of(pieces, 200).pages.shape == (256, 2)


@pytest.mark.parametrize("name", ["llama", "gpt-oss, sinks and experts", "gemma2, soft caps"])
async def test_uneven_and_widely_shared_contexts_of_many_pages_are_exact(name):
    model, rng = stock_model(name), random.Random(0)
    engine = engine_of(model, cache_gb=1e-3)
    assert engine.decoder.cache.page_size == 8
    shared = rng.choices(range(VOCABULARY), k=300)
    for lengths in ([300, 290, 20, 19, 3, 1], [300] * 24):
        asked = [request(shared[:length], 4, seed=seed) for seed, length in enumerate(lengths)]
        for each, reply in zip(asked[:6], await asyncio.gather(*map(engine.generate, asked)), strict=False):
            assert_exact(model, each, reply)


def test_scores_too_large_for_bfloat16_are_made_in_float32():
    store, path = BagStore(1, 8, torch.device("cpu")), Path(2)
    PrefixCache(1, 8, lambda slots: None).grow(path, [1, 2])
    store.reserve(1)
    keys = torch.tensor([[[512.0, 0]], [[512.0, 1]]]).bfloat16()  # both scores round to 512
    cached = store.write(0, torch.from_numpy(path.slots), keys, torch.eye(2)[:, None].bfloat16())
    attend = store.attention([PathPiece(None, path, 1, 2)], [], None)
    found = attend(torch.ones(1, 1, 2).bfloat16(), *cached, 1.0, wide=True)
    assert found.flatten().tolist() == pytest.approx([0.269, 0.731], abs=0.01)


@torch.no_grad()
def test_a_hybrids_replies_are_one_batch_whose_states_stay_in_place():
    engine, calls = engine_of(stock_model("qwen3.5, linear attention")), []
    sequences = decoding(engine, [[first] * (3 + 5 * first) for first in range(6)])
    pool = engine.decoder.passes.states
    mixer = engine.policy.model.model.layers[0].linear_attn
    mixer.norm.register_forward_hook(lambda *_: calls.append(1))
    moves, move = [], pool._move
    pool._move = lambda each: moves.append(len(each)) or move(each)
    advance(engine, sequences)
    engine.decoder.release(sequences.pop(2))
    advance(engine, sequences)
    advance(engine, sequences)
    assert len(calls) == 3 and moves[0] == moves[2] == 0 and moves[1] <= 2


async def play_with_dropped_reasoning(engine, rewritten, model=None, tasks=2, turns=5):
    """As `long`, but smaller. Returns how many distinct tokens the model had to see."""
    rng, seen = random.Random(0), set()
    system = rng.choices(range(3, VOCABULARY), k=100)
    opening = [1] * rewritten

    async def episode(context, seed):
        for _ in range(turns):
            asked = request(context + opening, 8, seed=seed)
            reply = await engine.generate(asked)
            if model:
                assert_exact(model, asked, reply)
            prefix = 0
            for token in [*asked.prompt, *ids_of(reply)[:-1]]:
                seen.add(prefix := hash((prefix, token)))
            context = [*context, 2, *ids_of(reply)[6:], *rng.choices(range(3, VOCABULARY), k=40)]

    prompts = [system + rng.choices(range(3, VOCABULARY), k=30) for _ in range(tasks)]
    await asyncio.gather(*(episode(prompt, seed) for prompt in prompts for seed in range(3)))
    return len(seen)


@pytest.mark.parametrize(("name", "rewritten"), [("qwen3.5, linear attention", 2), ("lfm2, convolutions", 0)])
async def test_a_hybrid_whose_template_drops_reasoning_computes_what_it_needs(name, rewritten):
    engine = engine_of(stock_model(name))
    needed = await play_with_dropped_reasoning(engine, rewritten)
    assert needed <= engine.decoder.computed_tokens < 1.1 * needed


@pytest.mark.slow
@pytest.mark.parametrize("name", HYBRIDS)
async def test_states_and_keys_together_stay_within_the_cache_and_exact(name):
    model = stock_model(name)
    sample = measured(policy_of(model))
    budget = 2 * max(7 * sample.states.bytes_per_state, 400 * sample.store.bytes_per_slot)
    engine = engine_of(model, cache_gb=budget / 1e9)
    engine.decoder.prefill_tokens = 50
    await play_with_dropped_reasoning(engine, 2, model, turns=3)
    passes = engine.decoder.passes
    assert sum(each.nbytes for each in tree_leaves([passes.store.layers, passes.states.layers])) <= budget


async def test_long_episodes_turn_the_room_of_states_into_room_for_tokens():
    model = stock_model("lfm2, convolutions")
    engine = engine_of(model, cache_gb=1e-4)
    passes, pages = engine.decoder.passes, engine.decoder.cache.pages
    await engine.generate(request([1], 100))
    await engine.generate(request([1] * 200, 1))
    await engine.update_weights(dict(model.named_parameters()), 1)
    assert engine.decoder.cache.pages > 1.4 * pages
    await play_with_dropped_reasoning(engine, 2, model, turns=2)
    assert sum(each.nbytes for each in tree_leaves([passes.store.layers, passes.states.layers])) <= 1e5


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))])
async def test_random_traffic_on_a_starved_cache_stays_exact(seed, monkeypatch):
    """Prompts fork anywhere, callers cancel, and episodes that were given up come back."""
    monkeypatch.setattr("agentrl.engines.embedded.admission.MOST_PATIENCE", 0)
    monkeypatch.setattr("agentrl.engines.embedded.admission.LEAST_PATIENCE", 0.002)
    monkeypatch.setattr("agentrl.engines.embedded.tree_decoder.FEWEST_PAGES", 24)
    rng, name = random.Random(seed), ["nemotron-h", "lfm2, convolutions", "mistral, all sliding"][seed % 3]
    model = stock_model(name)
    sample = measured(policy_of(model))
    state_bytes = sample.states.bytes_per_state if sample.states else 0
    engine = engine_of(model, cache_gb=2 * max(6 * state_bytes, 120 * sample.store.bytes_per_slot) / 1e9)
    engine.decoder.prefill_tokens = rng.choice([5, 30, 1000])
    texts = [[1]]

    async def client(number):
        for _ in range(6):
            text = rng.choice(texts[-6:])
            cut = rng.choice([len(text), rng.randint(1, len(text))])
            asked = request(text[: min(cut, 70)] + rng.choices(range(3), k=rng.choice([0, 1, 25])), 5, seed=number % 2)
            with suppress(TimeoutError):
                reply = await asyncio.wait_for(engine.generate(asked), rng.choice([0.02, None, None, None]))
                assert_exact(model, asked, reply)
                texts.append(asked.prompt + ids_of(reply))

    await asyncio.wait_for(asyncio.gather(*map(client, range(8))), 120)
