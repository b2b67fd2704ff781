from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from agentrl.settings import Settings
from agentrl.trainers.backend import Batch
from agentrl.trainers.grpo import clipped_loss
from agentrl.trainers.torch_backend import TorchBackend
from tests.architectures import (
    assert_same_gradients,
    branching_segments,
    naive_sampled_logprobs,
    policy_of,
    segment,
    stock_model,
)

LOSS = partial(clipped_loss, clip=0.2, kl_coef=0.0, importance_cap=2.0)


def backend_of(model, dtype=torch.float32, **settings):
    return TorchBackend.of(policy_of(model), dtype, Settings(**{"max_grad_norm": 1e9} | settings))


def on_policy_batch(backend, segments, advantages=None):
    logprobs = backend.logprobs(segments)
    advantages = torch.linspace(-1, 2, len(logprobs)) if advantages is None else advantages
    columns = {"advantages": advantages, "sampler_logprobs": logprobs}
    return Batch(segments=segments, columns=columns, denominator=len(logprobs))


def snapshot(backend):
    return torch.cat([master.flatten() for master in backend.masters.values()])


@pytest.mark.parametrize("token_budget", [1, 1000])
def test_one_denominator_whether_one_batch_or_four(token_budget):
    segments = [segment(range(i, i + 3 + n), [0] * 3 + [1] * n) for i, n in enumerate([1, 2, 5, 12])]
    model = stock_model()
    backend = backend_of(model, token_budget=token_budget)
    batch = on_policy_batch(backend, segments)
    backend.update(batch, LOSS)
    (-(naive_sampled_logprobs(model, segments) * batch.columns["advantages"]).sum() / 20).backward()
    assert_same_gradients({name: master.grad for name, master in backend.masters.items()}, model)


def test_a_batch_with_every_token_masked_changes_nothing():
    backend = backend_of(stock_model(), learning_rate=0.1, weight_decay=0.1)
    backend.update(on_policy_batch(backend, branching_segments(0)), LOSS)  # gives Adam some momentum
    before = snapshot(backend)
    assert backend.update(on_policy_batch(backend, [segment([1, 2, 3], [0, 0, 0])]), LOSS)["loss"] == 0
    assert torch.equal(snapshot(backend), before)


def test_a_gradient_that_is_not_finite_never_reaches_the_weights():
    backend = backend_of(stock_model(), learning_rate=0.1)
    before, segments = snapshot(backend), [segment([1, 2, 3], [0, 1, 1])]
    metrics = backend.update(on_policy_batch(backend, segments, torch.tensor([1, torch.inf])), LOSS)
    assert metrics["skipped_updates"] == 1 and torch.equal(snapshot(backend), before)
    backend.update(on_policy_batch(backend, segments), LOSS)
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
        backend.update(batch, LOSS)
    assert backend.weights()[name].dtype == torch.bfloat16
    backend.export(tmp_path / "model")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert (exported.get_parameter(name) - 1).abs().median().item() == pytest.approx(1e-4, rel=0.1)
    assert exported.lm_head.weight is exported.model.embed_tokens.weight


def test_a_loaded_backend_goes_on_exactly_and_keeps_the_first_reference(tmp_path):
    model, segments = stock_model(), branching_segments(2)
    first, second = (backend_of(model, learning_rate=0.01, kl_coef=0.1) for _ in range(2))
    first.update(on_policy_batch(first, segments), LOSS)
    first.save(tmp_path)
    second.load(tmp_path)
    for backend in (first, second):
        backend.update(on_policy_batch(backend, segments[:4]), LOSS)
    assert torch.equal(snapshot(first), snapshot(second))
    starting = naive_sampled_logprobs(model, segments)
    torch.testing.assert_close(second.logprobs(segments, reference=True), starting, rtol=0, atol=1e-4)
    assert (second.logprobs(segments) - starting).abs().max() > 0.1
