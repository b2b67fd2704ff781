"""How often the host waits for the GPU. Each wait leaves the GPU idle until the host has launched more work."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from agentrl.engines.embedded.decoding import Decoding
from agentrl.engines.embedded.engine import EmbeddedEngine
from agentrl.trainers.backend import Batch
from agentrl.trainers.losses import Objective
from tests.architectures import branching_segments
from tests.engines.test_embedded import request
from tests.gpu_kit import cuda, gpu_backend, gpu_policy, host_model, host_syncs, imitate, letters_grammar  # noqa: F401


def syncs_of_a_step(engine, asked):
    """Of a step that replays a graph."""
    batch = [Decoding.begin(each, engine.policy) for each in asked]
    for _ in range(4):
        engine._step(batch)
    with host_syncs() as syncs:
        assert len(engine._step(batch)) == len(batch)
    return syncs


@pytest.mark.parametrize(
    ("name", "layers", "expected"), [("dense", 2, 1), ("dense", 6, 1), ("hybrid", 2, 1), ("mixture", 2, 2)]
)
def test_a_decoding_step_waits_once_for_its_tokens_and_once_for_their_experts(name, layers, expected):
    engine = EmbeddedEngine(gpu_policy(host_model(name, layers), torch.bfloat16), cache_gb=0.01)
    syncs = syncs_of_a_step(engine, [request([3, 4, seed], seed=seed, temperature=seed) for seed in range(3)])
    assert syncs.total() == expected, syncs


def test_grammars_and_banned_tokens_add_no_wait_and_top_p_and_alternatives_add_one_for_the_batch():
    engine = EmbeddedEngine(gpu_policy(host_model("dense"), torch.bfloat16), cache_gb=0.01)
    engine.policy.banned_ids = [90, 91]
    asked = [request([3, 4, seed], seed=seed) for seed in range(3)]
    for requests, expected in [
        ([replace(each, grammar=letters_grammar()) for each in asked], 1),
        ([replace(each, top_logprobs=2) for each in asked], 2),
        ([*asked, *(request([5, seed], top_p=0.9) for seed in range(3))], 2),
    ]:
        syncs = syncs_of_a_step(engine, requests)
        assert syncs.total() == expected, syncs


@pytest.mark.parametrize(
    ("name", "layers", "at_the_end"), [("dense", 2, 2), ("dense", 6, 2), ("hybrid", 2, 2), ("mixture", 2, 3)]
)
def test_an_update_waits_once_in_each_loss_and_then_for_its_metrics_and_its_norm(name, layers, at_the_end):
    """No pass of the model waits. A mixture also reads how many choices of experts were overruled."""
    backend = gpu_backend(host_model(name, layers), dtype="bfloat16", token_budget=16)
    segments = branching_segments(0, count=5)
    if backend.policy.routers:
        segments = [replace(each, experts=[bytes([0, 1] * layers)] * len(each.ids)) for each in segments]
    ones = torch.ones(sum(sum(each.mask) for each in segments))
    columns = {"advantages": ones, "sampler_logprobs": -ones, "sequences": ones.long(), "supplied": 0 * ones}
    batch = Batch(segments=segments, columns=columns, weights=ones)
    imitate(backend, segments[:1])  # kernels are tried out on first use
    loss = Mock(wraps=Objective())
    with host_syncs() as syncs:
        backend.update(batch, loss)
    assert loss.call_count > 1
    assert syncs.total() == loss.call_count + at_the_end, syncs
