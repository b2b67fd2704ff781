"""What the plan chooses and refuses, on the configs of real models."""

import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from agentrl import Recipe
from agentrl.cli import main
from agentrl.commands.setup import Setup
from agentrl.errors import ConfigError
from agentrl.planning.hardware import Hardware
from agentrl.planning.search import Planner
from agentrl.trainers.backend import Needs
from tests.real_configs import REAL_CONFIGS, config_folder

H100 = Hardware(nodes=(1,), gpu_bytes=80e9)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    parent = tmp_path_factory.mktemp("configs")
    return {name: config_folder(name, parent) for name in REAL_CONFIGS}


@pytest.fixture
def plan(models):
    def plan(model, gpus=1, trains=True, hardware=H100, **settings):
        recipe = Recipe(model=models[model], **settings)
        return Planner.of(recipe, Needs() if trains else None, replace(hardware, nodes=(gpus,))).choose()

    return plan


def chosen(found, *names):
    return tuple(vars(found.settings)[name] for name in names)


@pytest.mark.parametrize("has_vllm", [True, False])
@pytest.mark.parametrize(
    ("model", "settings", "tokens", "on_host"),
    [("Qwen3-8B", {"lora_rank": 16}, 64_000, False), ("Qwen3-4B", {}, 32_000, True), ("Qwen3.5-4B", {}, 32_000, True)],
)
def test_one_gpu_trains_with_no_flag_but_the_model_and_the_rank(plan, model, settings, tokens, on_host, has_vllm):
    found = plan(model, hardware=replace(H100, has_vllm=has_vllm), **settings)
    assert found.settings.max_tokens >= tokens and found.cached_episodes >= 1
    engine = "vllm" if has_vllm else "embedded"
    assert chosen(found, "engine", "colocate", "ranks", "offload_optimizer") == (engine, has_vllm, 0, on_host)


def test_all_weights_of_an_8b_fit_only_with_the_optimizer_on_the_host(plan):
    assert plan("Qwen3-8B", max_tokens=32_000).settings.offload_optimizer
    with pytest.raises(ConfigError, match=r"optimizer 98\.3.* would with offload_optimizer left to the plan"):
        plan("Qwen3-8B", max_tokens=32_000, offload_optimizer=False)
    with pytest.raises(ConfigError, match=r"GB of host memory, of 64.* --lora-rank 16"):
        plan("Qwen3-8B", max_tokens=32_000, hardware=replace(H100, host_bytes=64e9))


def test_more_gpus_are_used_only_as_they_are_needed(plan):
    layout = ("ranks", "colocate", "tensor_parallel")
    assert chosen(plan("Qwen3-4B", 8, max_tokens=32_000), *layout) == (0, False, 1)
    assert chosen(plan("Qwen3-30B-A3B", 8, max_tokens=32_000), *layout) == (6, False, 2)
    assert chosen(plan("Qwen3-32B", 2, trains=False, max_tokens=32_000), *layout) == (0, False, 2)


def test_a_run_that_cannot_take_turns_on_its_one_gpu_generates_beside_the_trainer(plan):
    assert plan("Qwen3-0.6B", max_lag=1).settings.engine == plan("Qwen3-0.6B", colocate=False).settings.engine
    assert plan("Qwen3-0.6B", max_lag=1).settings.engine == "embedded"
    with pytest.raises(ConfigError, match=r"needs 2 GPUs.* would with --max-lag 0, or 2 GPUs"):
        plan("Qwen3-0.6B", max_lag=1, engine="vllm")


@pytest.mark.parametrize(
    "given",
    [
        {"token_budget": 512, "activation_checkpointing": True, "offload_optimizer": True},
        {"engine": "embedded", "cache_gb": 3.0, "max_tokens": 999},
        {"colocate": True, "tensor_parallel": 2, "ranks": 3},
    ],
    ids=str,
)
def test_a_given_setting_wins(plan, given):
    assert chosen(plan("Qwen3-0.6B", 4, **given), *given) == tuple(given.values())


def test_each_remedy_of_a_refusal_works(plan):
    with pytest.raises(ConfigError, match="does not fit") as refusal:
        plan("Qwen3-8B", max_tokens=100_000)
    tokens, rank, gpus = map(int, re.findall(r"\d+", str(refusal.value).split("It would with")[1]))
    plan("Qwen3-8B", max_tokens=tokens)
    plan("Qwen3-8B", max_tokens=100_000, lora_rank=rank)
    plan("Qwen3-8B", gpus, max_tokens=100_000)
    with pytest.raises(ConfigError):
        plan("Qwen3-8B", max_tokens=2 * tokens)


async def test_a_run_takes_the_plans_settings_or_is_refused_before_anything_loads(
    models, monkeypatch, capsys, tmp_path
):
    monkeypatch.setattr(Hardware, "found", lambda _: H100)
    async with Setup.load(Recipe(model=models["Qwen3-4B"]), [], needs_reward=False, trains=True) as setup:
        assert setup.settings.colocate and setup.settings.offload_optimizer and setup.settings.token_budget
    assert "plan: engine=vllm" in capsys.readouterr().err
    assert main(["train", "calculator", "--model", models["Qwen3-32B"], "--out", str(tmp_path)]) == 1
    assert "does not fit" in capsys.readouterr().err


def test_the_command_prints_each_peak_and_exits_with_1_if_nothing_fits(models, capsys):
    command = ["plan", "calculator", "--model", models["Qwen3-8B"], "--max-tokens", "32000", "--gpus", "1", "--gpu-gb"]
    assert main([*command, "80"]) == 0
    assert re.findall(r"(\w+), on 1 GPU: peak", capsys.readouterr().out) == ["training", "generation"]
    assert main([*command, "24"]) == 1
    assert "It would with" in capsys.readouterr().err
    assert main([*command, "nan"]) == main(command[:-1]) == 1


def scaling_commands():
    pages = [Path(__file__).parents[2] / "docs" / page for page in ("scale.md", "ranks.md", "memory.md")]
    text = "".join(page.read_text() for page in pages).replace("\\\n", "")
    return re.findall(r"^(.*)\nagentrl (?:train|plan) recipe\.py (.*)$", text, re.MULTILINE)


@pytest.mark.parametrize(("comment", "flags"), scaling_commands())
def test_each_command_in_the_scaling_pages_fits_the_gpus_that_it_names(models, comment, flags):
    count = re.match(r"# (\d+) GPUs? of (\d+) GB", comment)
    flags = re.sub(r"--(out|ray-address) \S+", "", flags)
    flags = re.sub(r"--model \S+/(\S+)", lambda name: f"--model {models[name[1]]}", flags)
    assert "--model" in flags
    assert main(["plan", "calculator", *shlex.split(flags), "--gpus", count[1], "--gpu-gb", count[2]]) == 0


def test_the_command_names_the_kernels_that_a_hybrid_needs(models, capsys):
    for name in ("Qwen3.5-0.8B", "Qwen3-0.6B"):
        assert main(["plan", "calculator", "--model", models[name], "--gpus", "1", "--gpu-gb", "80"]) == 0
        assert ("`fla` extra" in capsys.readouterr().out) == (name == "Qwen3.5-0.8B")
