import copy

import numpy as np
import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNorm

from agentrl import ConfigError
from agentrl.models import attention, attention_blocks, logprobs, tree_logprobs
from agentrl.models.norms import FusedRMSNorm, fuse_norms
from agentrl.models.policy import Policy
from agentrl.models.tree_logprobs import logprobs_by_tree
from tests.architectures import (
    ARCHITECTURES,
    ROWS,
    SIZES,
    assert_same_gradients,
    branching_segments,
    naive_sampled_logprobs,
    policy_of,
    segment,
    stock_model,
)


def assert_matches_naive(model, policy, segments, budget):
    expected = naive_sampled_logprobs(model, segments).float()
    weights = torch.randn(len(expected), generator=torch.Generator().manual_seed(0))
    (expected * weights).sum().backward()
    found = torch.full_like(expected, torch.nan)
    for tree in logprobs_by_tree(policy, segments, budget):
        found[tree.places] = tree.logprobs.detach()
        (tree.logprobs * weights[tree.places]).sum().backward()
    torch.testing.assert_close(found, expected.detach(), rtol=0, atol=1e-4)
    assert_same_gradients({n: p.grad for n, p in policy.trained_parameters().items() if p.grad is not None}, model)


@pytest.mark.parametrize("budget", [8, 1000])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logprobs_and_gradients_match_one_sequence_at_a_time(name, budget):
    model = stock_model(name)
    policy = policy_of(model)
    assert policy.shares_prefixes == (name not in ROWS)
    assert_matches_naive(model, policy, branching_segments(seed=budget), budget)


@pytest.mark.parametrize("name", ["llama", "gemma2, soft caps"])
@pytest.mark.parametrize("seed", range(3))
def test_long_trees_of_many_blocks_and_chunks(name, seed, monkeypatch):
    monkeypatch.setattr(logprobs, "CHUNK_ELEMENTS", 5000)
    model = stock_model(name)
    assert_matches_naive(model, policy_of(model), branching_segments(seed, count=12, longest=300), 2000)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_scores_and_logits_too_many_to_keep_are_computed_in_parts(name, monkeypatch):
    for module, limit, value in [
        (tree_logprobs, "LOGITS_AT_ONCE", 500),
        (attention, "KEPT_PAIRS", 0),
        (attention_blocks, "PIECE", 4),
    ]:
        monkeypatch.setattr(module, limit, value)
    monkeypatch.setattr(attention_blocks, "BATCH_PAIRS", 200)
    model, rows = stock_model(name), []
    policy = policy_of(model)
    policy.model.get_output_embeddings().register_forward_hook(lambda _, __, logits: rows.append(logits.shape[-2]))
    assert_matches_naive(model, policy, branching_segments(3, longest=25), 1000)
    assert max(rows) == 5


def test_a_model_that_changes_its_logits_in_another_way_keeps_them_whole(monkeypatch):
    monkeypatch.setattr(tree_logprobs, "LOGITS_AT_ONCE", 500)
    model = stock_model()
    model.register_forward_hook(lambda _, __, output: output.__setitem__("logits", output.logits.sin() * 2))
    assert_matches_naive(model, policy_of(model), branching_segments(3), 1000)


@pytest.mark.parametrize(("window", "length"), [(None, 1000), (200, 5000)])
def test_attention_costs_what_the_paths_and_the_window_need(window, length):
    paths = [(np.arange(length) + tree * length, length) for tree in range(10)]
    pairs = sum(b.query_rows.numel() * b.key_slots.shape[1] for b in attention_blocks.lay_out(paths, window).batches)
    assert pairs < 2.5 * 10 * length * (window or length / 2)


def test_long_episodes_share_their_prompt_by_default():
    prompt = [1] * 1500
    segments = [segment([*prompt, 50 + i, *[2] * 99], [0] * 1500 + [1] * 100) for i in range(4)]
    trees = logprobs_by_tree(policy_of(stock_model()), segments, None)
    assert sum(tree.computed_tokens for tree in trees) == 1500 + 4 * 99


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("kind", [LlamaRMSNorm, Qwen3_5RMSNorm])
def test_a_fused_norm_matches_the_stock_one(kind, dtype, tolerance):
    torch.manual_seed(0)
    stock = kind(64, 0.1)
    stock.weight.data.normal_()
    fused = torch.nn.Sequential(copy.deepcopy(stock))
    fuse_norms(fused)
    assert isinstance(fused[0], FusedRMSNorm)
    inputs, upstream, results = torch.randn(1, 50, 64) + 1, torch.randn(1, 50, 64) + stock.weight.detach(), []
    for norm, seen in ((stock, inputs.clone()), (fused[0].to(dtype), inputs.to(dtype))):
        output = norm(seen.requires_grad_())
        results.append([output, *torch.autograd.grad(output, [seen, norm.weight], upstream.to(output))])
    assert all(
        (found - expected).norm() < tolerance * expected.norm() for expected, found in zip(*results, strict=True)
    )


def test_shared_tokens_are_computed_once():
    prompt = list(range(40))
    segments = [segment([*prompt, 50 + i, 60, 61, 62], [0] * 40 + [1, 1, 1, 0]) for i in range(8)]
    [tree] = logprobs_by_tree(policy_of(stock_model()), segments, 1000)
    assert tree.computed_tokens == 40 + 8 * 2


def test_dropout_is_off():
    policy, segments = Policy.adopt(stock_model("gpt2").train()), branching_segments(0)
    first, second = (next(logprobs_by_tree(policy, segments, 1000)).logprobs for _ in range(2))
    assert torch.equal(first, second)


def test_a_model_that_mixes_tokens_behind_its_config_takes_one_sequence_per_row():
    model = stock_model()
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output + output.cumsum(1))
    policy = policy_of(model)
    assert not policy.shares_prefixes
    assert_matches_naive(model, policy, branching_segments(1), 1000)


def test_large_attention_scores_survive_bfloat16():
    """As in Qwen2's first layer, biases on the slowest rotary pair add a large constant to every score."""
    torch.manual_seed(0)
    config = transformers.Qwen2Config(**SIZES, rope_parameters={"rope_type": "default", "rope_theta": 1e12})
    model, segments = transformers.Qwen2ForCausalLM(config).eval(), branching_segments(1)
    for projection in (model.model.layers[0].self_attn.q_proj, model.model.layers[0].self_attn.k_proj):
        projection.weight.data[3::8], projection.bias.data[3::8] = 0, 64
    policy = policy_of(model).copy(torch.bfloat16)
    found = tree_logprobs.end_to_end(list(logprobs_by_tree(policy, segments, None)), "logprobs")
    assert (found - naive_sampled_logprobs(model, segments)).abs().mean() < 0.03
    assert policy.large_scores == {0: True, 1: False}


def test_a_window_that_the_model_ignores_is_ignored():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, sliding_window=5)).eval()
    assert_matches_naive(model, policy_of(model), branching_segments(1), 1000)


@pytest.mark.parametrize(
    ("kind", "config", "message"),
    [("BertForMaskedLM", "BertConfig", "see later ones"), ("LlamaForSequenceClassification", "LlamaConfig", "lm_head")],
)
def test_a_checkpoint_that_loads_but_is_no_causal_model_is_refused(kind, config, message, tmp_path):
    getattr(transformers, kind)(getattr(transformers, config)(**SIZES)).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=message):
        Policy.load(str(tmp_path), torch.device("cpu"))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 1e-2)])
def test_the_gradient_of_a_nearly_certain_target_is_exact_when_rows_and_targets_repeat(dtype, tolerance):
    logits = torch.tensor([[8.0, 0, 1, -1], [0, 1, 2, 0.5], [0, 7, 0, 0]], requires_grad=True)
    rows, targets = torch.tensor([0, 0, 1, 1, 1, 2]), torch.tensor([0, 0, 3, 1, 3, 1])
    weights = torch.tensor([1.0, -0.3, 0.7, 2.0, -1.1, 0.9])
    [expected] = torch.autograd.grad(logits.double().log_softmax(-1)[rows, targets], logits, weights.double())
    found, _ = logprobs.target_logprobs(logits.to(dtype) * 1, torch.ones(3), [], rows, targets)
    torch.testing.assert_close(torch.autograd.grad(found, logits, weights)[0], expected, rtol=tolerance, atol=1e-6)


def test_entropy_is_that_of_the_distribution():
    logits = torch.randn(3, 7)
    _, entropy = logprobs.target_logprobs(logits, torch.full([3], 0.5), [6], torch.arange(3), torch.zeros(3).long())
    torch.testing.assert_close(entropy, torch.distributions.Categorical(logits=logits[:, :6] / 0.5).entropy())
