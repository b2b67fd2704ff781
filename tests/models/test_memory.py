"""What an update holds as episodes grow."""

import subprocess
import sys

import pytest
import torch
import transformers as tf

from agentrl.models import logprobs, path_attention, sight
from agentrl.models.tree_logprobs import logprobs_by_tree
from agentrl.trainers.torch.layers import checkpoint_activations
from tests.architectures import SIZES, policy_of, segment, stock_model
from tests.peak_memory import PeakMemory, meta_policy

QWEN3_4B = {"hidden_size": 2560, "intermediate_size": 9728, "num_attention_heads": 32, "num_key_value_heads": 8}
QWEN3_4B |= {"head_dim": 128, "tie_word_embeddings": True}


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
    policy = policy_of(stock_model(name))
    short, long = (peak_of_update(policy, length, 256) for length in (1025, 2049))
    assert 1.9 < (long - short) / (1024 * cache_per_token) < 2.3


@pytest.mark.slow
@pytest.mark.parametrize(("budget", "checkpointed"), [(None, True), (1024, False)])
def test_a_4b_has_under_10_gb_of_activations_at_128k_tokens(budget, checkpointed, monkeypatch):
    monkeypatch.setattr(path_attention, "fused_works", lambda *_: True)
    monkeypatch.setattr(logprobs, "CHUNK_ELEMENTS", logprobs.CHUNK_ELEMENTS * 128)  # as on a GPU
    # A meta tensor has no values to find. Every row has one target here.
    monkeypatch.setattr(
        logprobs, "_ranges", lambda n, size, _: [(slice(at, at + size),) * 2 for at in range(0, n, size)]
    )

    def activations(layers, vocabulary, length):
        policy = meta_policy(tf.Qwen3Config(**QWEN3_4B, num_hidden_layers=layers, vocab_size=vocabulary))
        if checkpointed:
            checkpoint_activations(policy.model)
        cache = (length - 1 - (budget or 8192)) * layers * 2 * 8 * 128 * 2
        return peak_of_update(policy, length, budget) - 2 * cache

    # The layers and the vocabulary peak at different moments, so their sum is an upper bound.
    one, two = (activations(layers, 128, 128_000) for layers in (1, 2))
    bound = one + 35 * (two - one) + activations(1, 151936, 3 * (budget or 8192))
    print(f"{bound / 1e9:.1f} GB")
    assert one < two
    assert bound < 10e9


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
