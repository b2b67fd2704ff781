"""Tiny random models of many kinds, and the plain way to run them that everything else is checked against."""

import copy
import random

import torch
import transformers as tf

from agentrl.models.policy import Policy
from agentrl.trajectory import Segment

VOCABULARY = 96
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 8}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
TOKENS = {"vocab_size": VOCABULARY, "initializer_range": 0.2, "bos_token_id": None, "eos_token_id": None}

TREES = {
    "llama": lambda: tf.LlamaConfig(**SIZES, tie_word_embeddings=True, attention_dropout=0.5),
    "qwen3": lambda: tf.Qwen3Config(**SIZES, head_dim=16),
    "qwen2, biases": lambda: tf.Qwen2Config(**SIZES),
    "granite, scaled logits": lambda: tf.GraniteConfig(**SIZES, logits_scaling=3.0),
    "gpt2": lambda: tf.GPT2Config(**TOKENS, n_embd=32, n_layer=2, n_head=4, scale_attn_by_inverse_layer_idx=True),
    "mistral, all sliding": lambda: tf.MistralConfig(**SIZES, sliding_window=5),
    "gemma2, soft caps": lambda: tf.Gemma2Config(
        **SIZES, **WINDOWED, attn_logit_softcapping=1.0, final_logit_softcapping=3.0
    ),
    "gpt-oss, sinks and experts": lambda: tf.GptOssConfig(
        **SIZES, **WINDOWED, num_local_experts=2, num_experts_per_tok=2
    ),
}
DELTA = LINEAR | {"head_dim": 32, "rms_norm_eps": 1e-3, "layer_types": ["linear_attention", "full_attention"]}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 4}
GEMMA4 = SIZES | WINDOWED | {"global_head_dim": 16, "hidden_size_per_layer_input": 8, "pad_token_id": 0}
GEMMA4 |= {"vocab_size_per_layer_input": VOCABULARY}
HYBRIDS = {
    "lfm2, convolutions": lambda: tf.Lfm2Config(**SIZES, layer_types=["conv", "full_attention"]),
    "qwen3.5, linear attention": lambda: tf.Qwen3_5TextConfig(**SIZES, **DELTA),
    "nemotron-h": lambda: tf.NemotronHConfig(
        **SIZES | {"num_hidden_layers": 3},
        layers_block_type=["mamba", "attention", "mlp"],
        head_dim=8,
        mamba_num_heads=4,
        mamba_head_dim=16,
        ssm_state_size=8,
        n_groups=1,
        chunk_size=4,
    ),
}
ROWS = {
    "mamba": lambda: tf.MambaConfig(**TOKENS, hidden_size=16, num_hidden_layers=2, state_size=4),
    "bloom, alibi": lambda: tf.BloomConfig(**TOKENS, hidden_size=32, n_layer=2, n_head=4),
}
ARCHITECTURES = TREES | HYBRIDS | ROWS
MORE_FAMILIES = {
    "qwen3.5 moe": lambda: tf.Qwen3_5MoeTextConfig(**SIZES, **DELTA, **EXPERTS),
    "qwen3-next": lambda: tf.Qwen3NextConfig(**SIZES, **DELTA, **EXPERTS),
    "granite 4": lambda: tf.GraniteMoeHybridConfig(
        **SIZES, **MAMBA, layer_types=["mamba", "attention"], num_local_experts=2, shared_intermediate_size=16
    ),
    "falcon-h1": lambda: tf.FalconH1Config(**SIZES, **MAMBA, mamba_d_ssm=64),
    "kimi-linear": lambda: tf.KimiLinearConfig(
        **SIZES | {"num_key_value_heads": 4},
        layer_types=["linear_attention", "full_attention"],
        linear_head_dim=8,
        linear_num_heads=2,
        kv_lora_rank=8,
        qk_rope_head_dim=4,
        qk_nope_head_dim=8,
        v_head_dim=8,
        num_local_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=16,
    ),
    "olmo hybrid": lambda: tf.OlmoHybridConfig(**SIZES, **LINEAR, layer_types=["linear_attention", "full_attention"]),
    "mamba2": lambda: tf.Mamba2Config(
        **TOKENS, hidden_size=16, num_hidden_layers=2, state_size=4, num_heads=4, head_dim=8, n_groups=1, chunk_size=4
    ),
    "gemma3": lambda: tf.Gemma3TextConfig(**SIZES, **WINDOWED),
    "gemma4, shared keys": lambda: tf.Gemma4TextConfig(
        **GEMMA4 | {"num_hidden_layers": 4, "layer_types": WINDOWED["layer_types"] * 2},
        num_kv_shared_layers=2,
        use_bidirectional_attention="vision",
    ),
}
"""All of these share prefixes too. Sweeps over them are slow tests."""


def stock_model(name="llama", seed=0):
    torch.manual_seed(seed)
    return tf.AutoModelForCausalLM.from_config(
        (ARCHITECTURES | MORE_FAMILIES)[name](), attn_implementation="eager"
    ).eval()


def policy_of(model, **options):
    return Policy.adopt(copy.deepcopy(model), **options)


def naive_logprobs(model, ids, temperature=1.0, banned=(), **inputs):
    """The logprob of each token after the first, from one unbatched pass of the stock model."""
    logits = model(input_ids=torch.tensor([ids]), use_cache=False, **inputs).logits[0, :-1] / temperature
    logits = logits.index_fill(1, torch.tensor(banned, dtype=torch.long), -torch.inf)
    return logits.log_softmax(-1)[torch.arange(len(ids) - 1), ids[1:]]


def naive_sampled_logprobs(model, segments):
    parts = [
        naive_logprobs(model, each.ids, max(each.temperatures))[torch.tensor(each.mask[1:]).bool()] for each in segments
    ]
    return torch.cat(parts)


def segment(ids, mask, temperature=1.0, images=()):
    length = len(ids)
    return Segment(
        ids=list(ids),
        mask=list(mask),
        logprobs=[0.0] * length,
        versions=[0] * length,
        temperatures=[temperature] * length,
        images=list(images),
    )


def branching_segments(seed, count=9, longest=12):
    """Each goes on from a random prefix of an earlier one, so there are forks, repeats and whole prefixes."""
    rng = random.Random(seed)
    sequences = [[]]
    for _ in range(count):
        parent = rng.choice(sequences)
        ids = parent[: rng.choice([len(parent), rng.randint(0, len(parent))])]
        sequences.append(ids + [rng.randrange(VOCABULARY) for _ in range(rng.randint(0 if ids[1:] else 2, longest))])
    return [
        segment(ids, [0] + [int(rng.random() < 0.6) for _ in ids[1:]], rng.choice([1.0, 1.0, 0.7]))
        for ids in sequences[1:]
    ]


def assert_same_gradients(gradients, model):
    expected = {name: each.grad.float() for name, each in model.named_parameters() if each.grad is not None}
    assert gradients.keys() == expected.keys()
    scale = max(gradient.abs().max() for gradient in expected.values())
    assert scale > 0
    for name, gradient in gradients.items():
        torch.testing.assert_close(gradient, expected[name], rtol=1e-3, atol=2e-5 * scale, msg=lambda m, n=name: n + m)
