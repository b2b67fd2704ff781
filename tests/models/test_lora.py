"""Adapters on every kind of matrix: against plain merged weights, peft, and the engine."""

import asyncio
import copy
from functools import partial

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from agentrl import Sampling
from agentrl.engines.embedded.engine import EmbeddedEngine
from agentrl.engines.protocol import Request
from agentrl.errors import ConfigError, EngineError
from agentrl.models.adapted_weight import AdaptedWeight
from agentrl.models.adapters import factor_names
from agentrl.models.layerwise_loading import frozen_twin
from agentrl.trainers.backend import Needs
from agentrl.trainers.torch.backend import TorchBackend
from agentrl.trainers.torch.config import TorchConfig
from agentrl.trainers.torch.lora import Lora, lora_targets
from tests.architectures import ARCHITECTURES, LINEAR, SIZES, TOKENS, naive_logprobs, policy_of, segment
from tests.trainers.test_torch_backend import on_policy_batch, weighted

IDS = list(range(5, 29))
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 1, "chunk_size": 8}
V4 = {"head_dim": 16, "q_lora_rank": 8, "o_groups": 2, "o_lora_rank": 8, "n_routed_experts": 4, "index_head_dim": 16}
MIXTURES = {
    "qwen3.5": lambda: tf.Qwen3_5MoeTextConfig(
        **SIZES | LINEAR | EXPERTS,
        num_experts=4,
        shared_expert_intermediate_size=16,
        head_dim=32,
        layer_types=["linear_attention", "full_attention"],
    ),
    "gpt-oss": ARCHITECTURES["gpt-oss, sinks and experts"],
    "deepseek v4": lambda: tf.DeepseekV4Config(**SIZES | EXPERTS | V4 | {"num_key_value_heads": 1}, index_n_heads=2),
    "nemotron-h": lambda: tf.NemotronHConfig(
        **SIZES | EXPERTS | MAMBA | {"num_hidden_layers": 3},
        n_routed_experts=4,
        moe_shared_expert_intermediate_size=16,
        layers_block_type=["mamba", "moe", "attention"],
        head_dim=8,
    ),
    "mixtral": lambda: tf.MixtralConfig(**SIZES, num_local_experts=4),
    "qwen3 moe": lambda: tf.Qwen3MoeConfig(**SIZES, **EXPERTS, num_experts=4, mlp_only_layers=[0]),
    "granite": lambda: tf.GraniteMoeConfig(**SIZES, num_local_experts=4),
    "llama 4": lambda: tf.Llama4TextConfig(**SIZES, num_local_experts=2, intermediate_size_mlp=16, head_dim=8),
    "jetmoe": lambda: tf.JetMoeConfig(
        **TOKENS, hidden_size=32, intermediate_size=16, num_hidden_layers=1, num_key_value_heads=2, kv_channels=8
    ),
    "dbrx": lambda: tf.DbrxConfig(
        **TOKENS,
        d_model=32,
        n_heads=4,
        n_layers=1,
        attn_config={"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4},
        ffn_config={"hidden_size": 32, "ffn_hidden_size": 16, "moe_num_experts": 4, "moe_top_k": 2},
    ),
}
QUICK = ("qwen3.5", "gpt-oss", "deepseek v4", "nemotron-h")
EVERY_MIXTURE = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in MIXTURES]


def model_of(name, **options):
    torch.manual_seed(0)
    model = tf.AutoModelForCausalLM.from_config((ARCHITECTURES | MIXTURES)[name](), **options).eval()
    for buffer_name, buffer in model.named_buffers():
        if "tid2eid" in buffer_name:  # a table that routes by token
            buffer.copy_(torch.rand(len(buffer), 4).argsort()[:, :2])
    return model


def backend_of(policy, spread, **settings):
    """With every B drawn at random, as if it had been trained."""
    backend = TorchBackend.of(policy, TorchConfig(**{"lora_rank": 3, "dtype": "float32"} | settings), Needs())
    for name, parameter in policy.trained_parameters().items():
        if ".lora_B." in name:
            parameter.data.copy_(backend.masters[name].normal_(std=spread))
    return backend


def replies(engine, weights, count=1):
    """Segments that the engine samples with these weights."""

    async def run():
        await engine.update_weights(weights, engine.version + 1)
        requests = [Request(prompt=IDS, sampling=Sampling(max_new_tokens=6, seed=seed)) for seed in range(count)]
        return await asyncio.gather(*map(engine.generate, requests))

    generations = asyncio.run(run())
    segments = [segment(IDS + [t.id for t in each.tokens], [0] * len(IDS) + [1] * 6) for each in generations]
    return segments, torch.tensor([token.logprob for each in generations for token in each.tokens])


@pytest.mark.parametrize("name", EVERY_MIXTURE)
def test_experts_are_adapted_with_the_gradients_of_plain_merged_weights(name):
    stock = model_of(name)
    model = copy.deepcopy(stock)
    targets = lora_targets(model)
    lora = Lora(model, rank=3, alpha=6, seed=0)
    for target in targets:
        model.get_parameter(factor_names(target)[1]).data.normal_(std=0.1)
    factors = {key: p for key, p in model.named_parameters() if p.requires_grad}
    # Every large matrix of a layer is adapted, whatever holds it.
    left = [key for key, p in stock.named_parameters() if key not in targets and p.ndim > 1 and "expert" in key]
    assert all("bias" in key or "rout" in key for key in left)

    merged = {}
    for target in targets:
        a, b = (factors[key] for key in factor_names(target))
        weight = stock.get_parameter(target).detach()
        merged[target] = weight + 2 * ((b @ a).mT if name == "gpt-oss" and weight.ndim == 3 else b @ a)
    logits = torch.func.functional_call(stock, merged, (torch.tensor([IDS]),), {"use_cache": False}).logits
    expected = logits[0, :-1].log_softmax(-1)[range(len(IDS) - 1), IDS[1:]]
    found = naive_logprobs(model, IDS)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    gradients, wanted = (
        dict(zip(factors, torch.autograd.grad(each.sum(), list(factors.values()), allow_unused=True), strict=True))
        for each in (found, expected)
    )
    torch.testing.assert_close(gradients, wanted, atol=1e-3, rtol=1e-3)
    stacks = [key for key in targets if stock.get_parameter(key).ndim == 3 or key.endswith("w1")]
    assert stacks and all(gradients[factor_names(key)[1]].abs().max() > 0 for key in stacks)
    with lora.disabled():
        torch.testing.assert_close(naive_logprobs(model, IDS), naive_logprobs(stock, IDS))


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("name", ["mixtral", "gpt-oss"])
def test_no_way_of_running_experts_forms_the_merged_weights(name, implementation, monkeypatch):
    model = model_of(name, experts_implementation=implementation)
    backend = backend_of(policy_of(model), 0.02)
    model.load_state_dict(backend.weights(), strict=False)
    monkeypatch.delattr(AdaptedWeight, "merged")
    found = backend.logprobs([segment(IDS, [0] + [1] * (len(IDS) - 1))])
    torch.testing.assert_close(found, naive_logprobs(model, IDS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", EVERY_MIXTURE)
def test_the_engine_peft_and_the_merged_export_all_give_the_trainers_logprobs(name, tmp_path):
    model = model_of(name)
    policy = policy_of(model)
    engine = EmbeddedEngine(frozen_twin(policy, torch.float32))
    backend = backend_of(policy, 0.02, export="adapter")
    segments, sampled = replies(engine, backend.weights())
    torch.testing.assert_close(sampled, backend.logprobs(segments), atol=2e-4, rtol=0)
    assert (sampled - backend.logprobs(segments, reference=True)).abs().max() > 0.05

    backend.trained_model.save_model(tmp_path / "merged")
    exports = [tf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")]
    if name == "dbrx":
        with pytest.raises(ConfigError, match="export='merged'"):
            backend.export(tmp_path / "adapter")
    else:
        backend.export(tmp_path / "adapter")
        exports.append(peft.PeftModel.from_pretrained(model, tmp_path / "adapter").eval())
    for export in exports:
        torch.testing.assert_close(naive_logprobs(export, segments[0].ids)[-6:], sampled, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [{"activation_checkpointing": True}, {"token_budget": 8}, pytest.param({"compile": True}, marks=pytest.mark.slow)],
    ids=str,
)
def test_recomputing_or_compiling_layers_leaves_an_adapters_gradients_alone(settings, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))  # traced, with no kernels built
    gradients = []
    for options in ({}, settings):
        backend = backend_of(policy_of(model_of("mixtral")), 0.02, **options)
        segments = [segment(IDS, [0] + [1] * (len(IDS) - 1))]
        backend.update(on_policy_batch(backend, segments), weighted)
        gradients.append({name: master.grad for name, master in backend.masters.items()})
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("export", ["merged", "adapter"])
def test_every_adapter_of_mamba_1_learns_and_is_exported(export, tmp_path):
    model = model_of("mamba")
    backend = backend_of(policy_of(model), 0.05, export=export)
    segments = [segment(IDS, [0] + [1] * (len(IDS) - 1))]
    backend.update(on_policy_batch(backend, segments), weighted)
    assert all(master.grad is not None and master.grad.any() for master in backend.masters.values())
    assert any("dt_proj" in name for name in backend.masters) == (export == "merged")
    backend.export(tmp_path)
    load = tf.AutoModelForCausalLM.from_pretrained
    exported = load(tmp_path) if export == "merged" else peft.PeftModel.from_pretrained(model, tmp_path)
    torch.testing.assert_close(naive_logprobs(exported, IDS), backend.logprobs(segments), atol=1e-4, rtol=0)


def test_a_recurrent_layers_projections_are_adapted():
    names = {name.split(".")[-2] for name in lora_targets(model_of("nemotron-h")) if ".0.mixer" in name}
    assert names == {"in_proj", "out_proj"}


@pytest.mark.parametrize(
    "name", ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gpt-oss", "gpt2"))]
)
def test_bfloat16_keeps_all_of_an_update_that_merging_would_round_away(name):
    """The share that arrives is the slope of the change in the logits, on the change in float32."""
    model = model_of(name).bfloat16().float()
    policy = policy_of(model)
    engine = EmbeddedEngine(frozen_twin(policy, torch.bfloat16))
    backend = backend_of(policy, 1e-4, dtype="bfloat16", lora_rank=16, lora_alpha=32)
    rows = torch.randint(96, (60, 64)).tolist()

    def logits(of):
        with torch.no_grad():
            return torch.cat([of.logits([of.probe(ids)], range(64)) for ids in rows]).float()

    def share(change):
        return float((change * exact).sum() / exact.square().sum())

    before = logits(policy_of(model))
    parameters = dict(model.named_parameters())
    model.load_state_dict(backend.lora.merged(parameters | backend.masters), strict=False)
    exact = logits(policy_of(model)) - before
    before = logits(engine.policy)
    asyncio.run(engine.update_weights(backend.weights().changed(), 1))
    unmerged = share(logits(engine.policy) - before)
    asyncio.run(engine.update_weights(backend.weights().tensors(), 2))
    assert 0.85 < unmerged < 1.15
    assert share(logits(engine.policy) - before) < 0.5


def test_an_engine_shares_the_frozen_weights_takes_later_adapters_and_refuses_a_wrong_one():
    policy = policy_of(model_of("mixtral"))
    engine = EmbeddedEngine(frozen_twin(policy, torch.float32))
    name = "model.layers.0.mlp.experts.down_proj"
    assert engine.policy.model.get_parameter(name).data_ptr() == policy.model.get_parameter(name).data_ptr()
    backend = backend_of(policy, 0.02)
    for _ in range(2):
        for master in backend.masters.values():
            master.mul_(1.5)
        segments, sampled = replies(engine, backend.weights())
        torch.testing.assert_close(sampled, backend.logprobs(segments), atol=2e-4, rtol=0)
    factors = dict(backend.weights().changed())
    assert factors.keys() == backend.masters.keys()
    with pytest.raises(EngineError, match="does not train"):
        replies(engine, factors | {"other.lora_A.default.weight": torch.zeros(3, 3)})
    del factors[factor_names(name)[1]]
    with pytest.raises(EngineError, match="no tensor"):
        replies(engine, factors)


def test_a_checkpoint_from_before_experts_were_adapted_loads(tmp_path):
    old = backend_of(policy_of(model_of("mixtral")), 0.02)
    old.save(tmp_path)
    file = tmp_path / "backend.safetensors"
    save_file({key: tensor.clone() for key, tensor in load_file(file).items() if "experts" not in key}, file)
    new = backend_of(policy_of(model_of("mixtral")), 0.0)
    new.load(tmp_path)
    for name, master in new.masters.items():
        if ".lora_B." in name:
            assert not master.any() if "experts" in name else master.equal(old.masters[name])
