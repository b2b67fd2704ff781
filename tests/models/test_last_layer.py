"""The last layer leaves out the tokens that predict nothing."""

import pytest
import torch

from agentrl.models import sight, tile_kernels, walk
from agentrl.models.tree_logprobs import logprobs_by_tree
from agentrl.trainers.torch.layers import checkpoint_activations
from tests.architectures import ARCHITECTURES, MORE_FAMILIES, ROWS, branching_segments, policy_of, segment, stock_model
from tests.models.test_tree_logprobs import assert_matches_naive

TWO_TURNS = [segment(range(1, 91), [0] * 40 + [1] * 5 + [0] * 40 + [1] * 5)]


@pytest.mark.parametrize("name", ["llama", "qwen3.5 moe"])
def test_its_feed_forward_module_is_given_only_the_tokens_that_predict(name):
    model = stock_model(name)
    policy = policy_of(model)
    checkpoint_activations(policy.model)
    rows = [set(), set()]
    for seen, layer in zip(rows, policy.model.model.layers, strict=True):
        inner = next(layer.mlp.children())
        inner.register_forward_pre_hook(lambda _, inputs, seen=seen: seen.add(inputs[0].shape[-2]))
    assert_matches_naive(model, policy, TWO_TURNS, 1000)
    assert rows == [{89}, {10}]


@torch.no_grad()
def test_only_the_tokens_that_predict_attend_in_it(monkeypatch):
    monkeypatch.setattr(walk, "LONGEST_GATHER", 0)
    attending = {}
    monkeypatch.setattr(
        tile_kernels.TileSum,
        "add",
        lambda total, rows, *_: attending.setdefault(total, set()).update(range(rows.start, rows.stop)),
    )
    list(logprobs_by_tree(policy_of(stock_model()), TWO_TURNS, 1000))
    assert list(attending.values()) == [set(range(89)), {*range(39, 44), *range(84, 89)}]


@pytest.mark.parametrize("name", ["llama", "gpt-oss, sinks and experts", "mistral, all sliding"])
def test_skipping_every_unread_row_changes_nothing(name, monkeypatch):
    monkeypatch.setattr(sight, "FEWEST_SKIPPED", 1)
    model = stock_model(name)
    assert_matches_naive(model, policy_of(model), branching_segments(2), 16)


def test_a_model_whose_last_layer_mixes_tokens_after_its_feed_forward_module_skips_nothing():
    model = stock_model()
    last = model.model.layers[-1]
    last.register_forward_pre_hook(lambda layer, inputs: inputs[0] + layer.mlp(inputs[0]))
    policy = policy_of(model)
    assert policy.shares_prefixes and not policy.last_layer
    assert_matches_naive(model, policy, TWO_TURNS, 50)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in ARCHITECTURES | MORE_FAMILIES if name not in ROWS])
def test_every_family_that_runs_as_a_tree_can_skip(name):
    assert policy_of(stock_model(name)).last_layer
