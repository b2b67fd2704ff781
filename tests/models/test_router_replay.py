"""Router replay: the trainer uses the experts that the sampler used."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as tf

import agentrl
from agentrl.engines.embedded.engine import EmbeddedEngine
from agentrl.errors import ConfigError
from agentrl.models import policy as policy_module
from agentrl.models.routes import without_experts
from agentrl.models.tree_logprobs import end_to_end, logprobs_by_tree
from agentrl.rollouts.session import Session
from agentrl.sampling import Sampling
from agentrl.store import read_episodes
from agentrl.trainers.stored_batch import sampler_logprobs
from agentrl.trainers.torch.layers import checkpoint_activations, compile_layers
from agentrl.trajectory import Image, Segment
from tests.architectures import DELTA, EXPERTS, GEMMA4, SIZES, WINDOWED, assert_same_gradients, policy_of
from tests.chat.kit import chat_format, user
from tests.commands import toy
from tests.engines.contract import request, under_way
from tests.models.test_vision import QWEN_TEXT, QWEN_TOKENS, QWEN_TOWER, lay_out, qwen_picture
from tests.trainers.test_ranks import batch_of, loss, single

MANY = EXPERTS | {"num_experts": 8}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
GROUPED = SIZES | LATENT | {"num_hidden_layers": 3, "num_key_value_heads": 4, "first_k_dense_replace": 1}
GROUPED |= {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MIXTURES = {
    "qwen3 moe": lambda **more: tf.Qwen3MoeConfig(**SIZES | MANY | {"head_dim": 8, "norm_topk_prob": True} | more),
    "qwen3.5 moe": lambda: tf.Qwen3_5MoeTextConfig(**SIZES, **DELTA, **MANY),
    "gpt-oss": lambda: tf.GptOssConfig(**SIZES, **WINDOWED, num_local_experts=8, num_experts_per_tok=2),
    "deepseek v3": lambda: tf.DeepseekV3Config(**GROUPED),
    "deepseek v2": lambda: tf.DeepseekV2Config(**GROUPED, topk_method="group_limited_greedy"),
    "mixtral": lambda: tf.MixtralConfig(**SIZES, num_local_experts=8),
    "many experts": lambda: MIXTURES["qwen3 moe"](num_experts=300, moe_intermediate_size=4),
    "gemma4": lambda: tf.Gemma4TextConfig(
        **GEMMA4, enable_moe_block=True, num_experts=8, top_k_experts=2, moe_intermediate_size=16
    ),
    "llama4": lambda: tf.Llama4TextConfig(**SIZES, head_dim=8, intermediate_size_mlp=16, num_local_experts=8),
    "granite moe": lambda: tf.GraniteMoeConfig(**SIZES, num_local_experts=8),
    "as many experts as the probe has tokens": lambda: MIXTURES["qwen3 moe"](num_experts=7),
    "qwen2 moe": lambda: tf.Qwen2MoeConfig(**SIZES, **MANY),
    "olmoe": lambda: tf.OlmoeConfig(**SIZES, num_experts=8, num_experts_per_tok=2),
    "glm4 moe": lambda: tf.Glm4MoeConfig(**SIZES, **ROUTED, head_dim=8, first_k_dense_replace=1),
    "ernie": lambda: tf.Ernie4_5_MoeConfig(**SIZES, moe_num_experts=8, moe_k=2, moe_intermediate_size=16),
    "minimax m2": lambda: tf.MiniMaxM2Config(**SIZES, head_dim=8, num_local_experts=8, num_experts_per_tok=2),
    "lfm2 moe": lambda: tf.Lfm2MoeConfig(**SIZES, **MANY, num_dense_layers=0, layer_types=["conv", "full_attention"]),
}
FIRST = ["qwen3 moe", "deepseek v3", "as many experts as the probe has tokens"]
EVERY = [*FIRST, *(pytest.param(name, marks=pytest.mark.slow) for name in MIXTURES if name not in FIRST)]
PROMPT = list(range(20, 32))


def mixture(name="qwen3 moe", seed=0, **options):
    torch.manual_seed(seed)
    return tf.AutoModelForCausalLM.from_config(MIXTURES[name](**options)).eval()


def policy_in(model, dtype=torch.float32):
    policy = policy_of(model)
    policy.cast(dtype)
    return policy


async def sampled(engine, count=3, tokens=6):
    replies = await asyncio.gather(*(engine.generate(request(PROMPT, tokens, seed=seed)) for seed in range(count)))
    return [Segment().add_given(PROMPT).add_sampled(reply.tokens) for reply in replies]


@torch.no_grad()
def logprobs(policy, segments, budget=None):
    return end_to_end(list(logprobs_by_tree(policy, segments, budget)), "logprobs")


def table(segment, layers=2):
    """`[token, layer, k]`, without the last token, which no pass has read."""
    return np.array([list(each) for each in segment.experts[:-1]]).reshape(len(segment.ids) - 1, layers, -1)


def used_experts(model, run):
    """For each layer of a Qwen3 mixture, the experts that were really run in each pass."""
    seen = [[] for _ in model.model.layers]
    hooks = [
        layer.mlp.experts.register_forward_pre_hook(lambda _, args, into=into: into.append(args[1].sort().values))
        for layer, into in zip(model.model.layers, seen, strict=True)
    ]
    run()
    for hook in hooks:
        hook.remove()
    return torch.stack([torch.cat(each) for each in seen], 1).numpy()


def plain_experts(model, ids):
    return used_experts(model, lambda: model(torch.tensor([ids[:-1]])))


@pytest.mark.parametrize("name", EVERY)
async def test_a_trainer_with_other_routers_follows_the_record_and_its_routers_learn(name):
    model = mixture(name)
    segments = await sampled(EmbeddedEngine(policy_in(model)))
    assert all(all(segment.experts[:-1]) and not segment.experts[-1] for segment in segments)
    same = policy_in(model)
    torch.testing.assert_close(logprobs(same, segments), sampler_logprobs(segments), atol=1e-4, rtol=0)

    other = policy_in(mixture(name, seed=1))
    assert (logprobs(other, segments) - logprobs(other, without_experts(segments))).abs().max() > 1e-3
    for policy in (same, other):
        for tree in logprobs_by_tree(policy, segments, None):
            tree.logprobs.sum().backward()
    assert same.take_route_counts()[0] == 0
    overruled, replayed = other.take_route_counts()
    assert replayed / 2 < overruled <= replayed
    routers = [p for key, p in other.model.named_parameters() if key.endswith(("gate.weight", "router.weight"))]
    assert all(parameter.grad.any() for parameter in routers) and (routers or name == "gemma4")


@pytest.mark.parametrize(
    ("budget", "compiled"), [(None, False), (5, False), pytest.param(None, True, marks=pytest.mark.slow)]
)
async def test_the_gradient_is_that_of_plain_passes_with_fixed_experts(budget, compiled):
    """Half were sampled by other weights, so equal prompts have different experts."""
    segments = [each for seed in (1, 2) for each in await sampled(EmbeddedEngine(policy_in(mixture(seed=seed))), 2)]
    model = mixture()
    policy = policy_in(model)
    if compiled:
        compile_layers(policy.model)
    checkpoint_activations(policy.model)
    with torch.compiler.set_stance(force_backend="eager"):  # tracing is what could lose the routes
        for tree in logprobs_by_tree(policy, segments, budget):
            tree.logprobs.sum().backward()

    for segment in segments:
        for number, layer in enumerate(model.model.layers):

            def route(hidden, gate=layer.mlp.gate, chosen=torch.tensor(table(segment)[:, number])):  # noqa: B008
                logits = hidden @ gate.weight.T
                return logits, logits.gather(1, chosen).softmax(1), chosen

            layer.mlp.gate.forward = route
        logits = model(torch.tensor([segment.ids[:-1]])).logits[0, len(PROMPT) - 1 :]
        logits.log_softmax(1).gather(1, torch.tensor(segment.sampled("ids"))[:, None]).sum().backward()
    assert_same_gradients({name: p.grad for name, p in policy.model.named_parameters()}, model)


async def test_in_bfloat16_the_experts_are_the_samplers_and_the_largest_gap_falls():
    model = mixture(num_experts=32, num_hidden_layers=4, hidden_size=64)
    segments = await sampled(EmbeddedEngine(policy_in(model, torch.bfloat16)), 8, 40)
    trainer = policy_in(model, torch.bfloat16)
    trainer.last_layer = None  # so that every router sees the prompt too
    differing = 0
    for segment in segments:
        assert (used_experts(trainer.model, lambda one=[segment]: logprobs(trainer, one)) == table(segment, 4)).all()
        alone = without_experts([segment])
        differing += (used_experts(trainer.model, lambda one=alone: logprobs(trainer, one)) != table(segment, 4)).sum()
    replayed, free = (
        (logprobs(trainer, each) - sampler_logprobs(segments)).abs().max()
        for each in (segments, without_experts(segments))
    )
    assert differing and free >= 3 * replayed


@pytest.mark.parametrize("on_trees", [True, False])
async def test_every_token_of_every_turn_and_fork_has_its_experts(monkeypatch, on_trees):
    if not on_trees:
        monkeypatch.setattr(policy_module, "attention_windows", lambda model: None)
    chat = chat_format("qwen2_5")
    model = mixture(vocab_size=len(chat.tokenizer))
    session = Session(EmbeddedEngine(policy_in(model)), chat, sampling=Sampling(max_new_tokens=4, seed=0))
    history = [{"role": "system", "content": "."}, user("a")]
    history.append(await session.chat(history))
    await session.chat([*history, user("b")])
    await session.complete([*history, user("c")], stop=[chr(code) for code in range(32, 127)])
    segments = session.trajectory().segments
    assert len(segments) == 2
    for segment in segments:
        assert (table(segment) == plain_experts(model, segment.ids)).all()


async def test_a_token_keeps_the_experts_of_the_weights_that_first_read_it():
    old, new = mixture(), mixture(seed=1)
    engine = EmbeddedEngine(policy_in(old))
    asked = request(PROMPT, 40)
    reply, _ = await under_way(engine, asked, 3)
    await engine.update_weights(dict(new.named_parameters()), 1)
    tokens = (await reply).tokens
    rest = await engine.generate(asked.after(tokens[:30]))  # as when a replica has died
    segment = Segment().add_given(PROMPT).add_sampled(tokens[:30] + rest.tokens)
    cut = segment.versions.index(1) - 1
    assert (table(segment)[:cut] == plain_experts(old, segment.ids)[:cut]).all()
    assert (table(segment)[cut:] == plain_experts(new, segment.ids)[cut:]).all()
    assert sum(len(token.routes.experts) for token in tokens[:30] + rest.tokens) == len(segment.ids) - 1


async def test_a_shared_prompt_is_still_computed_once_and_a_token_without_a_record_routes_itself():
    policy = policy_in(mixture())
    segments = await sampled(EmbeddedEngine(policy_in(mixture())))
    counts = [
        sum(tree.computed_tokens for tree in logprobs_by_tree(policy, each, None))
        for each in (segments, without_experts(segments))
    ]
    assert counts[0] == counts[1] < 2 * len(segments[0].ids)
    partial = [replace(segments[0], experts=[*segments[0].experts[:7], *[b""] * 11])]
    torch.testing.assert_close(logprobs(policy, partial), sampler_logprobs(partial), atol=1e-4, rtol=0)
    with pytest.raises(ConfigError, match="another model"):
        logprobs(policy_in(mixture(num_experts_per_tok=3)), segments)


@pytest.mark.parametrize("budget", [None, 4])
async def test_the_tokens_of_an_image_are_replayed_and_an_image_is_never_shared_in_part(budget):
    torch.manual_seed(0)
    config = tf.Qwen3_5MoeConfig(text_config=QWEN_TEXT | DELTA | MANY, vision_config=QWEN_TOWER, **QWEN_TOKENS)
    model = tf.AutoModelForImageTextToText.from_config(config).eval()
    inputs, tokens = qwen_picture(4, 8)
    ids, images = lay_out(5, (Image(digest="a", inputs=inputs), tokens), 6, 7)
    reply = await EmbeddedEngine(policy_in(model)).generate(replace(request(ids, 3), images=images))
    recorded = Segment(images=images).add_given(ids).add_sampled(reply.tokens)
    changed = replace(recorded, experts=list(recorded.experts))
    changed.experts[5] = bytes(7 - expert for expert in recorded.experts[5])
    policy = policy_in(model)
    alone = [logprobs(policy, [each]) for each in (recorded, changed)]
    torch.testing.assert_close(alone[0], sampler_logprobs([recorded]), atol=1e-4, rtol=0)
    assert (alone[0] - alone[1]).abs().max() > 1e-4
    torch.testing.assert_close(logprobs(policy, [recorded, changed], budget), torch.cat(alone), atol=1e-5, rtol=0)


def test_a_router_that_runs_twice_in_a_pass_is_not_replayed():
    model = mixture()
    block = model.model.layers[0].mlp
    block.register_forward_hook(lambda _, args, output: block.forward(output))
    assert policy_in(model).routers is None


def test_a_mixture_that_cannot_be_replayed_trains_after_a_warning(tmp_path):
    folder = toy.save_model(tmp_path / "toy")
    config = tf.PhimoeConfig(**SIZES | {"vocab_size": len(toy.WORDS), "eos_token_id": 0}, num_local_experts=4)
    tf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    with pytest.warns(UserWarning, match="phimoe model cannot be replayed"):
        agentrl.train(toy.toy_recipe(folder, steps=1, eval_tasks=None, eval_samples=1), tmp_path / "run")

    backend = single(folder)
    from_vllm = Segment(ids=[1, 2, 3], mask=[0, 1, 1], experts=[bytes(4), bytes(4), b""]).fill()
    with pytest.warns(UserWarning, match="phimoe model cannot be replayed"):
        backend.update(batch_of([from_vllm]), loss)


def test_a_run_replays_by_default_also_after_resuming(tmp_path):
    folder = toy.save_model(tmp_path / "toy")
    mixture(vocab_size=len(toy.WORDS), eos_token_id=0).save_pretrained(folder)
    recipe = toy.toy_recipe(folder, steps=3, updates_per_step=2, kl_coef=0.01, eval_tasks=None, eval_samples=1)
    agentrl.train(recipe, tmp_path / "run", steps=2)
    run = agentrl.train(recipe, tmp_path / "run")
    mismatches = [row["router_mismatch"] for row in run.metrics if "grad_norm" in row]
    assert len(mismatches) == 3 and all(0 < each < 0.5 for each in mismatches)  # a second update's routers have moved
    segments = [segment for each in read_episodes(tmp_path / "run/store") for segment in each.trajectory.segments]
    assert all({len(each) for each in segment.experts[:-1]} == {4} for segment in segments)

    off = agentrl.train(recipe, tmp_path / "off", steps=1, router_replay=False)
    assert "router_mismatch" not in off.metrics[-1]
    assert not any(next(read_episodes(tmp_path / "off/store")).trajectory.segments[0].experts)
