"""Which code the recurrent layers take on a GPU, and what it is given."""

import pytest
import torch
import transformers as tf
from transformers.models.qwen3_5 import modeling_qwen3_5

from agentrl.models import scans
from agentrl.models.tree_logprobs import logprobs_by_tree
from agentrl.private_apis.transformers import plain_version
from agentrl.trainers.torch.layers import checkpoint_activations
from tests import kernel_stand_ins
from tests.architectures import branching_segments, policy_of, stock_model
from tests.models.test_tree_logprobs import assert_matches_naive

DELTA = "qwen3.5, linear attention"
OTHERS = ["kimi-linear", "qwen3-next", "olmo hybrid", "granite 4", "falcon-h1"]
FAMILIES = [DELTA, "nemotron-h", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]


@pytest.fixture
def fla(monkeypatch):
    """Returns the number of tokens in each call."""
    calls = []

    def kernel(family, name):
        return lambda *a, **k: calls.append(a[0].shape[1]) or kernel_stand_ins.fla(family, name)(*a, **k)

    monkeypatch.setattr(scans, "_fla", kernel)
    monkeypatch.setattr(scans, "FLA_DEVICES", {"cpu"})
    monkeypatch.setattr(scans, "TRIAL_TOKENS", 19)
    monkeypatch.setattr(scans, "SEGMENT", 4)
    monkeypatch.setattr(scans, "MAMBA_SEGMENT", 5)
    monkeypatch.setattr(scans, "_verdicts", {})
    return calls


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(scans, "PLAIN_DEVICES", set())


def gradient_in_bfloat16(name):
    policy = policy_of(stock_model(name))
    policy.cast(torch.bfloat16)
    for tree in logprobs_by_tree(policy, branching_segments(2), 12):
        tree.logprobs.sum().backward()
    return torch.cat([p.grad.float().flatten() for p in policy.model.parameters() if p.grad is not None])


@pytest.mark.parametrize("name", FAMILIES)
def test_fla_takes_states_and_gives_their_gradient_but_never_on_a_cpu(name, fla, monkeypatch):
    expected = gradient_in_bfloat16(name)
    assert not fla
    monkeypatch.setattr(scans, "PLAIN_DEVICES", set())
    found = gradient_in_bfloat16(name)
    assert set(scans._verdicts.values()) == {True} and len(fla) > 10
    assert (found - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("name", FAMILIES)
def test_float32_takes_the_plain_code_in_segments(name, fla, as_on_a_gpu):
    model = stock_model(name)
    policy = policy_of(model)
    checkpoint_activations(policy.model)
    assert policy.shares_prefixes
    assert_matches_naive(model, policy, branching_segments(1, count=5), 20)
    assert not fla


@pytest.mark.parametrize("fault", ["missing", "no backward", "state without gradient"])
def test_an_fla_that_cannot_train_is_not_trained_with(fault, fla, as_on_a_gpu, monkeypatch):
    def kernel(*arguments, initial_state, **options):
        if fault == "missing":
            raise ImportError("No module named 'fla'")
        if fault == "no backward" and torch.is_grad_enabled():
            raise RuntimeError("upgrade Triton")
        if torch.is_grad_enabled():
            fla.append(arguments[0].shape[1])
            initial_state = initial_state.detach() + 0 * initial_state
        return kernel_stand_ins.delta_rule(*arguments, initial_state=initial_state, **options)

    monkeypatch.setattr(scans, "_fla", lambda *_: kernel)
    with pytest.warns(UserWarning, match="`fla` extra" if fault == "missing" else "slower"):
        assert gradient_in_bfloat16(DELTA).isfinite().all()
    assert set(fla) <= {scans.TRIAL_TOKENS}


def test_the_plain_code_is_found_behind_transformers_choice():
    policy_of(stock_model(DELTA))
    plain = plain_version(modeling_qwen3_5.torch_chunk_gated_delta_rule._stock)
    assert plain.__code__.co_filename == tf.models.qwen3_5.modeling_qwen3_5.__file__
