"""Expert and tensor parallelism on gloo, against the backend in one process. The same ranks serve every test."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

from agentrl.trainers.torch.rank_group import RankGroup
from agentrl.trajectory import Image
from tests.architectures import ARCHITECTURES, DELTA, EXPERTS, MORE_FAMILIES, SIZES, segment
from tests.models.test_router_replay import MIXTURES
from tests.models.test_vision import QWEN_TEXT, QWEN_TOKENS, QWEN_TOWER, lay_out, qwen_picture
from tests.trainers.kit import RankBackend
from tests.trainers.test_ranks import (
    BASE,
    LONG,
    UNEQUAL,
    assert_same_logprobs,
    assert_same_step,
    batch_of,
    loss,
    single,
    whole_gradients,
)

pytestmark = pytest.mark.slow
MIXED = ["qwen3 moe", "qwen3.5 moe", "gpt-oss", "deepseek v3"]
DENSE = {
    "tied, with biases": lambda: tf.LlamaConfig(**SIZES, tie_word_embeddings=True, attention_bias=True, mlp_bias=True),
    "an odd vocabulary": lambda: tf.Qwen3Config(**SIZES | {"vocab_size": 97}, head_dim=8),
}
KNOWN = ARCHITECTURES | MORE_FAMILIES | MIXTURES
OTHERS = ["gemma2, soft caps", "gemma4, shared keys", "gemma4", "lfm2, convolutions", "nemotron-h", "granite 4"]
OTHERS += ["falcon-h1", "kimi-linear", "olmo hybrid", "qwen3-next", "mixtral"]
LAYOUTS = [(2, 2, 1), (2, 1, 2), (2, 2, 2), (4, 4, 1), (4, 2, 1), (4, 1, 2), (4, 2, 2), (4, 4, 2)]
"""Ranks, `expert_parallel` and `train_tensor_parallel`."""
ONE_TOKEN = segment([5, 6], [0, 1])
"""It reaches two experts in a layer, and leaves all other ranks without a token."""
QUIET_START = segment(range(30, 55), [0] * 22 + [1] * 3)
"""Its first pieces predict nothing."""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    parent = tmp_path_factory.mktemp("models")

    def folder(name):
        if not (parent / name).exists():
            torch.manual_seed(0)
            model = tf.AutoModelForCausalLM.from_config((KNOWN | DENSE)[name]())
            for parameter in model.parameters():  # or biases and routers would be 0
                parameter.data += 0.1 * torch.randn_like(parameter)
            model.save_pretrained(parent / name)
        return parent / name

    return folder


@pytest.fixture(scope="module")
def on_ranks(ray_session):
    groups = {}

    def load(folder, layout, **changes):
        ranks, experts, matrices = layout
        if ranks not in groups or groups[ranks].ranks._failure:
            groups[ranks] = RankBackend(RankGroup.start([{}] * ranks))
        settings = replace(BASE, expert_parallel=experts, train_tensor_parallel=matrices, **changes)
        groups[ranks].load_model(folder, settings)
        return groups[ranks]

    yield load
    for group in groups.values():
        group.close()


CASES = [(name, layout) for layout in LAYOUTS for name in MIXED] + [(name, (4, 1, 2)) for name in DENSE]


def name_of(value):
    return "ranks{}-ep{}-tp{}".format(*value) if isinstance(value, tuple) else value


@pytest.mark.parametrize(("name", "layout"), CASES, ids=name_of)
def test_a_layout_gives_the_gradient_of_one_process_and_the_checkpoints_names(folders, on_ranks, name, layout):
    folder = folders(name)
    group, alone = on_ranks(folder, layout, learning_rate=1e-9), single(folder, replace(BASE, learning_rate=1e-9))
    published = load_file(folder / "model.safetensors")
    parameters = {name: tensor for name, tensor in published.items() if "e_score_correction_bias" not in name}
    torch.testing.assert_close(group.weights().send(dict), parameters, rtol=0, atol=0)
    assert_same_step(group, alone, [*UNEQUAL[:-1], QUIET_START])
    assert_same_step(group, alone, [ONE_TOKEN])


@pytest.mark.parametrize("name", MIXED)
def test_ranks_recompute_in_step_though_only_one_has_tokens_that_predict_nothing(folders, on_ranks, name):
    options = {"activation_checkpointing": True, "token_budget": 8}
    group, alone = on_ranks(folders(name), (2, 2, 1), **options), single(folders(name), replace(BASE, **options))
    assert_same_step(group, alone, [segment(range(60, 85), [0] + [1] * 24), QUIET_START], tolerance=1e-3)


@pytest.mark.parametrize("name", OTHERS)
def test_the_plans_of_other_families_give_that_gradient_too(folders, on_ranks, name):
    assert_same_step(on_ranks(folders(name), (2, 1, 2)), single(folders(name)), UNEQUAL[:3], tolerance=1e-3)


def test_a_vision_tower_stays_whole_beside_a_split_decoder(on_ranks, tmp_path):
    torch.manual_seed(0)
    config = tf.Qwen3_5MoeConfig(text_config=QWEN_TEXT | DELTA | EXPERTS, vision_config=QWEN_TOWER, **QWEN_TOKENS)
    tf.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    inputs, tokens = qwen_picture(4, 8)
    ids, images = lay_out(5, (Image(digest="a", inputs=inputs), tokens), 6, 7, 8)
    segments = [segment(ids, [0] * (len(ids) - 2) + [1, 1], images=images), QUIET_START]
    group = on_ranks(tmp_path, (4, 4, 2), train_vision=True)
    assert_same_step(group, single(tmp_path, replace(BASE, train_vision=True)), segments, tolerance=1e-3)


OPTIONS = {
    "a reference, clipped, on the host": {"kl_coef": 0.1, "max_grad_norm": 0.01, "offload_optimizer": True},
    "lora": {"lora_rank": 1, "kl_coef": 0.1, "activation_checkpointing": True},
    "a shared critic": {"algorithm": "ppo", "activation_checkpointing": True},
    "a separate critic": {"algorithm": "ppo", "critic": "separate", "freeze_layers": 1},
}


@pytest.mark.parametrize(
    ("option", "name", "layout"),
    [
        *((option, "qwen3.5 moe", (4, 2, 2)) for option in OPTIONS),
        ("lora", "gpt-oss", (4, 4, 1)),
        ("lora", "deepseek v3", (4, 4, 2)),
        ("lora", "tied, with biases", (4, 1, 2)),
    ],
    ids=name_of,
)
def test_every_option_steps_and_is_exported_as_in_one_process(folders, on_ranks, option, name, layout, tmp_path):
    options = OPTIONS[option] | {"learning_rate": 1e-3, "critic_learning_rate": 1e-2, "token_budget": 32}
    group, alone = on_ranks(folders(name), layout, **options), single(folders(name), replace(BASE, **options))
    for _ in range(2):
        assert_same_step(group, alone, UNEQUAL, tolerance=2e-3)
    if alone.config.kl_coef:
        assert_same_logprobs(group, alone, reference=True)
    group.offload()
    group.save(tmp_path)
    alone.load(tmp_path)
    for backend, folder in ((group, "ranks"), (alone, "alone")):
        backend.export(tmp_path / folder)
    exports = [load_file(tmp_path / folder / "model.safetensors") for folder in ("ranks", "alone")]
    torch.testing.assert_close(*exports, rtol=0, atol=1e-6)
    assert exports[0].keys() == load_file(folders(name) / "model.safetensors").keys()
    assert_same_logprobs(group, alone)


def test_a_checkpoint_resumes_on_any_other_layout(folders, on_ranks, tmp_path):
    folder = folders("qwen3.5 moe")
    settings = {"learning_rate": 1e-3, "token_budget": 32}
    alone = single(folder, replace(BASE, **settings))
    alone.update(batch_of([LONG]), loss)
    alone.save(tmp_path)
    before = tmp_path
    for layout in [(4, 4, 2), (2, 2, 1), (4, 1, 1), (2, 1, 2)]:
        group = on_ranks(folder, layout, **settings)
        group.load(before)
        assert_same_step(group, alone, UNEQUAL[2:], tolerance=1e-3)
        before = tmp_path / str(layout)
        before.mkdir()
        group.save(before)
        again = single(folder)
        again.load(before)
        for name, master in alone.masters.items():
            states = [backend.optimizer.adamw.state[backend.masters[name]] for backend in (again, alone)]
            torch.testing.assert_close(*states, rtol=1e-2, atol=1e-4)
            torch.testing.assert_close(again.masters[name], master, rtol=0, atol=2e-4)
        alone.load(before)


@pytest.mark.parametrize("layout", [(4, 4, 1), (4, 2, 2)], ids=name_of)
def test_replayed_routes_reach_their_experts_though_one_rank_gets_no_token(folders, on_ranks, layout):
    """Every token is sent to the first half of the experts."""
    folder = folders("qwen3 moe")
    group = on_ranks(folder, layout, activation_checkpointing=True)
    alone = single(folder)
    routers, rng = alone.policy.routers, random.Random(0)

    def route():
        return bytes(expert for _ in range(routers.layers) for expert in rng.sample(range(4), routers.k))

    segments = [replace(each, experts=[route() for _ in each.ids]) for each in (QUIET_START, *UNEQUAL[:2])]
    assert assert_same_step(group, alone, segments)["router_mismatch"] > 0.3
    gradient = whole_gradients(alone)["model.layers.1.mlp.experts.down_proj"]
    assert gradient[:4].any() and not gradient[4:].any()


@pytest.mark.parametrize("name", ["deepseek v3", "gpt-oss"])
def test_in_bfloat16_with_the_head_in_chunks(folders, on_ranks, name):
    def limit(elements, backend):
        from agentrl.models import tree_logprobs

        before, tree_logprobs.LOGITS_AT_ONCE = tree_logprobs.LOGITS_AT_ONCE, elements
        return before

    options = {"dtype": "bfloat16", "token_budget": 32}
    group, alone = on_ranks(folders(name), (4, 4, 2), **options), single(folders(name), replace(BASE, **options))
    routers = alone.policy.routers
    routes = [bytes((token + slot) % 8 for slot in range(routers.layers * routers.k)) for token in LONG.ids]
    usual = group.run(partial(limit, 96 * 10))[0]
    try:
        assert_same_step(group, alone, [replace(LONG, experts=routes)], tolerance=0.1)
    finally:
        group.run(partial(limit, usual))
