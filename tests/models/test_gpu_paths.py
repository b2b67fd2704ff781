"""What a CPU can check of the GPU's paths: everything but the CUDA kernels and the recording of a graph."""

import asyncio
import shutil
from contextlib import ExitStack
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from agentrl.engines.embedded import cuda_graphs, flex_attention, model_passes, pages
from agentrl.engines.embedded.engine import EmbeddedEngine
from agentrl.models.process import tuned_for
from tests.architectures import HYBRIDS, TREES, policy_of, stock_model
from tests.engines.test_embedded import assert_exact, play_episodes, request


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


def flex_stand_in(query, key, value, *, score_mod, block_mask, scale, kernel_options, return_aux):
    """FlexAttention as documented: a key counts if its block is listed for the row, and `mask_mod` lets it."""
    rows, queries, slots = (torch.arange(size) for size in (len(query), query.shape[2], key.shape[2]))
    assert block_mask.seq_lengths == (len(queries), len(slots)) and block_mask.BLOCK_SIZE[0] >= len(queries)
    blocks = block_mask.kv_indices[:, 0, 0]
    listed = torch.arange(blocks.shape[1]) < block_mask.kv_num_blocks[:, 0]
    read = torch.zeros_like(blocks).scatter_add(1, blocks.long(), listed.int())[:, slots // block_mask.BLOCK_SIZE[1]]
    visible = block_mask.mask_mod(rows[:, None, None], None, queries[:, None], slots) & (read[:, None] == 1)
    scores = query @ key.mT * scale
    scores = (score_mod(scores) if score_mod else scores).masked_fill(~visible[:, None], -torch.inf)
    output = scores.softmax(-1).nan_to_num() @ value.masked_fill(~read.any(0)[:, None], 0)
    return (output, SimpleNamespace(lse=scores.logsumexp(-1))) if return_aux else output


@pytest.fixture
def flex(monkeypatch):
    monkeypatch.setattr(flex_attention, "compiled", lambda _: flex_stand_in)
    monkeypatch.setattr(flex_attention, "PROMPT_QUERIES", 4)
    monkeypatch.setattr(pages, "FIRST_SLOTS", 8)
    monkeypatch.setattr("agentrl.engines.embedded.weight_loader.pack_layers", lambda policy: [])


def flex_engine(model, record=None, cache_gb=1e-3):
    """An engine with the parts that a GPU gets."""
    engine = EmbeddedEngine(policy_of(model), cache_gb=cache_gb)
    decoder = engine.decoder
    store = flex_attention.FlexStore(decoder.cache.pages, decoder.cache.page_size, engine.policy.device)
    decoder.passes.store = store
    if record:
        states = decoder.passes.states
        decoder.passes.graphs = cuda_graphs.DecodeGraphs(engine.policy, store, states, lambda: partial(record, states))
    return engine


def taped(states, rehearse, step):
    """Recording a CUDA graph runs nothing, so what the tape's run did to the states is undone."""
    rehearse()
    before = [(tensor, tensor.clone()) for tensor in tree_leaves(states.layers if states else [])]
    tape = Tape(step)
    for tensor, values in before:
        tensor.copy_(values)
    return tape


async def test_flex_attention_is_given_the_right_pages_and_sinks_take_their_share(flex):
    model = stock_model("gpt-oss, sinks and experts")
    await play_episodes(model, flex_engine(model), seed=0)


REPLAYED = ["qwen3", "gemma2, soft caps", "lfm2, convolutions", "qwen3.5, linear attention"]
ALSO_REPLAYED = [name for name in TREES | HYBRIDS if "experts" not in name and name not in REPLAYED]


@pytest.mark.parametrize("name", [*REPLAYED, *(pytest.param(name, marks=pytest.mark.slow) for name in ALSO_REPLAYED)])
async def test_replayed_steps_match_a_plain_pass_while_the_cache_grows_and_the_weights_change(name, flex, monkeypatch):
    monkeypatch.setattr(Tape, "replays", 0)
    monkeypatch.setattr(cuda_graphs, "SIGHTINGS", 1)
    model, newer = stock_model(name), stock_model(name, seed=1)
    engine = flex_engine(model, taped)
    await play_episodes(model, engine, seed=0)
    await engine.update_weights(dict(newer.named_parameters()), 1)
    await play_episodes(newer, engine, seed=1)
    assert Tape.replays > 10


async def test_decoding_goes_on_when_a_recording_fails(flex):
    def record(states, rehearse, step):
        rehearse()
        raise torch.OutOfMemoryError("out of memory")

    model = stock_model("lfm2, convolutions")
    with pytest.warns(UserWarning, match="without CUDA graphs") as warned:
        await play_episodes(model, flex_engine(model, record), seed=0)
    assert len(warned) == 1


@pytest.mark.parametrize(("record", "expected"), [(Tape, True), (lambda step: step().clone, False)])
@torch.no_grad()
def test_graphs_that_ignore_their_inputs_are_found_out(record, expected, flex, monkeypatch):
    monkeypatch.setattr(cuda_graphs.DecodeGraphs, "check_recordable", lambda self, pieces: None)
    monkeypatch.setattr(model_passes, "CudaRecorder", lambda device: lambda rehearse, step: record(step))
    assert (model_passes.exact_recorder(policy_of(stock_model())) is not None) == expected


@torch.no_grad()
def test_a_flex_kernel_that_is_wrong_is_not_used(flex, monkeypatch):
    policy = policy_of(stock_model("qwen3"))
    sample = model_passes.measured(policy).store
    assert model_passes.flex_works(policy, sample)
    monkeypatch.setattr(flex_attention, "compiled", lambda _: lambda *a, **k: flex_stand_in(*a, **k | {"scale": 1}))
    with pytest.warns(UserWarning, match="cannot use FlexAttention"):
        assert not model_passes.flex_works(policy, sample)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="compiling needs a C++ compiler")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
async def test_the_compiled_flex_kernel_reads_our_pages(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, dynamic=False))  # the CPU's kernel needs fixed shapes
    monkeypatch.setattr(flex_attention, "compiled", cache(flex_attention.compiled.__wrapped__))
    model = stock_model("gemma2, soft caps")
    engine = flex_engine(model, cache_gb=1)
    asked = [request([*range(90), *range(90), *range(first, 50)], 3) for first in (0, 1, 40)]
    for each, reply in zip(asked, await asyncio.gather(*map(engine.generate, asked)), strict=True):
        assert_exact(model, each, reply)


def test_cudnns_attention_is_off_only_while_some_run_lasts():
    first, second = (tuned_for(torch.device("cuda")) for _ in range(2))
    with ExitStack() as later:
        with first:
            later.enter_context(second)
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()
