"""What a CPU can check of the GPU's paths: everything but the CUDA kernels and the recording of a graph."""

from contextlib import ExitStack
from itertools import pairwise

import pytest
import torch
from torch.nn.attention.varlen import varlen_attn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from agentrl.engines.embedded import cuda_graphs, prefix_cache
from agentrl.engines.embedded.engine import EmbeddedEngine
from agentrl.models import attention
from agentrl.models.process import tuned_for
from tests.architectures import TREES, branching_segments, policy_of, stock_model
from tests.engines.test_embedded import play_episodes
from tests.models.test_tree_logprobs import assert_matches_naive


@pytest.fixture
def flash(monkeypatch):
    """Stands in for the kernel as FlashAttention documents it: a run's last query lines up with its last key."""
    calls = []

    def kernel(query, key, value, *, enable_gqa=False, **options):
        shapes = [part.detach().to("meta") for part in (query, key, value)]
        assert varlen_attn(*shapes, enable_gqa=enable_gqa, **options).shape == query.shape
        calls.append(len(query))
        key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
        outputs, (left, right) = [], options["window_size"]
        for queries, keys in zip(pairwise(options["cu_seq_q"]), pairwise(options["cu_seq_k"]), strict=True):
            q, k, v = query[slice(*queries)], key[slice(*keys)], value[slice(*keys)]
            assert len(q) <= options["max_q"] and len(k) <= options["max_k"]
            ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
            hidden = (ahead > right) | ((ahead < -left) & (left >= 0))
            scores = (torch.einsum("qhd,khd->hqk", q, k) * options["scale"]).masked_fill(hidden, -torch.inf)
            outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v))
        return torch.cat(outputs)

    monkeypatch.setattr(attention, "varlen_attn", kernel)
    attention._flash_works.cache_clear()
    yield calls
    attention._flash_works.cache_clear()


@pytest.mark.parametrize("name", ["qwen3", "gpt2", "mistral, all sliding"])
async def test_variable_length_attention_is_given_the_right_runs(name, flash):
    model = stock_model(name)
    assert_matches_naive(model, policy_of(model), branching_segments(1), 1000)
    assert max(flash) > 20
    await play_episodes(model, EmbeddedEngine(policy_of(model)), seed=0)


def test_a_kernel_that_aligns_its_mask_another_way_is_not_used(flash, monkeypatch):
    right = attention.varlen_attn
    monkeypatch.setattr(attention, "varlen_attn", lambda *a, **k: right(*a, **k | {"window_size": (-1, 1)}))
    model = stock_model("gpt2")
    assert_matches_naive(model, policy_of(model), branching_segments(1), 1000)
    assert flash == [8]


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it runs the same operations on the same tensors again, and none of the Python around them."""

    replays = 0

    def __init__(self, step):
        super().__init__()
        self.operations = []
        with self:
            self.result = step()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        assert operation.overloadpacket not in (torch.ops.aten.item, torch.ops.aten._local_scalar_dense)
        result = operation(*arguments, **(options or {}))
        self.operations.append((operation, arguments, options or {}, result))
        return result

    def __call__(self):
        Tape.replays += 1
        for operation, arguments, options, result in self.operations:
            fresh = operation(*arguments, **options)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if isinstance(old, torch.Tensor) and new.data_ptr() != old.data_ptr():
                    old.copy_(new)
        return self.result


@pytest.mark.parametrize("name", [name for name in TREES if "experts" not in name])
async def test_replayed_steps_match_a_plain_pass_while_the_cache_grows_and_the_weights_change(name, monkeypatch):
    monkeypatch.setattr("agentrl.engines.embedded.engine.pack_layers", lambda policy: [])
    monkeypatch.setattr(prefix_cache, "FIRST_SLOTS", 8)
    monkeypatch.setattr(Tape, "replays", 0)
    model, newer = stock_model(name), stock_model(name, seed=1)
    engine = EmbeddedEngine(policy_of(model))
    engine.decoder.graphs = cuda_graphs.DecodeGraphs(engine.policy, engine.decoder.cache, lambda: Tape)
    await play_episodes(model, engine, seed=0)
    await engine.update_weights(dict(newer.named_parameters()), 1)
    await play_episodes(newer, engine, seed=1)
    assert Tape.replays > 10


async def test_decoding_goes_on_when_a_recording_fails():
    def record(step):
        raise torch.OutOfMemoryError("out of memory")

    model = stock_model()
    engine = EmbeddedEngine(policy_of(model))
    engine.decoder.graphs = cuda_graphs.DecodeGraphs(engine.policy, engine.decoder.cache, lambda: record)
    with pytest.warns(UserWarning, match="without CUDA graphs") as warned:
        await play_episodes(model, engine, seed=0)
    assert len(warned) == 1


@pytest.mark.parametrize(("record", "expected"), [(Tape, True), (lambda step: step().clone, False)])
@torch.no_grad()
def test_graphs_that_ignore_their_inputs_are_found_out(record, expected, monkeypatch):
    monkeypatch.setattr(cuda_graphs.DecodeGraphs, "check_recordable", lambda self, runs: None)
    policy, cache = policy_of(stock_model()), prefix_cache.PrefixCache(2)
    cache.grow([], [0, 0])
    cache.reserve()
    policy.logits([policy.probe([11])], [0], cache)
    assert (
        cuda_graphs.replays_exactly(cuda_graphs.DecodeGraphs(policy, cache, lambda: record), policy, cache) == expected
    )


def test_cudnns_attention_is_off_only_while_some_run_lasts():
    first, second = (tuned_for(torch.device("cuda")) for _ in range(2))
    with ExitStack() as later:
        with first:
            later.enter_context(second)
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()
