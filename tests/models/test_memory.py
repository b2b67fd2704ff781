"""What an update holds as episodes grow."""

import gc
import subprocess
import sys

import pytest
import torch

from agentrl.models import sight
from agentrl.models.tree_logprobs import logprobs_by_tree
from agentrl.settings import Settings
from tests.architectures import SIZES, policy_of, segment, stock_model
from tests.meta_gpu import count_step
from tests.peak_memory import PeakMemory
from tests.real_configs import config_folder


def peak_of_update(policy, length, budget):
    for parameter in policy.model.parameters():  # the weights' gradients are not activations
        parameter.grad = torch.zeros_like(parameter)
    with PeakMemory() as memory:
        for tree in logprobs_by_tree(policy, [segment([1] * length, [0] + [1] * (length - 1))], budget):
            tree.logprobs.sum().backward()
    return memory.peak


@pytest.mark.parametrize(("name", "cache_per_token"), [("qwen3", 512), ("qwen3.5, linear attention", 512)])
def test_tensors_grow_by_the_cache_and_its_gradient(name, cache_per_token, monkeypatch):
    monkeypatch.setattr(sight, "FUSED_KEYS", 2)
    monkeypatch.setattr("agentrl.models.lasting.LEAST_MAPPED_BYTES", 2**60)  # mapped tensors would not be counted
    policy = policy_of(stock_model(name))
    short, long = (peak_of_update(policy, length, 256) for length in (1025, 2049))
    assert 1.9 < (long - short) / (1024 * cache_per_token) < 2.3


def count(monkeypatch, folder, fla=True, **settings):
    return count_step(monkeypatch, folder, Settings(dtype="bfloat16", **settings), fla=fla)


@pytest.mark.slow
@pytest.mark.parametrize(("budget", "checkpointed"), [(8192, True), (1024, False)])
def test_a_4b_has_under_10_gb_of_activations_at_128k_tokens(budget, checkpointed, monkeypatch, tmp_path):
    """Every further layer adds what the second does."""
    activations = []
    for layers in (1, 2):
        settings = {"max_tokens": 128_000, "token_budget": budget, "activation_checkpointing": checkpointed}
        found = count(monkeypatch, config_folder("Qwen3-4B", tmp_path, layers), **settings)
        activations.append(found.step - found.resting - 2 * 128_000 * layers * 2 * 8 * 128 * 2)
    all_layers = activations[0] + 35 * (activations[1] - activations[0])
    print(f"{all_layers / 1e9:.1f} GB")
    assert activations[0] < all_layers < 10e9


@pytest.mark.parametrize(("name", "layers", "most"), [("Qwen3-4B", 1, 2.5e6), ("Qwen3.5-4B", 1, 4.5e6)])
def test_a_layer_moves_few_bytes_for_each_token_however_long_the_path(name, layers, most, monkeypatch, tmp_path):
    """Attention's stand-in reads its keys once. A copy of the path, or scores in memory, would show."""

    def moved(layers, tokens):
        return count(monkeypatch, config_folder(name, tmp_path, layers), max_tokens=tokens, token_budget=8192).moved

    each = (moved(layers + 1, 32_000) - moved(layers, 32_000)) / 32_000
    print(f"{each / 1e6:.2f} MB")
    assert 0 < each < most


def test_without_fla_a_recurrent_layer_takes_linear_work_and_little_more_memory(monkeypatch, tmp_path):
    folder = config_folder("Qwen3.5-4B", tmp_path, 1)
    short, long = (count(monkeypatch, folder, False, max_tokens=n, token_budget=n, lora_rank=8) for n in (1024, 4096))
    assert long.moved < 4.1 * short.moved
    assert long.step < 1.05 * count(monkeypatch, folder, max_tokens=4096, token_budget=4096, lora_rank=8).step


STEP = f"""
import resource, sys, torch, transformers
from agentrl.models.policy import Policy
from agentrl.models.process import tune_actor
from agentrl.models.tree_logprobs import logprobs_by_tree
from agentrl.trajectory import Segment
tune_actor(torch.device("cpu"))
policy = Policy.adopt(transformers.LlamaForCausalLM(transformers.LlamaConfig(**{SIZES})))
for length in (8000, 32000):
    for tree in logprobs_by_tree(policy, [Segment(ids=[1] * length, mask=[0] + [1] * (length - 1)).fill()], None):
        tree.logprobs.sum().backward()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the heap is tuned for glibc")
def test_the_tuned_heap_stays_flat():
    short, long = map(int, subprocess.check_output([sys.executable, "-c", STEP]).split())
    print(short, long, "MB")
    assert long - short < 60


def test_the_way_down_leaves_no_tensor_behind_for_each_stem(monkeypatch):
    """Each would pin a large block of a CPU's heap."""
    monkeypatch.setattr("agentrl.models.lasting.LEAST_MAPPED_BYTES", 1)
    policy = policy_of(stock_model("qwen3.5, linear attention"))
    counts = []
    for length in (40, 40, 160):
        trees = logprobs_by_tree(policy, [segment([1] * length, [0] + [1] * (length - 1))], 8)
        next(trees)
        gc.collect()
        counts.append(sum(type(each) is torch.Tensor for each in gc.get_objects()))
    assert counts[2] - counts[1] < 5
