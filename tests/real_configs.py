"""The shapes of published models, for tests and benchmarks that need real sizes but no weights."""

import transformers as tf


def _qwen3(width, inner, layers, heads, **more):
    shape = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "head_dim": 128}
    usual = {"num_attention_heads": heads, "num_key_value_heads": 8, "vocab_size": 151936}
    return shape | usual | {"max_position_embeddings": 131072} | more


def _qwen3_5(width, inner, layers, heads, kv_heads, value_heads):
    return tf.Qwen3_5TextConfig(
        **_qwen3(width, inner, layers, heads, num_key_value_heads=kv_heads, head_dim=256, vocab_size=248320),
        linear_num_key_heads=16,
        linear_num_value_heads=value_heads,
        tie_word_embeddings=True,
    )


EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "num_key_value_heads": 4}
REAL_CONFIGS = {
    "Qwen3-0.6B": lambda: tf.Qwen3Config(**_qwen3(1024, 3072, 28, 16), tie_word_embeddings=True),
    "Qwen3.5-0.8B": lambda: _qwen3_5(1024, 3584, 24, 8, 2, 16),
    "Qwen3-4B": lambda: tf.Qwen3Config(**_qwen3(2560, 9728, 36, 32), tie_word_embeddings=True),
    "Qwen3.5-4B": lambda: _qwen3_5(2560, 9216, 32, 16, 4, 32),
    "Qwen3-8B": lambda: tf.Qwen3Config(**_qwen3(4096, 12288, 36, 32)),
    "Llama-3.1-8B": lambda: tf.LlamaConfig(**_qwen3(4096, 14336, 32, 32, vocab_size=128256)),
    "Qwen3-30B-A3B": lambda: tf.Qwen3MoeConfig(**_qwen3(2048, 6144, 48, 32, **EXPERTS)),
    "Qwen3-32B": lambda: tf.Qwen3Config(**_qwen3(5120, 25600, 64, 64)),
}
OTHER_FAMILIES = {
    "gpt-oss-20b": lambda: tf.GptOssConfig(num_hidden_layers=24, num_local_experts=32),
    "gemma-2-2b": tf.Gemma2Config,
    "Qwen3.5-35B-A3B": tf.Qwen3_5MoeTextConfig,
    "Falcon-H1": tf.FalconH1Config,
}
"""Mostly transformers' defaults."""


def config_folder(name, parent, layers=None):
    """A model's folder that holds only its config, or that of its first layers."""
    config = (REAL_CONFIGS | OTHER_FAMILIES)[name]()
    if layers:
        if kinds := vars(config).get("layer_types"):
            config.layer_types = kinds[:layers]
        config.num_hidden_layers = layers
    config.save_pretrained(parent / name)
    return str(parent / name)
