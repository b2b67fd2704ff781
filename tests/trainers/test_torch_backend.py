from dataclasses import replace
from functools import partial

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, FalconConfig, Mamba2Config

from agentrl.models.policy import Policy
from agentrl.settings import Settings
from agentrl.testing.backend_contract import BackendContract
from agentrl.trainers.backend import Batch
from examples.custom_backend import SGDBackend
from tests.architectures import (
    TOKENS,
    assert_same_gradients,
    branching_segments,
    naive_sampled_logprobs,
    policy_of,
    segment,
    stock_model,
)
from tests.trainers.kit import torch_backend


def weighted(logprobs, columns):
    return -logprobs * columns["advantages"], {}


def backend_of(model, dtype=torch.float32, **settings):
    defaults = {"max_grad_norm": 1e9, "dtype": str(dtype).removeprefix("torch.")}
    return torch_backend(policy_of(model), Settings(**defaults | settings))


def on_policy_batch(backend, segments, advantages=None):
    logprobs = backend.logprobs(segments)
    advantages = torch.linspace(-1, 2, len(logprobs)) if advantages is None else advantages
    return Batch(
        segments=segments, columns={"advantages": advantages}, weights=torch.ones_like(logprobs) / len(logprobs)
    )


def snapshot(backend):
    return torch.cat([master.flatten() for master in backend.masters.values()])


@pytest.mark.parametrize("token_budget", [1, 1000])
def test_one_denominator_whether_one_batch_or_four(token_budget):
    segments = [segment(range(i, i + 3 + n), [0] * 3 + [1] * n) for i, n in enumerate([1, 2, 5, 12])]
    model = stock_model()
    backend = backend_of(model, token_budget=token_budget)
    batch = on_policy_batch(backend, segments)
    backend.update(batch, weighted)
    (-(naive_sampled_logprobs(model, segments) * batch.columns["advantages"]).sum() / 20).backward()
    assert_same_gradients({name: master.grad for name, master in backend.masters.items()}, model)


def test_a_batch_with_every_token_masked_changes_nothing():
    backend = backend_of(stock_model(), learning_rate=0.1, weight_decay=0.1)
    backend.update(on_policy_batch(backend, branching_segments(0)), weighted)  # gives Adam some momentum
    before = snapshot(backend)
    assert backend.update(on_policy_batch(backend, [segment([1, 2, 3], [0, 0, 0])]), weighted)["loss"] == 0
    assert torch.equal(snapshot(backend), before)


def test_a_gradient_that_is_not_finite_never_reaches_the_weights():
    backend = backend_of(stock_model(), learning_rate=0.1)
    before, segments = snapshot(backend), [segment([1, 2, 3], [0, 1, 1])]
    metrics = backend.update(on_policy_batch(backend, segments, torch.tensor([1, torch.inf])), weighted)
    assert metrics["skipped_updates"] == 1 and torch.equal(snapshot(backend), before)
    backend.update(on_policy_batch(backend, segments), weighted)
    assert snapshot(backend).isfinite().all() and not torch.equal(snapshot(backend), before)


def test_small_updates_add_up_under_bfloat16_across_save_load_and_export(tmp_path):
    model, name = stock_model().bfloat16().float(), "model.norm.weight"
    backend = backend_of(model, torch.bfloat16, learning_rate=1e-6)
    batch = on_policy_batch(backend, [segment([1, 2, 3], [0, 1, 1])])
    for step in range(100):
        if step == 50:
            backend.save(tmp_path)
            backend = backend_of(model, torch.bfloat16, learning_rate=1e-6)
            backend.load(tmp_path)
        backend.update(batch, weighted)
    assert backend.weights()[name].dtype == torch.bfloat16
    backend.export(tmp_path / "model")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)
    assert (exported.get_parameter(name) - 1).abs().median().item() == pytest.approx(1e-4, rel=0.1)
    assert exported.lm_head.weight is exported.model.embed_tokens.weight


def test_a_loaded_backend_goes_on_exactly_and_keeps_the_first_reference(tmp_path):
    model, segments = stock_model(), branching_segments(2)
    first, second = (backend_of(model, learning_rate=0.01, kl_coef=0.1) for _ in range(2))
    first.update(on_policy_batch(first, segments), weighted)
    first.save(tmp_path)
    second.load(tmp_path)
    for backend in (first, second):
        backend.update(on_policy_batch(backend, segments[:4]), weighted)
    assert torch.equal(snapshot(first), snapshot(second))
    starting = naive_sampled_logprobs(model, segments)
    torch.testing.assert_close(second.logprobs(segments, reference=True), starting, rtol=0, atol=1e-4)
    assert (second.logprobs(segments) - starting).abs().max() > 0.1


class TestTheTorchBackend(BackendContract):
    def make_backend(self, model, settings):
        return torch_backend(Policy.load(model, torch.device("cpu")), settings)


class TestWithLora(TestTheTorchBackend):
    settings = replace(BackendContract.settings, lora_rank=2, activation_checkpointing=True)


class TestWithASeparateCriticAndFrozenLayers(TestTheTorchBackend):
    settings = replace(BackendContract.settings, algorithm="ppo", critic="separate", freeze_layers=1)


class TestTheExampleBackend(BackendContract):
    def make_backend(self, model, settings):
        return SGDBackend(model, settings)


@pytest.mark.parametrize("name", ["llama", "lfm2, convolutions"])
@pytest.mark.parametrize("option", ["activation_checkpointing", pytest.param("compile", marks=pytest.mark.slow)])
def test_saving_memory_or_time_keeps_the_gradient(name, option):
    model, segments = stock_model(name), branching_segments(3, count=4)
    backend = backend_of(model, **{option: True})
    batch = on_policy_batch(backend, segments)
    backend.update(batch, weighted)
    (-(naive_sampled_logprobs(model, segments) * batch.columns["advantages"]).mean()).backward()
    assert_same_gradients({name: master.grad for name, master in backend.masters.items()}, model)


@pytest.mark.slow
def test_checkpointed_layers_are_compiled(monkeypatch):
    graphs = []
    torch.compiler.reset()
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    model, segments = stock_model(), branching_segments(3, count=4)
    backend = backend_of(model, compile=True, activation_checkpointing=True, token_budget=16)
    expected = naive_sampled_logprobs(model, segments)
    ones = torch.ones(len(expected))
    backend.update(Batch(segments=segments, columns={"advantages": ones}, weights=ones), weighted)
    (-expected.sum()).backward()
    assert_same_gradients({name: master.grad for name, master in backend.masters.items()}, model)
    assert sum(graph.code.count("linear(") for graph in graphs) >= 7


def test_frozen_layers_have_no_master_and_stay_as_they_are():
    model = stock_model("qwen3")
    backend = backend_of(model, freeze_layers=1, learning_rate=0.1)
    backend.update(on_policy_batch(backend, branching_segments(0)), weighted)
    moved = {name for name, weight in backend.weights().items() if not torch.equal(weight, model.get_parameter(name))}
    assert moved == set(backend.masters) == {n for n, _ in model.named_parameters() if not ("0" in n or "embed" in n)}


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_lora_needs_no_reference_copy_and_exports_an_adapter_that_peft_loads(name, tmp_path):
    model, segments = stock_model(name), branching_segments(0)
    backend = backend_of(model, lora_rank=2, kl_coef=0.1, learning_rate=0.01, export="adapter")
    backend.update(on_policy_batch(backend, segments), weighted)
    assert backend.reference is None and all("lora_" in name for name in backend.masters)
    backend.export(tmp_path)
    merged = stock_model(name)
    merged.load_state_dict(backend.weights(), strict=False)
    assert (backend.logprobs(segments) - naive_sampled_logprobs(model, segments)).abs().max() > 0.1
    for trained in (peft.PeftModel.from_pretrained(model, tmp_path).eval(), merged):
        torch.testing.assert_close(
            naive_sampled_logprobs(trained, segments), backend.logprobs(segments), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize(
    "config",
    [
        FalconConfig(**TOKENS, hidden_size=16, num_hidden_layers=1, num_attention_heads=2),
        Mamba2Config(**TOKENS, hidden_size=8, num_hidden_layers=1, num_heads=2, head_dim=8, n_groups=1, chunk_size=4),
    ],
    ids=["a subclass of Linear", "a state-space layer"],
)
def test_lora_finds_the_layers_that_it_can_adapt(config):
    model, segments = AutoModelForCausalLM.from_config(config).eval(), branching_segments(0, count=1)
    backend = backend_of(model, lora_rank=2, learning_rate=0.01)
    assert backend.update(on_policy_batch(backend, segments), weighted)["grad_norm"] > 0
    model.load_state_dict(backend.weights(), strict=False)
    torch.testing.assert_close(naive_sampled_logprobs(model, segments), backend.logprobs(segments), atol=1e-4, rtol=0)


def test_a_generation_config_that_transformers_would_not_save_is_exported_as_it_was(tmp_path):
    model = stock_model()
    model.generation_config.temperature, model.generation_config.eos_token_id = 0.6, [3, 4]
    backend_of(model).export(tmp_path)
    exported = AutoModelForCausalLM.from_pretrained(tmp_path).generation_config
    assert (exported.temperature, exported.eos_token_id, bool(exported.do_sample)) == (0.6, [3, 4], False)


@pytest.mark.parametrize("critic", ["shared", "separate"])
@pytest.mark.parametrize("name", ["llama", "mamba"])
def test_values_come_from_the_state_before_each_token_and_train_their_own_trunk(name, critic):
    model, segments = stock_model(name), branching_segments(4)
    backend = backend_of(model, algorithm="ppo", critic=critic, learning_rate=0.01)
    torch.nn.init.normal_(backend.value_head.weight)
    states = [model.base_model(torch.tensor([s.ids]))[0][0, :-1][torch.tensor(s.mask[1:]).bool()] for s in segments]
    logprobs, values = backend.logprobs_and_values(segments)
    torch.testing.assert_close(values, backend.value_head(torch.cat(states))[:, 0], atol=1e-4, rtol=0)
    backend.update(on_policy_batch(backend, segments), lambda _, columns: (columns["values"] ** 2, {}))
    later_logprobs, later_values = backend.logprobs_and_values(segments)
    assert not torch.equal(values, later_values)
    assert torch.equal(logprobs, later_logprobs) == (critic == "separate")
