"""Checkpoints as they are published: they train on text with the core install, and the export loses nothing."""

import json
import shutil

import PIL.Image
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import agentrl
from agentrl.errors import ConfigError
from agentrl.models.checkpoint import write_checkpoint
from agentrl.models.policy import Policy
from agentrl.models.pretrained import load_model
from tests.architectures import LINEAR, SIZES, naive_logprobs, stock_model
from tests.chat.kit import tokenizer_for
from tests.commands.toy import save_model, toy_recipe
from tests.models.test_vision import QWEN_TEXT, QWEN_TOWER

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else '<|image_pad|>' }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOKENIZER = tokenizer_for(TEMPLATE)
IMAGE = TOKENIZER.convert_tokens_to_ids("<|image_pad|>")
WORDS = {"vocab_size": len(TOKENIZER)}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
HYBRID = QWEN_TEXT | WORDS | LINEAR | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
QWEN_FILES = {
    "preprocessor_config.json": {"image_processor_type": "Qwen2VLImageProcessorFast"},
    "video_preprocessor_config.json": {"video_processor_type": "Qwen3VLVideoProcessor"},
}
GEMMA_FILES = {
    "processor_config.json": {
        "image_processor": {"image_processor_type": "Gemma4ImageProcessor"},
        "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
    }
}
MISTRAL_FILES = {
    "preprocessor_config.json": {"image_processor_type": "PixtralImageProcessor"},
    "processor_config.json": {},
}
FAMILIES = {
    "qwen3.5": (tf.Qwen3_5Config, HYBRID, QWEN_TOWER, "Qwen3VLProcessor", QWEN_FILES),
    "qwen3.5 moe": (tf.Qwen3_5MoeConfig, HYBRID | EXPERTS, QWEN_TOWER, "Qwen3VLProcessor", QWEN_FILES),
    "qwen3-vl": (tf.Qwen3VLConfig, QWEN_TEXT | WORDS, QWEN_TOWER, "Qwen3VLProcessor", QWEN_FILES),
    "gemma 4": (
        tf.Gemma4Config,
        SIZES | WORDS | {"head_dim": 8, "global_head_dim": 8, "hidden_size_per_layer_input": 0, "pad_token_id": 0},
        TOWER | {"num_key_value_heads": 2, "position_embedding_size": 16},
        "Gemma4Processor",
        GEMMA_FILES,
    ),
    "mistral 3": (tf.Mistral3Config, SIZES | WORDS | {"head_dim": 8}, TOWER, "PixtralProcessor", MISTRAL_FILES),
}
EXTRA = {
    "mtp.fc.weight": torch.arange(12.0).view(3, 4).bfloat16(),
    "mtp.layers.0.mlp.experts.0.up_proj.weight": torch.ones(2, 2),
}


def publish(family, folder):
    kind, text, tower, processor, files = FAMILIES[family]
    config = kind(text_config=dict(text), vision_config=dict(tower))
    config.image_token_id = IMAGE
    torch.manual_seed(0)
    tf.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    edit_tensors(folder, lambda tensors: tensors | EXTRA)
    TOKENIZER.save_pretrained(folder)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content | {"processor_class": processor}))
    return str(folder)


def edit_tensors(folder, edit, **config):
    file = folder / "model.safetensors"
    save_file(edit({name: tensor.clone() for name, tensor in load_file(file).items()}), file, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))


def is_odd(trajectory, task):
    return float(sum(trajectory.segments[0].ids) % 2)


def train(model, out, **settings):
    quick = {"steps": 1, "reward": is_odd, "eval_tasks": None, "eval_samples": 1, "groups_per_step": 2}
    agentrl.train(toy_recipe(model, **quick | settings), out=out)
    return load_file(out / "model/model.safetensors")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3.5 moe", {"lora_rank": 2, "dtype": "bfloat16"}),
        *(pytest.param(family, {}, marks=pytest.mark.slow) for family in FAMILIES),
    ],
    ids=str,
)
def test_a_multimodal_checkpoint_trains_on_text_and_is_exported_whole(family, settings, tmp_path):
    source = tmp_path / "source"
    exported = train(publish(family, source), tmp_path / "run", **settings)
    published = load_file(source / "model.safetensors")
    assert exported.keys() == published.keys()
    changed = {name for name, tensor in published.items() if not tensor.equal(exported[name])}
    assert any("q_proj" in name for name in changed)
    assert any(".experts." in name for name in changed) == ("moe" in family)
    assert not any(word in name for name in changed for word in ("mtp", "vis", "projector"))
    if not tf.utils.is_torchvision_available():
        assert all((tmp_path / "run/model" / f).read_text() == (source / f).read_text() for f in FAMILIES[family][4])
    agentrl.evaluate(toy_recipe(str(tmp_path / "run/model"), reward=is_odd, eval_samples=1))


@pytest.mark.skipif(tf.utils.is_torchvision_available(), reason="torchvision is installed")
@pytest.mark.parametrize("family", ["qwen3.5", "gemma 4", "mistral 3"])
def test_an_image_names_the_extra_that_it_needs(family, tmp_path):
    content = [{"type": "image", "image": PIL.Image.new("RGB", (8, 8))}, {"type": "text", "text": "What?"}]
    tasks = [{"messages": [{"role": "user", "content": content}]}]
    with pytest.raises(ConfigError, match=r"needs torchvision\. To add agentrl's extra \[vision\], run.*pip install"):
        train(publish(family, tmp_path / "source"), tmp_path / "run", tasks=tasks)


def test_names_without_the_usual_prefix_and_a_stored_tied_head_are_trained_and_not_doubled(tmp_path):
    source = tmp_path / "source"
    save_model(source, tie_word_embeddings=True)

    def rename(tensors):
        head = {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}
        return {name.removeprefix("model."): tensor for name, tensor in tensors.items()} | head

    edit_tensors(source, rename)
    exported = train(str(source), tmp_path / "run")
    published = load_file(source / "model.safetensors")
    assert exported.keys() == published.keys()
    assert not any(tensor.equal(published[name]) for name, tensor in exported.items())
    assert exported["lm_head.weight"].equal(exported["embed_tokens.weight"])


def test_a_model_in_several_files_loads(tmp_path):
    model = stock_model("qwen3")
    model.config.save_pretrained(tmp_path)
    write_checkpoint(tmp_path, iter(model.state_dict().items()), shard_bytes=30_000)
    assert len(list(tmp_path.glob("model-0000?-of-0000?.safetensors"))) > 2
    torch.testing.assert_close(load_model(str(tmp_path)).state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("command", ["evaluate", "train"])
def test_frozen_weights_are_never_all_in_float32(command, tmp_path, monkeypatch):
    save_model(tmp_path / "source")
    edit_tensors(tmp_path / "source", lambda tensors: {k: t.bfloat16() for k, t in tensors.items()}, dtype="bfloat16")
    types = []
    adopt = Policy.adopt

    def noting(model, **options):
        types.append({layer.mlp.up_proj.weight.dtype for layer in model.model.layers})
        return adopt(model, **options)

    monkeypatch.setattr(Policy, "adopt", noting)
    if command == "train":
        train(str(tmp_path / "source"), tmp_path / "run", dtype="bfloat16", lora_rank=2)
    else:
        agentrl.evaluate(toy_recipe(str(tmp_path / "source"), dtype="bfloat16"))
    assert types == [{torch.bfloat16}]


def as_fp8(tensors):
    """Each block of 16 by 16 has a scale of its own."""
    packed = dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith("proj.weight"):
            scale = torch.rand(tensor.shape[0] // 16, tensor.shape[1] // 16) / 100 + 0.01
            spread = scale.repeat_interleave(16, 0).repeat_interleave(16, 1)
            packed |= {name: (tensor / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scale}
    return packed


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 2, "dtype": "bfloat16"}], ids=str)
def test_an_fp8_checkpoint_is_unpacked_trained_and_exported_without_its_scales(settings, tmp_path):
    source = tmp_path / "source"
    save_model(source)
    edit_tensors(source, lambda tensors: tensors | {"mtp.up_proj.weight": torch.randn(32, 32) / 5})
    plain = load_file(shutil.copy(source / "model.safetensors", tmp_path))
    edit_tensors(source, as_fp8, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    exported = train(str(source), tmp_path / "run", learning_rate=1e-5, **settings)
    torch.testing.assert_close(exported, plain, rtol=0.08, atol=1e-3, check_dtype=False)
    assert "quantization_config" not in (tmp_path / "run/model/config.json").read_text()


def test_a_multimodal_checkpoint_with_one_scale_for_each_fp8_matrix_is_unpacked(tmp_path):
    """As Ministral 3 is published."""
    source = tmp_path / "source"
    plain = load_file(shutil.copy(f"{publish('mistral 3', source)}/model.safetensors", tmp_path))

    def pack(tensors):
        for name in [name for name in tensors if "language_model" in name and name.endswith("proj.weight")]:
            tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.tensor(1 / 64)
            tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(1.0)
        return tensors

    scheme = {"activation_scheme": "static", "weight_block_size": None}
    whole = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]
    edit_tensors(source, pack, quantization_config={"quant_method": "fp8", "modules_to_not_convert": whole} | scheme)
    exported = train(str(source), tmp_path / "run", learning_rate=1e-5)
    torch.testing.assert_close(exported, plain, rtol=0.08, atol=1e-3, check_dtype=False)


def test_an_mxfp4_checkpoint_is_unpacked_and_exported(tmp_path):
    source = tmp_path / "source"
    sizes = SIZES | WORDS | {"intermediate_size": 32, "head_dim": 8, "num_local_experts": 2, "num_experts_per_tok": 2}
    tf.GptOssForCausalLM(tf.GptOssConfig(**sizes)).save_pretrained(source)
    TOKENIZER.save_pretrained(source)
    plain = set(load_file(source / "model.safetensors"))

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, _, outputs = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, 1, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.full((experts, outputs, 1), 122, dtype=torch.uint8)
        return tensors

    edit_tensors(source, pack, quantization_config={"quant_method": "mxfp4"})
    assert train(str(source), tmp_path / "run", learning_rate=1e-7).keys() == plain
    before, after = (naive_logprobs(load_model(str(f)), [5, 6, 7, 8]) for f in (source, tmp_path / "run/model"))
    torch.testing.assert_close(after, before, atol=1e-2, rtol=0)


@pytest.mark.parametrize(("method", "engine"), [("awq", "embedded"), ("fp8", "vllm"), ("mxfp4", "vllm")])
def test_weights_that_an_engine_cannot_take_unpacked_are_refused_before_anything_runs(method, engine, tmp_path):
    save_model(tmp_path / "source")
    edit_tensors(tmp_path / "source", dict, quantization_config={"quant_method": method})
    with pytest.raises(ConfigError, match=f"quantized with {method}"):
        train(str(tmp_path / "source"), tmp_path / "run", engine=engine)
    assert not (tmp_path / "run/run.json").exists()
