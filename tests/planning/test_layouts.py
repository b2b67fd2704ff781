"""Expert and tensor parallelism in the plan, and the layouts that are refused before anything loads."""

import re
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import transformers as tf
from torch.testing._internal.distributed.fake_pg import FakeStore

from agentrl import Recipe
from agentrl.cli import main
from agentrl.errors import ConfigError
from agentrl.models.policy import Policy
from agentrl.models.pretrained import decoder_layers, model_skeleton
from agentrl.planning.hardware import Hardware
from agentrl.planning.search import Planner
from agentrl.trainers.backend import Needs
from agentrl.trainers.torch.fsdp import Fsdp
from tests.architectures import ARCHITECTURES, SIZES
from tests.real_configs import config_folder

NODE = Hardware(nodes=(8,), gpu_bytes=80e9)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return config_folder("Qwen3-30B-A3B", tmp_path_factory.mktemp("configs"))


def planner(model, hardware=NODE, **settings):
    return Planner.of(Recipe(model=model, **{"max_tokens": 32_000} | settings), Needs(), hardware)


def sharded_on_meta(model, settings):
    """The model as the first rank has it, and its sharding."""
    sharding = Fsdp(torch.device("cpu"), settings)
    sharding.device = torch.device("meta")
    policy = Policy(model_skeleton(model), train_vision=False)
    sharding.distribute(policy, torch.bfloat16)
    return policy.model, sharding


@pytest.mark.parametrize(
    ("experts", "matrices"),
    [(4, 2), *(pytest.param(*each, marks=pytest.mark.slow) for each in [(1, 1), (8, 1), (1, 4), (8, 2)])],
)
def test_a_30b_mixture_fits_eight_gpus_and_a_rank_holds_what_was_planned(mixture, experts, matrices):
    plan = planner(mixture, expert_parallel=experts, train_tensor_parallel=matrices)
    found = plan.choose()
    assert (found.settings.expert_parallel, found.settings.train_tensor_parallel) == (experts, matrices)
    assert all(usage.peak < 80e9 for usage in found.usages)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=found.settings.ranks)
    try:
        model, sharding = sharded_on_meta(mixture, found.settings)
        held = sum(sharding.part(each).nbytes for each in model.parameters())
        gathered = sum(
            each.numel() // (each.device_mesh.shape[1] if each.device_mesh.ndim == 2 else 1)
            for each in decoder_layers(model)[0].parameters()
        )
    finally:
        dist.destroy_process_group()
    # The first rank has the largest parts, where the ranks do not divide a tensor.
    assert held == pytest.approx(found.usages[0].parts["gradients"], rel=0.04 if found.settings.ranks % 4 else 1e-6)
    assert gathered == plan.work.model.largest_layer


def test_the_command_shows_the_layout_and_what_it_saves(mixture, capsys):
    def gathered(*flags):
        command = ["plan", "calculator", "--model", mixture, "--max-tokens", "32000", "--gpus", "8", "--gpu-gb", "80"]
        assert main([*command, *flags]) == 0
        printed = capsys.readouterr().out
        assert ("expert_parallel=8 (given)" in printed) == bool(flags)
        return float(re.search(r"gathered layers +([\d.]+)", printed)[1])

    assert gathered("--expert-parallel", "8") < 0.6 * gathered()


@pytest.mark.slow
def test_a_model_whose_layers_are_too_large_to_gather_is_told_to_split_them(tmp_path):
    tf.DeepseekV3Config().save_pretrained(tmp_path)
    cluster = {"hardware": replace(NODE, nodes=(8,) * 32), "max_tokens": 2048, "vllm_urls": "http://127.0.0.1:1"}
    with pytest.raises(ConfigError, match=r"gathered layers 1\d\d\..* would with .*--expert-parallel") as refusal:
        planner(str(tmp_path), **cluster).choose()
    planner(str(tmp_path), **cluster, expert_parallel=int(re.search(r"parallel (\d+)", str(refusal.value))[1])).choose()


def tiny_mixture(**changes):
    return tf.Qwen3MoeConfig(**SIZES | {"head_dim": 8, "num_experts": 6, "num_experts_per_tok": 2} | changes)


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        (tiny_mixture, "--ranks 3 --expert-parallel 2", "expert_parallel is 2, which does not divide the 3 ranks"),
        (tiny_mixture, "--ranks 2 --train-tensor-parallel 4", "does not divide the 2 ranks"),
        (tiny_mixture, "--ranks 4 --expert-parallel 4", "does not divide the model's 6 experts"),
        (tiny_mixture, "--ranks 8 --train-tensor-parallel 8", "does not divide the model's 4 attention heads"),
        (tiny_mixture, "--ranks 4 --train-tensor-parallel 4", "does not divide the model's 2 key and value heads"),
        (tiny_mixture, "--expert-parallel 2", "needs ranks: 2"),
        (tiny_mixture, "--ranks 0 --train-tensor-parallel 2", "needs ranks: 2"),
        (lambda: tf.LlamaConfig(**SIZES | {"intermediate_size": 7}), "--ranks 2 --train-tensor-parallel 2", "7 feat"),
        (ARCHITECTURES["llama"], "--ranks 2 --expert-parallel 2", "no plan for expert_parallel in a llama"),
        (ARCHITECTURES["bloom, alibi"], "--ranks 2 --train-tensor-parallel 2", "no plan for train_tensor_parallel"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("command", ["train", "plan"])
def test_a_layout_is_refused_from_the_config_alone(command, config, flags, message, tmp_path, capsys):
    config().save_pretrained(tmp_path / "model")
    out = ["--out", str(tmp_path / "run")] if command == "train" else []
    assert main([command, "calculator", "--model", str(tmp_path / "model"), *flags.split(), *out]) == 1
    assert message in capsys.readouterr().err
