"""What the plan expects of the engine, and what it tells a vLLM."""

import pytest
import transformers as tf

from agentrl import Recipe
from agentrl.commands.plan import show_plan
from agentrl.engines.vllm.gpu_share import SHARE_FLAG
from agentrl.engines.vllm.server import Launch
from agentrl.errors import ConfigError
from agentrl.planning.hardware import Hardware
from agentrl.planning.search import Planner
from agentrl.planning.served import ServedSizes
from agentrl.trainers.backend import Needs
from tests.commands.toy import SIZES
from tests.real_configs import REAL_CONFIGS, config_folder

GPU = 80e9


def plan(model, gpus=1, gpu_bytes=GPU, trains=True, **settings):
    hardware = Hardware(nodes=(gpus,), gpu_bytes=gpu_bytes)
    return Planner.of(Recipe(model=str(model), **settings), Needs() if trains else None, hardware).choose()


def told_share(settings):
    words = Launch(model="m", colocated=settings.colocate, args=settings.vllm_args or "").command("socket")
    return [float(words[at + 1]) for at, word in enumerate(words) if word == SHARE_FLAG][-1]


@pytest.mark.parametrize(
    ("frozen", "flags"), [(None, None), (None, f"{SHARE_FLAG} 0.5"), ("teacher", None), ("reward_model", "--seed 1")]
)
def test_a_colocated_vllm_is_told_the_share_that_was_planned_and_leaves_room_for_frozen_models(frozen, flags, tmp_path):
    more = {frozen: config_folder("Qwen3-8B", tmp_path)} if frozen else {}
    found = plan(config_folder("Qwen3-0.6B", tmp_path), vllm_args=flags, **more)
    taken = told_share(found.settings) * GPU
    assert found.settings.colocate and taken == pytest.approx(found.usages[-1].peak)
    assert taken + (16e9 if frozen else 0) <= 0.8 * GPU
    assert (found.settings.vllm_args or "").endswith(flags or "")


def test_a_quantized_model_is_served_packed_and_is_not_planned_for_a_trainer_that_cannot_read_it(tmp_path):
    config = REAL_CONFIGS["Qwen3-32B"]()
    config.quantization_config = {"quant_method": "awq", "bits": 4}
    config.save_pretrained(tmp_path)
    found = plan(tmp_path, gpu_bytes=40e9, trains=False, max_tokens=32_000)
    assert found.settings.engine == "vllm" and 18e9 < found.usages[0].parts["engine's weights"] < 21e9
    with pytest.raises(ConfigError, match="quantized with awq"):
        plan(tmp_path, lora_rank=16)


def test_the_command_refuses_what_training_on_vllm_would(tmp_path, capsys):
    config = tf.LlamaConfig(**SIZES)
    config.save_pretrained(tmp_path / "whole")
    config.quantization_config = {"quant_method": "fp8"}
    config.save_pretrained(tmp_path / "fp8")

    def printed(model, **settings):
        show_plan(Recipe(model=tmp_path / model, **settings), gpus=1, gpu_gb=80)
        return capsys.readouterr().out

    assert "engine=vllm" in printed("whole")
    assert "engine=embedded" in printed("fp8")
    for settings in ({"engine": "vllm"}, {"colocate": True}, {"engine": "vllm", "device": "cpu"}):
        with pytest.raises(ConfigError, match="vLLM would expect packed weights"):
            printed("fp8", **settings)
    with pytest.raises(ConfigError, match="top_k of at most 64"):
        printed("whole", top_k=100)


def test_vllm_keeps_only_a_sliding_layers_window(tmp_path):
    shape = {"hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 62, "head_dim": 128}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 16, "sliding_window": 1024}
    tf.Gemma3TextConfig(**shape, **heads).save_pretrained(tmp_path)  # the 27B
    assert plan(tmp_path, trains=False, max_tokens=48_000).settings.engine == "vllm"


def test_latents_are_not_expanded_and_no_gpu_holds_less_than_one_head():
    latent = ServedSizes.of(tf.DeepseekV3Config())
    assert latent.episode(whole=1e12, tokens=1000, itemsize=2, gpus=8) == 61 * (512 + 64) * 2 * 1000
    four_heads = ServedSizes.of(REAL_CONFIGS["Qwen3-30B-A3B"]())
    assert four_heads.episode(whole=8e6, tokens=1000, itemsize=2, gpus=8) == 2e6


def test_imitation_starts_no_vllm_and_ipc_makes_the_two_take_turns(tmp_path):
    model = config_folder("Qwen3-0.6B", tmp_path)
    assert plan(model, algorithm="sft").settings.engine == "embedded"
    assert plan(model, algorithm="sft", trains=False).settings.engine == "vllm"
    assert plan(model, gpus=2, weight_transfer="ipc").settings.colocate


def test_a_server_is_not_advised_to_take_turns(tmp_path):
    with pytest.raises(ConfigError, match="It would with 2 GPUs"):
        plan(config_folder("Qwen3-0.6B", tmp_path), engine="vllm", colocate=False)


def test_the_host_must_hold_an_optimizer_while_it_is_saved(tmp_path):
    found = plan(config_folder("Qwen3-0.6B", tmp_path), gpus=2)
    assert not (found.settings.offload_optimizer or found.settings.colocate)
    assert found.host_bytes == pytest.approx(12 * 0.6e9, rel=0.01)


def test_layers_whose_heads_differ_can_be_guessed_too(monkeypatch, tmp_path):
    monkeypatch.setattr("agentrl.planning.sizes.measure_pass", lambda *_: None)
    tf.Gemma4TextConfig(num_hidden_layers=6).save_pretrained(tmp_path)
    assert plan(tmp_path, lora_rank=16).usages[0].parts["episode's cache"] > 0
