"""Models that differ from the usual ones in ways that a few tokens do not show."""

import pytest
import torch
import transformers as tf

from tests.architectures import SIZES, branching_segments, policy_of, segment
from tests.engines.test_embedded import assert_exact, engine_of, request
from tests.models.test_tree_logprobs import assert_matches_naive

OWN_KEYS = SIZES | {"num_key_value_heads": 4, "head_dim": 8}
MIXED = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}
EXPERTS = {"n_routed_experts": 4, "zero_expert_num": 2, "moe_topk": 2, "expert_ffn_hidden_size": 16}
MODELS = {
    "slides in every layer, whatever its config lists": (tf.MistralConfig, SIZES | MIXED, False),
    "ignores its window": (tf.MoshiConfig, OWN_KEYS | {"sliding_window": 9, "ffn_dim": 32}, False),
    "follows its config's list": (tf.MinistralConfig, OWN_KEYS | MIXED, True),
    "views attention's output": (tf.AfmoeConfig, OWN_KEYS | MIXED | {"num_dense_layers": 2}, True),
    "attends twice in a layer": (tf.LongcatFlashConfig, OWN_KEYS | LATENT | EXPERTS | {"num_layers": 1}, True),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_deep_tree_is_exact_and_shared_if_it_can_be(name):
    kind, options, shares = MODELS[name]
    torch.manual_seed(0)
    model = tf.AutoModelForCausalLM.from_config(kind(**options)).eval()
    policy = policy_of(model)
    assert policy.shares_prefixes == shares
    assert_matches_naive(model, policy, branching_segments(0, count=4, longest=20), 13)


async def test_a_model_of_five_tokens_samples_and_trains():
    model = tf.LlamaForCausalLM(tf.LlamaConfig(**SIZES | {"vocab_size": 5})).eval()
    asked = request([1, 2, 3])
    assert_exact(model, asked, await engine_of(model).generate(asked))
    assert_matches_naive(model, policy_of(model), [segment([1, 2, 3, 4] * 4, [0] + [1] * 15)], 8)
