import asyncio
import math
import platform
import random
from collections import Counter

import pytest
import torch
import transformers as tf

from agentrl.engines.embedded.engine import EmbeddedEngine
from agentrl.engines.embedded.packed_linear import Sibling
from agentrl.engines.embedded.tree_decoder import TreeDecoder
from agentrl.engines.protocol import Request
from agentrl.errors import EngineError
from agentrl.models.tree_logprobs import logprobs_by_tree
from agentrl.sampling import Sampling
from tests.architectures import (
    ARCHITECTURES,
    MAMBA,
    MORE_FAMILIES,
    SIZES,
    VOCABULARY,
    naive_logprobs,
    policy_of,
    segment,
    stock_model,
)
from tests.conftest import SMOLLM2

BYTES_PER_TOKEN = 2 * 2 * 2 * 8 * 4  # layers, key and value, heads, width, float32


def request(prompt, tokens=6, stop_ids=(), **sampling):
    sampling = Sampling(max_new_tokens=tokens, **{"seed": 0} | sampling)
    return Request(prompt=list(prompt), sampling=sampling, stop_ids=frozenset(stop_ids))


def ids_of(generation):
    return [token.id for token in generation.tokens]


def engine_of(model, **options):
    return EmbeddedEngine(policy_of(model), **options)


def assert_exact(model, asked, generation):
    ids = [*asked.prompt, *ids_of(generation)]
    expected = naive_logprobs(model, ids, asked.sampling.logprob_temperature)[len(asked.prompt) - 1 :]
    assert [token.logprob for token in generation.tokens] == pytest.approx(expected.tolist(), abs=1e-4)


async def play_episodes(model, engine, seed, episodes=6):
    """Episodes share prefixes, join at different times, and come back for more turns."""
    rng = random.Random(seed)
    system = [rng.randrange(VOCABULARY) for _ in range(9)]

    async def episode(number):
        context = system + [number % 2] * (number % 3)
        for _ in range(3):
            asked = request(context, rng.randint(1, 6), seed=number // 2, temperature=rng.choice([0, 0.7, 1.0]))
            generation = await engine.generate(asked)
            assert_exact(model, asked, generation)
            context = context + ids_of(generation) + [rng.randrange(VOCABULARY) for _ in range(rng.randint(0, 4))]

    await asyncio.gather(*map(episode, range(episodes)))


def fixed_logits_model(logits):
    """Whatever the context, the first tokens get these logits and the others none."""
    model = stock_model("qwen3")
    model.lm_head = torch.nn.Linear(32, VOCABULARY)
    model.lm_head.weight.data.zero_()
    model.lm_head.bias.data = torch.tensor(logits + [-1e4] * (VOCABULARY - len(logits)))
    return model


@pytest.mark.parametrize("name", ARCHITECTURES)
async def test_logprobs_match_a_plain_forward_pass(name):
    model = stock_model(name)
    await play_episodes(model, engine_of(model), seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", MORE_FAMILIES)
async def test_more_families_share_prefixes_and_match_a_plain_forward_pass(name):
    model = stock_model(name)
    engine = engine_of(model)
    assert isinstance(engine.decoder, TreeDecoder)
    await play_episodes(model, engine, seed=0)


async def test_a_mamba_mixers_limits_on_its_time_step_hold_while_decoding():
    limits = {"time_step_limit": (0.2, 1.5), "ssm_multipliers": [1.0] * 4 + [2.0]}
    config = tf.FalconH1Config(**SIZES, **MAMBA, mamba_d_ssm=64, **limits)
    model = tf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    await play_episodes(model, engine_of(model), seed=0, episodes=2)


@pytest.fixture
def unproved(monkeypatch):
    monkeypatch.setattr("agentrl.models.policy.attention_windows", lambda model: None)


@pytest.mark.parametrize("trees", [True, False])
async def test_a_reply_that_outgrows_the_original_context_takes_the_long_frequencies(trees, request):
    if not trees:
        request.getfixturevalue("unproved")
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    config = tf.Phi3Config(
        **SIZES, max_position_embeddings=64, original_max_position_embeddings=8, rope_parameters=rope
    )
    model = tf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    engine = engine_of(model)
    assert isinstance(engine.decoder, TreeDecoder) == trees
    prompts = [list(range(length)) for length in (3, 6, 11)]
    sampling = Sampling(max_new_tokens=7, seed=0)
    replies = await asyncio.gather(*(engine.generate(Request(prompt=ids, sampling=sampling)) for ids in prompts))
    for ids, reply in zip(prompts, replies, strict=True):
        for token in reply.tokens:
            logits = model(torch.tensor([ids]), use_cache=False).logits[0, -1]
            assert token.logprob == pytest.approx(logits.log_softmax(-1)[token.id].item(), abs=1e-4)
            ids.append(token.id)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="layers are fused on x86 only")
@pytest.mark.parametrize("name", ["llama", "qwen2, biases", "qwen3", "mistral, all sliding"])
async def test_fused_layers_take_new_weights_biases_and_norms(name):
    engine, newer = engine_of(stock_model(name)), stock_model(name)
    assert all(isinstance(layer.self_attn.k_proj, Sibling) for layer in engine.policy.model.model.layers)
    for parameter in newer.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    await engine.update_weights(dict(newer.named_parameters()), 1)
    await play_episodes(newer, engine, seed=0, episodes=2)


def test_a_state_that_is_ignored_is_noticed_under_a_large_offset_in_the_logits(unproved):
    def forget(_, args, options):
        if options["input_ids"].shape[1] > 1:
            return args, options | {name: None for name in ("cache", "past_key_values") if name in options}

    model = stock_model("lfm2, convolutions")
    model.register_forward_pre_hook(forget, with_kwargs=True)
    model.lm_head.register_forward_hook(lambda _, __, logits: logits + 40)
    assert not EmbeddedEngine(policy_of(model).copy(torch.bfloat16)).decoder._resumes


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx512_bf16"), reason="needs native bfloat16")
def test_rounding_does_not_keep_a_real_model_from_being_fused():
    engine = EmbeddedEngine.load(SMOLLM2, device="cpu", dtype="bfloat16")
    assert isinstance(engine.policy.model.model.layers[0].self_attn.k_proj, Sibling)


async def test_layers_whose_outputs_must_be_contiguous_are_not_fused():
    def forward(mlp, inputs):
        return mlp.down_proj(mlp.gate_proj(inputs).view(-1).view(1, -1, 48) * mlp.up_proj(inputs))

    model = stock_model()
    mlp = model.model.layers[1].mlp
    mlp.__class__ = type("Flattening", (type(mlp),), {"forward": forward})
    await play_episodes(model, engine_of(model), seed=0, episodes=2)


@pytest.mark.parametrize("seed", range(4))
async def test_a_small_cache_evicts_and_preempts_and_stays_exact(seed):
    model = stock_model()
    engine = engine_of(model, cache_gb=45.5 * BYTES_PER_TOKEN / 1e9)
    engine.decoder.prefill_tokens = 4
    await play_episodes(model, engine, seed, episodes=12)
    assert engine.decoder.capacity == 44  # and the scratch page
    assert sum(part.nbytes for layer in engine.decoder.passes.store.layers for part in layer) <= 45 * BYTES_PER_TOKEN
    with pytest.raises(EngineError, match="raise cache_gb"):
        await engine.generate(request(range(40)))


async def test_a_small_cache_of_recurrent_states_stays_exact():
    model = stock_model("lfm2, convolutions")
    await play_episodes(model, engine_of(model, cache_gb=14e-6), seed=1)


@pytest.mark.parametrize("name", ["llama", "lfm2, convolutions"])
async def test_a_prefix_is_computed_once_for_a_group_and_kept_between_turns(name):
    engine, prompt = engine_of(stock_model(name)), list(range(50))
    replies = await asyncio.gather(*(engine.generate(request(prompt, 4, seed=seed)) for seed in range(8)))
    first_turn = engine.decoder.computed_tokens
    assert first_turn <= 50 + 8 * 3
    await engine.generate(request([*prompt, *ids_of(replies[0]), 7, 8], 1))
    assert engine.decoder.computed_tokens - first_turn == 3


async def test_a_request_joins_a_running_batch_and_leaves_it_first():
    engine, seen = engine_of(stock_model()), []
    long = asyncio.create_task(engine.generate(request([1], 200), seen.append))
    while not seen:
        await asyncio.sleep(0)
    await engine.generate(request([2], 2))
    assert len(seen) < 20
    assert (await long).tokens == seen


async def test_a_seed_fixes_the_reply_whatever_else_is_in_the_batch():
    engine = engine_of(stock_model())
    alone = await engine.generate(request([1, 2], 12, seed=3))
    crowd = await asyncio.gather(*(engine.generate(request([1, 2], 12, seed=seed)) for seed in range(8)))
    assert ids_of(crowd[3]) == ids_of(alone)
    assert len({tuple(ids_of(each)) for each in crowd}) == 8


async def test_sampler_and_trainer_take_logprobs_at_the_temperature():
    model = fixed_logits_model([2.0, 0.0])
    [token] = (await engine_of(model).generate(request([5], 1, temperature=0.5))).tokens
    [tree] = logprobs_by_tree(policy_of(model), [segment([5, token.id], [0, 1], temperature=0.5)], 100)
    assert token.logprob == pytest.approx(-0.018, abs=1e-3) == tree.logprobs.item()


@pytest.mark.parametrize(
    ("sampling", "shares"),
    [
        ({}, [0.5, 0.3, 0.2]),
        ({"top_p": 0.7}, [0.625, 0.375]),
        ({"top_k": 2}, [0.625, 0.375]),
        ({"temperature": 0}, [1]),
    ],
)
async def test_samples_follow_the_distribution_and_ignore_the_generation_config(sampling, shares):
    model = fixed_logits_model([math.log(p) for p in (0.5, 0.3, 0.2)])
    model.generation_config.top_k, model.generation_config.temperature = 1, 0.1
    engine = engine_of(model)
    replies = await asyncio.gather(*(engine.generate(request([5], 8, seed=seed, **sampling)) for seed in range(300)))
    counts = Counter(token for reply in replies for token in ids_of(reply))
    assert [counts[token] / 2400 for token in sorted(counts)] == pytest.approx(shares, abs=0.03)


async def test_samples_cover_a_vocabulary_of_several_blocks(tiny_model):
    engine = EmbeddedEngine.load(tiny_model, dtype="float32")
    replies = await asyncio.gather(*(engine.generate(request([5], 1, seed=seed)) for seed in range(1000)))
    with torch.no_grad():
        probabilities = engine.policy.logits([engine.policy.probe([5])], [0])[0].softmax(-1)
    assert sum(reply.tokens[0].logprob for reply in replies) / 1000 == pytest.approx(
        (probabilities * probabilities.log()).sum().item(), abs=0.1
    )


async def test_stop_tokens_are_kept_and_are_not_truncation_even_at_the_cap():
    model = fixed_logits_model([0.0])
    assert (await engine_of(model).generate(request([5], 3))).finish == "length"
    at_cap = await engine_of(model).generate(request([5], 1, stop_ids=[0]))
    model.generation_config.eos_token_id = [9, 0]
    second_end_id = await engine_of(model).generate(request([5], 3))
    assert [(ids_of(each), each.finish) for each in (at_cap, second_end_id)] == [([0], "stop")] * 2


async def test_cancelling_stops_the_work_and_spares_the_others():
    model = stock_model()
    engine, seen, other = engine_of(model), [], request([1, 2, 3], 30, seed=1)
    cancelled = asyncio.create_task(engine.generate(request([1, 2, 3], 1000), seen.append))
    spared = asyncio.create_task(engine.generate(other))
    while len(seen) < 3:
        await asyncio.sleep(0)
    cancelled.cancel()
    assert_exact(model, other, await spared)
    await engine._pump
    assert engine.decoder.computed_tokens < 45


@pytest.mark.parametrize("name", ["llama", "lfm2, convolutions"])
async def test_new_weights_reach_cached_prefixes_tied_heads_and_requests_in_flight(name):
    old, new, asked, seen = stock_model(name, 0), stock_model(name, 1), request(range(20), 40), []
    engine = engine_of(old)
    flying = asyncio.create_task(engine.generate(asked, seen.append))
    while len(seen) < 6:
        await asyncio.sleep(0)
    await engine.update_weights(dict(new.named_parameters()), 1)
    tokens = (await flying).tokens
    ids = [*asked.prompt, *(token.id for token in tokens)]
    by_version = [naive_logprobs(model, ids)[19:] for model in (old, new)]
    assert len(tokens) == 40 and {token.version for token in tokens} == {0, 1}
    assert [t.logprob for t in tokens] == pytest.approx(
        [by_version[t.version][i].item() for i, t in enumerate(tokens)], abs=1e-4
    )
    assert_exact(new, asked, await engine.generate(asked))


async def test_a_missing_tensor_changes_nothing():
    model, weights = stock_model(), dict(stock_model(seed=1).named_parameters())
    engine = engine_of(model)
    del weights["model.norm.weight"]
    with pytest.raises(EngineError, match=r"model\.norm\.weight"):
        await engine.update_weights(weights, 1)
    generation = await engine.generate(request([1, 2]))
    assert generation.tokens[0].version == 0
    assert_exact(model, request([1, 2]), generation)


@pytest.mark.parametrize(("prompt", "cause"), [([], "empty"), ([VOCABULARY], "vocabulary"), ([1] * 3000, "takes 2048")])
async def test_a_bad_request_fails_alone(prompt, cause):
    engine = engine_of(stock_model())
    good, bad = await asyncio.gather(*(engine.generate(request(p)) for p in ([1], prompt)), return_exceptions=True)
    assert len(good.tokens) == 6
    assert isinstance(bad, EngineError) and cause in str(bad)


async def test_a_failed_pass_leaves_no_uncomputed_node_behind():
    model = stock_model()
    engine, asked = engine_of(model), request(range(10))
    hook = engine.policy.model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(EngineError, match="ZeroDivisionError"):
        await engine.generate(asked)
    hook.remove()
    assert_exact(model, asked, await engine.generate(asked))


async def test_logits_that_are_not_finite_are_an_error():
    with pytest.raises(EngineError, match="not finite"):
        await engine_of(fixed_logits_model([math.nan])).generate(request([1]))
