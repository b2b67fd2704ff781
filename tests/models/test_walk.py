"""Trees that do not fit in one pass."""

import random
from itertools import chain

import pytest
import torch
import transformers as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from agentrl import Sampling
from agentrl.engines.embedded.engine import EmbeddedEngine
from agentrl.engines.protocol import Request
from agentrl.models import sight, walk
from agentrl.models.pieces import cut_tree, down_and_up, grow_tree
from agentrl.models.tree_logprobs import end_to_end, logprobs_by_tree
from agentrl.trainers.backend import Batch
from tests.architectures import (
    ARCHITECTURES,
    MORE_FAMILIES,
    ROWS,
    SIZES,
    VOCABULARY,
    assert_same_gradients,
    branching_segments,
    naive_logprobs,
    naive_sampled_logprobs,
    policy_of,
    segment,
    stock_model,
)
from tests.models.test_tree_logprobs import assert_matches_naive
from tests.trainers.test_torch_backend import backend_of

HYBRID = "qwen3.5, linear attention"


def forking_episode(turns, prompt=20, reasoning=6, kept=9):
    rng = random.Random(0)
    context = rng.choices(range(VOCABULARY), k=prompt)
    for _ in range(turns):
        yield segment(context + rng.choices(range(VOCABULARY), k=reasoning), [0] * len(context) + [1] * reasoning)
        context = context + rng.choices(range(VOCABULARY), k=kept)


def distinct(segments):
    return len({tuple(each.ids[:depth]) for each in segments for depth in range(1, len(each.ids))})


def passes_of(policy):
    """Collects the tokens of each pass, and whether it has gradients."""
    passes = []
    embeddings = policy.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, ids, __: passes.append((ids[0].numel(), torch.is_grad_enabled())))
    return passes


@pytest.mark.slow
@pytest.mark.parametrize("budget", [1, 8, 13, 40, 150, 5000])
@pytest.mark.parametrize("name", ARCHITECTURES | MORE_FAMILIES)
def test_every_family_shares_and_matches_at_any_budget(name, budget):
    model = stock_model(name)
    policy = policy_of(model)
    assert policy.shares_prefixes == (name not in ROWS)
    if name.startswith("gemma4"):  # in float32, the naive gradient's own rounding takes most of the tolerance
        model.double()
    assert_matches_naive(model, policy, branching_segments(budget, longest=90 if budget > 100 else 12), budget)


@pytest.mark.parametrize("name", ["gpt-oss, sinks and experts", "gemma2, soft caps", "gemma4, shared keys"])
@pytest.mark.parametrize("budget", [16, 1000])
def test_attention_in_many_tiles(name, budget, monkeypatch):
    monkeypatch.setitem(sight.TILE, "cpu", 3)
    monkeypatch.setattr(sight, "FUSED_KEYS", 3)
    monkeypatch.setattr(walk, "LONGEST_GATHER", 0)
    model = stock_model(name)
    assert_matches_naive(model, policy_of(model), branching_segments(5), budget)


def test_the_replies_to_one_prompt_hardly_attend_to_each_other():
    root, _ = grow_tree([*[0] * 100, *[reply] * (90 + 5 * reply)] for reply in range(1, 9))
    [piece] = cut_tree(root, 2000, [()] * 8)
    seen = walk.PackedRow(piece, with_twigs=True).sight(torch.device("cpu"))
    pairs = sum((tile.rows.stop - tile.rows.start) * len(tile.keys) for tile in seen.tiles(fused=True))
    assert pairs < 1.5 * (seen.depths + 1).sum()


@pytest.mark.parametrize("budget", [1, 3, 1000])
def test_runs_of_one_token_avoid_a_mixers_decoding_path(budget):
    """Nemotron-H's decoding path writes in place, and does not clamp its step."""
    model = stock_model("nemotron-h")
    chain_of_forks = [segment([*range(length), 50, 51], [0] + [1] * (length + 1)) for length in range(1, 7)]
    assert_matches_naive(model, policy_of(model), chain_of_forks, budget)


@pytest.mark.parametrize("name", ["llama", HYBRID])
@pytest.mark.parametrize("budget", [32, 100, 1024])
def test_a_forking_episode_is_trained_through_once(name, budget):
    segments = list(forking_episode(30))
    policy = policy_of(stock_model(name))
    passes = passes_of(policy)
    reported = sum(tree.computed_tokens for tree in logprobs_by_tree(policy, segments, budget))
    trained = [size for size, learning in passes if learning]
    assert reported == sum(trained) == distinct(segments)
    assert max(trained) <= budget
    assert len(trained) <= reported // budget * 1.3 + 1
    assert len(passes) == 1 or budget < reported


def test_a_wide_tree_is_a_few_passes_and_a_few_calls_of_each_mixer():
    leaves = [
        segment([*[5] * 40, a, b, *[7] * (a % 3)], [0] * 40 + [1] * (2 + a % 3)) for a in range(30) for b in (1, 2)
    ]
    policy = policy_of(stock_model(HYBRID))
    passes = passes_of(policy)
    calls = []
    policy.model.model.layers[0].linear_attn.out_proj.register_forward_hook(lambda *_: calls.append(1))
    list(logprobs_by_tree(policy, [segment([*each.ids, 3], [*each.mask, 1]) for each in leaves], 100))
    assert len(passes) == 3
    assert len(calls) < 45


def whole_segment_loss(logprobs, columns):
    """Each token's gradient depends on all the others of its segment, as in GSPO."""
    same = (columns["sequences"][:, None] == columns["sequences"]).float()
    scores = logprobs + columns.get("values", 0)
    return ((same @ scores) / same.sum(1) + 4).square(), {}


OPTIONS = {
    "checkpointed": {"activation_checkpointing": True},
    "lora": {"lora_rank": 2, "kl_coef": 0.1},
    "a shared critic": {"algorithm": "ppo", "kl_coef": 0.1},
    "a separate critic": {"algorithm": "ppo", "critic": "separate", "freeze_layers": 1},
}


@pytest.mark.parametrize("options", OPTIONS)
def test_the_budget_never_changes_a_step(options):
    segments = branching_segments(4, count=6)
    sequences = torch.tensor([index for index, each in enumerate(segments) for _ in range(sum(each.mask))])
    batch = Batch(segments=segments, columns={"sequences": sequences}, weights=torch.ones(len(sequences)))
    model = stock_model(HYBRID)
    results = []
    for budget in (8, 1000):
        backend = backend_of(model, token_budget=budget, **OPTIONS[options])
        if backend.value_head:
            backend.value_head.weight.data.fill_(0.1)
        if backend.config.kl_coef:
            expected = naive_sampled_logprobs(model, segments)
            torch.testing.assert_close(backend.logprobs(segments, reference=True), expected, rtol=0, atol=1e-4)
        metrics = backend.update(batch, whole_segment_loss)
        results.append((metrics, {name: each.grad for name, each in backend.masters.items() if each.grad is not None}))
    assert results[0][0] == pytest.approx(results[1][0], rel=1e-4)
    scale = max(gradient.abs().max() for gradient in results[1][1].values())
    torch.testing.assert_close(results[0][1], results[1][1], rtol=1e-3, atol=2e-5 * scale)


def test_bfloat16_is_as_close_to_float32_in_many_pieces_as_in_one():
    model = stock_model()
    segments = list(forking_episode(12))
    naive_sampled_logprobs(model, segments).sum().backward()
    expected = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    errors = []
    for budget in (8, 1000):
        policy = policy_of(stock_model()).copy(torch.bfloat16)
        sums = {parameter: torch.zeros(parameter.shape) for parameter in policy.model.parameters()}
        for parameter, total in sums.items():
            parameter.register_hook(lambda gradient, total=total: total.add_(gradient).mul(0).bfloat16())
        for tree in logprobs_by_tree(policy, segments, budget):
            tree.logprobs.sum().backward()
        errors.append((torch.cat([total.flatten() for total in sums.values()]) - expected).norm())
    assert errors[0] < 1.5 * errors[1]


ROTARY = {
    "longrope": {"short_factor": [1.0] * 4, "long_factor": [1.0, 2.0, 4.0, 8.0], "original_max_position_embeddings": 8},
    "dynamic": {},
}


def rescaling_model(kind):
    torch.manual_seed(0)
    rope = {"rope_type": kind, "factor": 4.0, "rope_theta": 100.0, **ROTARY[kind]}
    config = tf.LlamaConfig(**SIZES, rope_parameters=rope, max_position_embeddings=8 if kind == "dynamic" else 32)
    return tf.LlamaForCausalLM(config).eval()


@pytest.mark.parametrize("kind", ROTARY)
async def test_sampler_and_trainer_agree_on_rotary_frequencies_that_depend_on_length(kind, monkeypatch):
    monkeypatch.setattr("agentrl.engines.embedded.engine.context_length", lambda _: 64)
    model = rescaling_model(kind)
    engine = EmbeddedEngine(policy_of(model))
    for prompt in ([5, 6, 7], [5, 6, 7, *range(20)]):
        tokens = (await engine.generate(Request(prompt=prompt, sampling=Sampling(max_new_tokens=16, seed=0)))).tokens
        sampled = segment(prompt + [token.id for token in tokens], [0] * len(prompt) + [1] * len(tokens))
        found = end_to_end(list(logprobs_by_tree(policy_of(model), [sampled], 8)), "logprobs")
        torch.testing.assert_close(found, torch.tensor([token.logprob for token in tokens]), rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", ROTARY)
def test_each_token_is_trained_as_the_stock_model_predicts_it_at_its_stages_length(kind):
    model = rescaling_model(kind)
    policy = policy_of(model)
    ids = list(range(1, 31))
    # The stock model takes its frequencies from the length of its input. It grows them, so the shortest goes first.
    stages = [naive_logprobs(model, [*ids, 0, 0][:length]) for length in (8, 16, 32)]
    ends = [model(input_ids=torch.tensor([ids[:1]])) and naive_last(model, ids[: length + 1]) for length in (8, 16)]
    expected = torch.cat([stages[0], ends[0], stages[1][8:], ends[1], stages[2][16:29]])
    expected.mean().square().backward()
    for tree in logprobs_by_tree(policy, [segment(ids, [0] + [1] * 29)], 8):
        torch.testing.assert_close(tree.logprobs, expected, rtol=0, atol=1e-4)
        tree.logprobs.mean().square().backward()
    assert_same_gradients({name: each.grad for name, each in policy.trained_parameters().items()}, model)


def naive_last(model, ids):
    return model(input_ids=torch.tensor([ids[:-1]])).logits[0, -1:].log_softmax(-1)[:, ids[-1]]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), max_size=12), st.integers(1, 30))
def test_pieces_keep_the_budget_hold_each_prefix_once_and_follow_their_parents_stem(sequences, budget):
    root, _ = grow_tree(sequences)
    prefixes = []
    pieces = [piece for piece, going_down in down_and_up(cut_tree(root, budget, [()] * 12)) if going_down]
    parents = {child: piece for piece in pieces for child in piece.children}
    for piece in pieces:
        limbs = piece.stem + piece.twigs
        stems = parents[piece].stem if piece in parents else [root]
        assert 0 < sum(len(limb.keys) for limb in limbs) <= budget
        assert all(limb.parent in (stems[-1], *limbs[:index]) for index, limb in enumerate(limbs))
        prefixes += [tuple(sequences[x.sequence][: depth + 1]) for x in limbs for depth in range(x.start, x.end)]
    expected = chain.from_iterable((tuple(each[: depth + 1]) for depth in range(len(each))) for each in sequences)
    assert sorted(prefixes) == sorted(set(expected))
    assert len(pieces) <= 1 or len(prefixes) > budget
