"""The trainer's FlexAttention, as far as a CPU can check it: its masks, block tables, stacks and compilations."""

from functools import cache, partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import flex_attention as library

from agentrl.models import flex_kernel, path_attention, walk
from agentrl.models.tree_logprobs import logprobs_by_tree
from agentrl.trainers.torch.layers import checkpoint_activations
from tests import kernel_stand_ins
from tests.architectures import ARCHITECTURES, MORE_FAMILIES, ROWS, branching_segments, policy_of, segment, stock_model
from tests.models import test_vision
from tests.models.test_tree_logprobs import assert_matches_naive

family = test_vision.family


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    for module in (flex_kernel, walk):
        monkeypatch.setattr(module, "FLEX_DEVICES", {"cpu"})
    monkeypatch.setattr(flex_kernel, "SMALLEST_HEAD", 1)
    monkeypatch.setattr(flex_kernel, "flex_works", cache(flex_kernel.flex_works.__wrapped__))


@pytest.fixture
def flex(as_on_a_gpu, monkeypatch):
    """Blocks are small, so that tiny trees have full, partial and empty ones. Returns the masks of the calls."""
    masks = []

    def kernel(*arguments, **options):
        masks.append(arguments[4])
        return kernel_stand_ins.flex_attention(*arguments, **options)

    kernel_stand_ins.stand_in_for_flex(monkeypatch)
    monkeypatch.setattr(flex_kernel, "flex_attention", kernel)
    monkeypatch.setattr(flex_kernel, "BLOCK", 3)
    monkeypatch.setattr(flex_kernel, "FEWEST_ROWS", 6)
    monkeypatch.setattr(flex_kernel, "TRIALS", ((0, 8), (7, 10)))
    return masks


USUAL = ["gpt-oss, sinks and experts", "gemma2, soft caps"]
OTHERS = [name for name in ARCHITECTURES | MORE_FAMILIES if name not in (*USUAL, *ROWS, "mamba2")]


@pytest.mark.parametrize("budget", [8, 30, 1000])
@pytest.mark.parametrize("name", [*USUAL, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def test_one_pass_and_pieces_match_plain_attention(name, budget, flex, monkeypatch):
    monkeypatch.delattr(path_attention, "PlainTiles")
    model = stock_model(name)
    assert_matches_naive(model, policy_of(model), branching_segments(budget), budget)
    assert len(flex) > 3


def test_layers_that_run_again_find_their_stack(flex):
    model = stock_model("gemma2, soft caps")
    policy = policy_of(model)
    checkpoint_activations(policy.model)
    assert_matches_naive(model, policy, branching_segments(3), 10)


@torch.no_grad()
def test_a_layer_takes_one_call_that_skips_hidden_blocks_and_keys_before_its_window(flex):
    policy = policy_of(stock_model("gemma2, soft caps"))
    episode = [segment([1] * 91, [0] + [1] * 90)]
    list(logprobs_by_tree(policy, episode, 30))
    flex.clear()
    list(logprobs_by_tree(policy, episode, 30))
    assert [mask.seq_lengths[1] for mask in flex] == [30, 30, 34, 60, 34, 90]
    sliding, full = flex[-2:]
    assert sliding.kv_num_blocks.max() <= 3
    assert full.kv_num_blocks.sum() == 10 and full.full_kv_num_blocks.sum() == sum(range(20, 30))


@pytest.mark.parametrize("fault", ["scale", "backward", "compiler"])
def test_a_kernel_that_is_wrong_or_fails_is_not_used(fault, flex, monkeypatch):
    def kernel(query, key, value, score_mod, mask, scale, **options):
        if fault == "compiler":
            raise RuntimeError("out of shared memory")
        key = 2 * key - key.detach() if fault == "backward" else key
        scale = 1 if fault == "scale" else scale
        return kernel_stand_ins.flex_attention(query, key, value, score_mod, mask, scale, **options)

    monkeypatch.setattr(flex_kernel, "flex_attention", kernel)
    model = stock_model("qwen3")
    with pytest.warns(UserWarning, match="cannot use FlexAttention"):
        assert_matches_naive(model, policy_of(model), branching_segments(1), 20)


@pytest.mark.slow
@pytest.mark.parametrize("name", USUAL)
def test_torchs_own_flex_attention_matches_and_compiles_only_in_the_trial(name, as_on_a_gpu, monkeypatch):
    """torch traces both passes as for a GPU, and then runs its unfused versions of them."""
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(library, "_validate_device", lambda *_: None)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    monkeypatch.setattr(flex_kernel, "compiled", cache(flex_kernel.compiled.__wrapped__))
    monkeypatch.delattr(path_attention, "PlainTiles")
    model = stock_model(name)
    for seed, budget in enumerate([60, 300, 5000]):
        model.zero_grad()
        assert_matches_naive(model, policy_of(model), branching_segments(seed, count=6, longest=200), budget)
    assert counter.frame_count == 3


@pytest.mark.slow
@pytest.mark.parametrize("budget", [6, 1000])
def test_images_whose_tokens_look_ahead(family, budget, flex):
    test_vision.test_logprobs_and_gradients_match_the_unbatched_model(family, False, budget)
    assert flex
