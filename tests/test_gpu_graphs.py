"""The engine on a GPU reads its pages with FlexAttention, and replays decoding steps as CUDA graphs."""

from unittest.mock import Mock

import pytest
import torch

from agentrl.engines.embedded import cuda_graphs, flex_attention, model_passes, pages
from agentrl.engines.embedded.engine import EmbeddedEngine
from tests.engines.test_embedded import play_episodes
from tests.gpu_kit import MORE_MODELS, cuda, gpu_policy, host_model  # noqa: F401

SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in MORE_MODELS]


@pytest.mark.parametrize("name", ["dense", "hybrid", "soft caps", *SLOW])
async def test_replayed_steps_match_a_plain_pass_while_the_cache_grows_and_the_weights_change(name, monkeypatch):
    monkeypatch.setattr(pages, "FIRST_SLOTS", flex_attention.PAGE_SIZE)
    monkeypatch.setattr(flex_attention, "PROMPT_QUERIES", 4)
    monkeypatch.setattr(cuda_graphs, "SIGHTINGS", 1)
    models = [host_model(name, seed=seed) for seed in (0, 1)]
    engine = EmbeddedEngine(gpu_policy(models[0]), cache_gb=0.01)
    for version, model in enumerate(models):
        await engine.update_weights(dict(model.named_parameters()), version)
        await play_episodes(model, engine, seed=version, episodes=3)
        assert engine.decoder.passes.graphs._graphs
    assert engine.decoder.passes.store.allocated > 3


async def test_decoding_goes_on_when_a_recording_fails(monkeypatch):
    model = host_model("hybrid")
    engine = EmbeddedEngine(gpu_policy(model), cache_gb=0.01)
    monkeypatch.setattr(torch.cuda, "graph", Mock(side_effect=torch.OutOfMemoryError("out of memory")))
    with pytest.warns(UserWarning, match="without CUDA graphs") as warned:
        await play_episodes(model, engine, seed=0, episodes=2)
    assert sum("without CUDA graphs" in str(each.message) for each in warned) == 1


@torch.no_grad()
def test_graphs_that_ignore_their_inputs_are_not_used(monkeypatch):
    monkeypatch.setattr(model_passes, "CudaRecorder", lambda device: lambda rehearse, step: step().clone)
    assert model_passes.exact_recorder(gpu_policy(host_model("dense"))) is None


@torch.no_grad()
def test_a_flex_kernel_that_is_wrong_is_not_used(monkeypatch):
    policy = gpu_policy(host_model("dense"))
    right = flex_attention.compiled(flex_attention.flex_attention)
    monkeypatch.setattr(flex_attention, "compiled", lambda _: lambda *a, **k: right(*a, **k | {"scale": 1.0}))
    with pytest.warns(UserWarning, match="cannot use FlexAttention"):
        assert not model_passes.flex_works(policy, model_passes.measured(policy).store)
