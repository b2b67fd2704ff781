"""The compiled CPU kernels, each against the plain formula, and then in whole models."""

import platform
import random
import sys
from unittest.mock import Mock

import numba
import pytest
import torch
import transformers as tf
from torch.nn.functional import linear, silu

from agentrl.engines.embedded.engine import EmbeddedEngine
from agentrl.engines.embedded.kernels import pointwise
from agentrl.engines.embedded.kernels.lanes import HAS_PAIR_PRODUCTS
from agentrl.engines.embedded.kernels.launch import CpuKernel
from agentrl.engines.embedded.kernels.products import Panels
from agentrl.engines.embedded.kernels.store import KernelStore
from agentrl.engines.embedded.pages import PathPiece
from agentrl.engines.embedded.prefix_cache import Path, PrefixCache
from agentrl.models.adapters import factor_names
from tests.architectures import (
    ARCHITECTURES,
    DELTA,
    MORE_FAMILIES,
    SIZES,
    WINDOWED,
    naive_logprobs,
    policy_of,
    stock_model,
)
from tests.engines.test_embedded import engine_of, ids_of, play_episodes, request

pytestmark = pytest.mark.filterwarnings("error:generation is slower")
WIDE = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 64, "initializer_range": 0.1}
MODELS = {
    "qwen3": lambda: tf.Qwen3Config(**SIZES | WIDE, attention_bias=True),
    "gemma2": lambda: tf.Gemma2Config(**SIZES | WINDOWED | WIDE, attn_logit_softcapping=1.0),
    "cohere, which rotates neighbours": lambda: tf.CohereConfig(**SIZES | WIDE),
    "qwen3.5": lambda: tf.Qwen3_5TextConfig(**SIZES | DELTA | WIDE | {"head_dim": 256}),
}
DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)]


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)


def assert_rounded(found, exact):
    """`exact` is in float64. bfloat16 may be off by its last bit."""
    rtol = 1e-5 if found.dtype == torch.float32 else 2**-8
    torch.testing.assert_close(found.double(), exact, rtol=rtol, atol=2e-5)


@pytest.mark.parametrize("rows", [*range(10), 32, 211])
@pytest.mark.parametrize(("dtype", "depth"), [(torch.float32, 151), (torch.bfloat16, 150)])
def test_products_of_any_number_of_rows(dtype, depth, rows, two_threads):
    if dtype == torch.bfloat16 and not HAS_PAIR_PRODUCTS:
        pytest.skip("this processor does not multiply bfloat16")
    drawn = torch.randn(224, depth) / 10, torch.randn(224), torch.randn(1, depth, rows).mT, torch.randn(1, rows, 224)
    weight, bias, inputs, addend = (each.to(dtype) for each in drawn)
    panels = Panels(weight, bias)
    exact = linear(inputs.double(), weight.double(), bias.double())
    assert_rounded(panels(inputs, None), exact)
    assert_rounded(panels(inputs, addend), exact + addend.double())
    assert all(map(torch.equal, panels.unpacked(), (weight, bias)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_norms_gates_and_rotations(dtype, two_threads):
    inputs, weight = (5 * torch.randn(1, 101, 4, 192)).to(dtype)[..., 32:160], torch.randn(128).to(dtype)
    inputs[0, 0, 0, :2] = torch.tensor([-300, 300])
    exact = inputs.double()
    normed = exact * (exact.square().mean(-1, keepdim=True) + 0.5).rsqrt()
    assert_rounded(pointwise.rms_norm(inputs, weight, 0.5, 1), normed * (weight.double() + 1))
    assert_rounded(pointwise.silu_gate(inputs), silu(exact[..., :64]) * exact[..., 64:])
    assert pointwise.silu_gate(inputs * torch.nan).isnan().all()

    cos, sin = torch.randn(2, 1, 101, 64).to(dtype)
    low, high, rest = exact.transpose(1, 2).split([32, 32, 64], -1)
    turned = torch.cat([low, high], -1) * cos.double() + torch.cat([-high, low], -1) * sin.double()
    assert_rounded(pointwise.rotate(inputs.transpose(1, 2), cos, sin), torch.cat([turned, rest], -1))


def check_gate_in_a_new_process(dtype, monkeypatch):
    """Only the cache is left of what was compiled before."""
    monkeypatch.setattr(pointwise, "_gate", CpuKernel(pointwise._gate._function))
    inputs = torch.randn(3, 128).to(dtype)
    assert_rounded(pointwise.silu_gate(inputs), silu(inputs[:, :64].double()) * inputs[:, 64:])
    return pointwise._gate._compiled[dtype].code


def test_the_cache_gives_neither_a_racing_process_s_code_nor_damaged_code(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    check_gate_in_a_new_process(torch.float32, monkeypatch)
    (index,) = tmp_path.rglob("*.nbi")
    saved = index.read_bytes()
    index.unlink()  # the other process looks before this one has saved, and this one's index is written last
    check_gate_in_a_new_process(torch.bfloat16, monkeypatch)
    index.write_bytes(saved)
    assert check_gate_in_a_new_process(torch.float32, monkeypatch).cache_hits == 1
    index.write_bytes(b"")
    assert check_gate_in_a_new_process(torch.float32, monkeypatch).cache_hits == 0


def test_kernels_run_where_no_folder_can_be_written(monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", Mock(side_effect=PermissionError))  # as Numba tries each folder
    assert check_gate_in_a_new_process(torch.float32, monkeypatch).cache_hits == 0


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", range(8))
def test_attention_on_a_random_tree(seed, dtype, two_threads):
    rng = random.Random(seed)
    key_heads, repeats, page_size = rng.choice([1, 3]), rng.choice([1, 3, 7]), rng.choice([32, 64])
    window, softcap = rng.choice([None, None, 5, 70]), rng.choice([0, 2.0])
    sinks = torch.randn(key_heads * repeats) if seed % 3 == 0 else None
    cache, texts, pieces = PrefixCache(100, page_size, lambda slots: None), [[]], []
    for _ in range(9):
        parent = rng.choice(texts)
        texts.append(parent[: rng.randint(0, len(parent))] + rng.choices(range(99), k=rng.choice([1, 20, 150])))
        path = Path(len(texts[-1]))
        cache.follow(path, texts[-1])
        cache.grow(path, texts[-1][len(path) :])
        end = rng.choice([len(path), rng.randint(1, len(path))])
        pieces.append(PathPiece(None, path, max(0, end - rng.choice([1, 1, 4, 90])), end))
    store = KernelStore(100, page_size, torch.device("cpu"))
    store.reserve(cache.highest_page)
    slots = (cache.highest_page + 1) * page_size
    key, value = torch.randn(slots, key_heads, 96).to(dtype).split([64, 32], -1)
    query = torch.randn(key_heads * repeats, sum(map(len, pieces)), 64).to(dtype).transpose(0, 1)
    cached = store.write(0, torch.arange(slots), key, value)
    found = store.attention([], pieces, window)(query, *cached, 0.3, softcap=softcap, s_aux=sinks)

    key, value = (part.double().repeat_interleave(repeats, 1) for part in (key, value))
    seen = [
        piece.path.slots[: depth + 1][-(window or 999) :] for piece in pieces for depth in range(piece.start, piece.end)
    ]
    expected = []
    for own, visible in zip(query.double(), seen, strict=True):
        scores = (key[visible] * own).sum(-1) * 0.3
        weights = (softcap * (scores / softcap).tanh() if softcap else scores).exp()
        total = weights.sum(0) + (0 if sinks is None else sinks.exp())
        expected.append((value[visible] * (weights / total)[..., None]).sum(0))
    assert_rounded(found, torch.stack(expected))


def wide_model(name="qwen3", seed=0):
    """Its widths are whole numbers of vectors."""
    torch.manual_seed(seed)
    model = tf.AutoModelForCausalLM.from_config(MODELS[name](), attn_implementation="eager").eval()
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def compiled_engine(model):
    return engine_of(model, expected_tokens=10**12)


@pytest.mark.parametrize("name", ["qwen3", *(pytest.param(name, marks=pytest.mark.slow) for name in list(MODELS)[1:])])
async def test_a_compiled_engine_is_exact_and_takes_new_weights(name):
    engine, newer = compiled_engine(wide_model(name)), wide_model(name, seed=1)
    assert isinstance(engine.decoder.passes.store, KernelStore)
    await play_episodes(wide_model(name), engine, seed=0, episodes=2)
    await engine.update_weights(dict(newer.named_parameters()), 1)
    await play_episodes(newer, engine, seed=0)


@pytest.mark.parametrize("by_onednn", [False, True])
async def test_a_compiled_engine_takes_an_adapter(by_onednn, monkeypatch):
    if by_onednn:  # as in bfloat16, on a processor with matrix tiles
        monkeypatch.setattr(Panels, "suits", lambda linear: False)
    model, factors = wide_model(), {}
    engine = compiled_engine(model)
    await play_episodes(model, engine, seed=0, episodes=1)
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            a, b = torch.randn(3, weight.shape[1]) / 8, torch.randn(len(weight), 3) / 8
            factors.update(zip(factor_names(name), (a, b), strict=True))
            weight.data += b @ a
    await engine.update_weights(factors, 1)
    await play_episodes(model, engine, seed=0, episodes=3)


@pytest.mark.slow
async def test_in_bfloat16_the_kernels_are_as_near_to_float32_as_torch_is():
    model, errors = wide_model(), []
    for tokens in (0, 10**12):
        engine = EmbeddedEngine(policy_of(model).copy(torch.bfloat16), expected_tokens=tokens)
        reply = await engine.generate(request(range(70), 200))
        exact = naive_logprobs(model, [*range(70), *ids_of(reply)])[69:]
        errors.append((torch.tensor([token.logprob for token in reply.tokens]) - exact).abs().mean())
    assert errors[1] < 1.2 * errors[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES | MORE_FAMILIES)
async def test_every_family_is_exact_with_the_kernels_that_fit_it(name):
    model = stock_model(name)
    await play_episodes(model, compiled_engine(model), seed=0, episodes=3)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="linear layers are packed on x86 only")
def test_a_feed_forward_layer_that_clamps_large_values_keeps_its_own_code():
    def forward(mlp, inputs):
        return mlp.down_proj(silu(mlp.gate_proj(inputs)) * mlp.up_proj(inputs).clamp(max=50))

    model = wide_model()
    mlp = model.model.layers[1].mlp
    mlp.__class__ = type("Clamping", (type(mlp),), {"forward": forward})
    layers = compiled_engine(model).policy.model.model.layers
    assert ["forward" in vars(layer.mlp) for layer in layers] == [True, False]


async def test_kernels_come_into_use_in_the_middle_of_a_run_once_they_are_worth_it(monkeypatch):
    model = wide_model()
    monkeypatch.setattr("agentrl.engines.embedded.tree_decoder.WORTH_COMPILING", 150 * model.num_parameters())
    engine = engine_of(model)
    await play_episodes(model, engine, seed=0, episodes=1)
    assert not isinstance(engine.decoder.passes.store, KernelStore)
    await play_episodes(model, engine, seed=0)
    assert isinstance(engine.decoder.passes.store, KernelStore)


@pytest.mark.parametrize("cause", ["results differ", "ModuleNotFoundError"])
async def test_kernels_that_are_wrong_or_missing_are_left_out(cause, monkeypatch):
    if cause == "results differ":
        monkeypatch.setattr("agentrl.engines.embedded.kernels.store.write", lambda *_: None)
    else:
        monkeypatch.setitem(sys.modules, "agentrl.engines.embedded.kernels.install", None)
    model = wide_model()
    with pytest.warns(UserWarning, match=cause):
        engine = compiled_engine(model)
    assert not any("forward" in vars(module) for module in engine.policy.model.modules())
    await play_episodes(model, engine, seed=0, episodes=2)
