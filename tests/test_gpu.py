"""`make test-gpu`. The models are random, so nothing is downloaded."""

import copy

import pytest
import torch

import agentrl
from agentrl.engines.embedded.engine import EmbeddedEngine
from agentrl.models import attention
from agentrl.models.policy import Policy
from agentrl.models.process import tuned_for
from agentrl.models.tree_logprobs import end_to_end, logprobs_by_tree
from agentrl.settings import Settings
from tests.architectures import (
    ARCHITECTURES,
    ROWS,
    assert_same_gradients,
    branching_segments,
    naive_sampled_logprobs,
    stock_model,
)
from tests.commands.toy import save_model, toy_recipe
from tests.engines.test_embedded import play_episodes
from tests.trainers.kit import torch_backend

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.fixture(autouse=True)
def tuned_as_in_a_run():
    with tuned_for(torch.device("cuda")):
        yield


@pytest.mark.parametrize("name", ARCHITECTURES)
async def test_the_trainer_and_the_engine_match_a_plain_pass_on_the_cpu(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, segments = stock_model(name), branching_segments(0, longest=150)
    policy = Policy.adopt(copy.deepcopy(model).cuda())
    assert policy.shares_prefixes == (name not in ROWS)
    await play_episodes(model, EmbeddedEngine(policy.copy()), seed=0)
    expected = naive_sampled_logprobs(model, segments)
    expected.sum().backward()
    for tree in logprobs_by_tree(policy, segments, None):
        torch.testing.assert_close(tree.logprobs.cpu(), expected[tree.places.cpu()], rtol=0, atol=2e-4)
        tree.logprobs.sum().backward()
    assert_same_gradients(
        {n: p.grad.cpu() for n, p in policy.trained_parameters().items() if p.grad is not None}, model
    )


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5, linear attention"])
async def test_decoding_replays_graphs(name):
    model = stock_model(name)
    engine = EmbeddedEngine(Policy.adopt(copy.deepcopy(model).cuda()))
    await play_episodes(model, engine, seed=0, episodes=12)
    assert engine.decoder.passes.graphs._graphs


@pytest.mark.parametrize("name", ["qwen3", "mistral, all sliding"])
def test_bfloat16_runs_on_the_variable_length_kernel(name, monkeypatch):
    model, segments, lengths = stock_model(name), branching_segments(0, longest=150), []
    kernel = attention.VarlenAttention.__call__
    monkeypatch.setattr(attention.VarlenAttention, "__call__", lambda *a: lengths.append(len(a[1])) or kernel(*a))
    policy = Policy.adopt(copy.deepcopy(model).cuda())
    policy.cast(torch.bfloat16)
    found = end_to_end(list(logprobs_by_tree(policy, segments, None)), "logprobs")
    assert max(lengths) > 100 and (found - naive_sampled_logprobs(model, segments)).abs().mean() < 0.05


@pytest.mark.parametrize("settings", [{}, {"max_lag": 1}, {"algorithm": "ppo", "kl_coef": 0.01}, {"ranks": 1}])
def test_training_in_bfloat16_learns_and_resumes(settings, tmp_path):
    if "ranks" in settings:
        pytest.importorskip("ray")
        if torch.cuda.device_count() < 2:
            pytest.skip("a rank and an engine need a GPU each")
    recipe = toy_recipe(save_model(tmp_path / "toy"), device="cuda", dtype="bfloat16", **settings)
    agentrl.train(recipe, tmp_path / "run", steps=6)
    rows = agentrl.train(recipe, tmp_path / "run", steps=16).metrics
    assert rows[1]["logprob_gap"] < 0.05 and rows[-1]["eval_reward"] > rows[0]["eval_reward"] + 0.5


def test_offloading_frees_the_gpu_and_loses_nothing():
    segments = branching_segments(0)
    backend = torch_backend(Policy.adopt(stock_model().cuda()), Settings(dtype="bfloat16"))
    before, held = backend.logprobs(segments), torch.cuda.memory_allocated()
    backend.offload()
    assert torch.cuda.memory_allocated() <= held - sum(master.nbytes for master in backend.masters.values())
    torch.testing.assert_close(backend.logprobs(segments), before)
