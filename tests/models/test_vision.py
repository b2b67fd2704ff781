import asyncio
import copy

import PIL.Image
import pytest
import torch
import transformers as tf

from agentrl import ChatFormat, Sampling, Session
from agentrl.engines.embedded.engine import EmbeddedEngine
from agentrl.engines.protocol import Request
from agentrl.models.policy import Policy
from agentrl.models.pretrained import load_model, load_processor
from agentrl.models.tree_logprobs import logprobs_by_tree
from agentrl.trajectory import Image, PlacedImage
from tests.architectures import DELTA, GEMMA4, SIZES, assert_same_gradients, naive_logprobs, policy_of, segment

OPEN, CLOSE, IMAGE, VIDEO = 90, 91, 92, 93
QWEN_TOKENS = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": OPEN}
QWEN_TEXT = SIZES | {
    "head_dim": 8,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100, "mrope_section": [2, 1, 1]},
}
QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 32,
    "patch_size": 2,
}
SQUARE_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 2,
}
GEMMA4_TOWER = SQUARE_TOWER | {"num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2}
GEMMA4_TOWER |= {"position_embedding_size": 4}
GEMMA4_PATCHES = torch.tensor([[[x, y] for y in range(4) for x in range(4)]])


def qwen_picture(height, width):
    inputs = {"pixel_values": torch.randn(height * width, 24), "image_grid_thw": torch.tensor([[1, height, width]])}
    return inputs, height * width // 4


FAMILIES = {
    "qwen2.5-vl": (
        lambda: tf.Qwen2_5_VLConfig(text_config=QWEN_TEXT, vision_config=QWEN_TOWER, **QWEN_TOKENS),
        qwen_picture,
    ),
    "qwen3-vl": (
        lambda: tf.Qwen3VLConfig(
            text_config=QWEN_TEXT, vision_config=QWEN_TOWER | {"deepstack_visual_indexes": [0]}, **QWEN_TOKENS
        ),
        qwen_picture,
    ),
    "qwen3.5": (
        lambda: tf.Qwen3_5Config(text_config=QWEN_TEXT | DELTA, vision_config=QWEN_TOWER, **QWEN_TOKENS),
        qwen_picture,
    ),
    "gemma4, whose image tokens look ahead in sliding layers": (
        lambda: tf.Gemma4Config(
            text_config=GEMMA4 | {"use_bidirectional_attention": "vision"},
            vision_config=GEMMA4_TOWER,
            image_token_id=IMAGE,
        ),
        lambda *_: ({"pixel_values": torch.rand(1, 16, 12), "image_position_ids": GEMMA4_PATCHES}, 4),
    ),
    "idefics3": (
        lambda: tf.Idefics3Config(text_config=SIZES, vision_config=SQUARE_TOWER, image_token_id=IMAGE, pad_token_id=0),
        lambda *_: ({"pixel_values": torch.randn(1, 1, 3, 8, 8)}, 4),
    ),
    "gemma3, whose image tokens look ahead": (
        lambda: tf.Gemma3Config(
            text_config=SIZES | {"head_dim": 8},
            vision_config=SQUARE_TOWER,
            image_token_index=IMAGE,
            mm_tokens_per_image=4,
        ),
        lambda *_: ({"pixel_values": torch.randn(1, 3, 8, 8)}, 4),
    ),
}


@pytest.fixture(params=FAMILIES)
def family(request):
    """A model, and three of its pictures: a wide one, another of that size, and a tall one."""
    config, picture = FAMILIES[request.param]
    torch.manual_seed(0)
    model = tf.AutoModelForImageTextToText.from_config(config()).eval()
    for parameter in model.parameters():  # some projections start at zero, which would hide the picture
        parameter.data += 0.1 * torch.randn_like(parameter)
    shapes = {"a": (4, 8), "b": (4, 8), "c": (6, 2)}
    drawn = {digest: picture(*shape) for digest, shape in shapes.items()}
    return model, [(Image(digest=digest, inputs=inputs), tokens) for digest, (inputs, tokens) in drawn.items()]


def lay_out(*parts):
    """Ids and placed images, from token ids and pictures."""
    ids, images = [], []
    for part in parts:
        if isinstance(part, int):
            ids.append(part)
        else:
            images.append(PlacedImage(start=len(ids), end=len(ids) + part[1] + 2, image=part[0]))
            ids += [OPEN, *[IMAGE] * part[1], CLOSE]
    return ids, images


def own_logprobs(model, ids, images):
    """The model's own handling of pixels and positions."""
    inputs = {}
    for name in images[0].image.inputs if images else ():
        tensors = [placed.image.inputs[name] for placed in images]
        inputs[name] = torch.cat(tensors, dim=1 if model.config.model_type == "idefics3" else 0)
    types = (torch.tensor([ids]) == model.config.image_token_id).long()
    inputs |= {"mm_token_type_ids": types} if model.config.model_type.startswith(("qwen", "gemma4")) else {}
    inputs |= {"token_type_ids": types} if model.config.model_type == "gemma3" else {}
    banned = [model.config.image_token_id, *([VIDEO] if "qwen" in model.config.model_type else [])]
    return naive_logprobs(model, ids, banned=banned, **inputs)


def assert_trains_like_the_model(model, policy, segments, budget=1000):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in policy.trained_parameters())
    expected = torch.cat([own_logprobs(model, s.ids, s.images)[torch.tensor(s.mask[1:]).bool()] for s in segments])
    expected.sum().backward()
    for tree in logprobs_by_tree(policy, segments, budget):
        torch.testing.assert_close(tree.logprobs, expected[tree.places], rtol=0, atol=2e-4)
        tree.logprobs.sum().backward()
    assert_same_gradients({n: p.grad for n, p in policy.trained_parameters().items() if p.grad is not None}, model)


@pytest.mark.parametrize(("train_vision", "budget"), [(False, 1000), (True, 4), (True, 1000)])
def test_logprobs_and_gradients_match_the_unbatched_model(family, train_vision, budget):
    model, (a, b, c) = family
    conversations = [(1, a, 2, 3, 4), (1, a, 2, 5, c, 6, 7), (1, b, 2, 3, 4), (1, 2, 3, 4), (1, a, 2, a, 8)]
    segments = []
    for ids, images in (lay_out(*parts) for parts in conversations):
        segments.append(segment(ids, [int(1 < token < OPEN) for token in ids], images=images))
    policy = policy_of(model, train_vision=train_vision)
    assert policy.shares_prefixes
    assert any("vis" in name for name in policy.trained_parameters()) == train_vision
    assert_trains_like_the_model(model, policy, segments, budget)


async def test_the_engine_matches_the_model_on_every_turn_and_encodes_each_picture_once(family):
    model, (a, b, c) = family
    policy, encoded = policy_of(model), []
    engine = EmbeddedEngine(policy.copy())
    engine.decoder.prefill_tokens = 3
    for each in (engine.policy.model.base_model, policy.model.base_model):
        each.get_image_features = lambda own=each.get_image_features, **inputs: encoded.append(1) or own(**inputs)

    async def episode(picture, seed):
        parts = [1, picture]
        for observation in ([c, 2], [3], []):
            ids, images = lay_out(*parts)
            sampling = Sampling(max_new_tokens=3, seed=seed)
            tokens = (await engine.generate(Request(prompt=ids, images=images, sampling=sampling))).tokens
            reply = [token.id for token in tokens]
            expected = own_logprobs(model, ids + reply, images)[len(ids) - 1 :]
            assert [token.logprob for token in tokens] == pytest.approx(expected.tolist(), abs=2e-4)
            parts += reply + observation
        return segment(ids + reply, [0] * len(ids) + [1] * len(reply), images=images)

    segments = await asyncio.gather(*(episode(picture, seed) for picture in (a, b) for seed in range(3)))
    segments.append(await episode(a, 0))  # its whole prompt is cached, and ends in a picture
    list(logprobs_by_tree(policy, segments, 1000))
    assert len(encoded) == 3


async def test_a_favoured_placeholder_is_banned_on_both_sides(family):
    model, _ = family
    model.lm_head.bias = torch.nn.Parameter(
        torch.zeros(model.lm_head.out_features).index_fill(0, torch.tensor(IMAGE), 50)
    )
    engine = EmbeddedEngine(policy_of(model))
    tokens = (await engine.generate(Request(prompt=[1], sampling=Sampling(max_new_tokens=8, seed=0)))).tokens
    [tree] = logprobs_by_tree(policy_of(model), [segment([1, *(t.id for t in tokens)], [0] + [1] * len(tokens))], 100)
    assert IMAGE not in [token.id for token in tokens]
    assert tree.logprobs.tolist() == pytest.approx([token.logprob for token in tokens], abs=1e-4)
    assert tree.logprobs.min() > -20


async def test_a_trained_tower_encodes_afresh_after_an_update(family):
    model, (a, _, _) = family
    engine, (ids, images) = EmbeddedEngine(policy_of(model, train_vision=True)), lay_out(1, a, 2)
    request = Request(prompt=ids, images=images, sampling=Sampling(max_new_tokens=1, seed=0))
    await engine.generate(request)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    await engine.update_weights(dict(model.named_parameters()), 1)
    [token] = (await engine.generate(request)).tokens
    assert token.logprob == pytest.approx(own_logprobs(model, [*ids, token.id], images)[-1].item(), abs=2e-4)


@pytest.mark.slow
async def test_smolvlm_from_messages_to_gradients():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model, processor = load_model(name).eval(), load_processor(name, {"do_image_splitting": False})
    policy = Policy.adopt(copy.deepcopy(model))
    session = Session(EmbeddedEngine(policy.copy()), ChatFormat(processor), sampling=Sampling(max_new_tokens=4, seed=0))
    picture = PIL.Image.linear_gradient("L").convert("RGB").resize((90, 60))
    await session.chat([{"role": "user", "content": [picture, {"type": "text", "text": "What is this?"}]}])
    [sampled] = session.trajectory().segments
    assert policy.shares_prefixes and sampled.ids.count(model.config.image_token_id) == 64
    assert_trains_like_the_model(model, policy, [sampled])
    [tree] = logprobs_by_tree(policy, [sampled], 1000)
    assert tree.logprobs.tolist() == pytest.approx(sampled.logprobs[-len(tree.logprobs) :], abs=1e-3)
