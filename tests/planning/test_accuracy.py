"""The plan against the real loading and training step: counted on the meta device, and measured on a CPU."""

import subprocess
import sys
from dataclasses import replace
from itertools import product

import pytest
import torch
import transformers

from agentrl import Recipe
from agentrl.planning import passes
from agentrl.planning.hardware import Hardware
from agentrl.planning.memory import Footprint
from agentrl.planning.search import Planner
from agentrl.planning.sizes import ModelSizes
from agentrl.settings import Settings
from agentrl.trainers.backend import Needs
from tests.architectures import ARCHITECTURES, MORE_FAMILIES
from tests.meta_gpu import count_step
from tests.real_configs import OTHER_FAMILIES, config_folder
from tests.trainers.kit import algorithm_of

SIX = ["Qwen3-0.6B", "Qwen3-4B", "Qwen3.5-4B", "Llama-3.1-8B", "Qwen3-30B-A3B", "Qwen3-32B"]
LONG = {"dtype": "bfloat16", "max_tokens": 16_385, "token_budget": 8192}
slow = pytest.mark.slow


def planned(folder, settings, device="cuda"):
    dtype = getattr(torch, settings.dtype)
    model = ModelSizes.of(folder, settings)
    needs = algorithm_of(settings).needs()
    return Footprint(model=model, settings=settings, needs=needs, dtype=dtype, device=device).trainer()


def assert_plan_is_close(monkeypatch, folder, fla=True, **given):
    settings = Settings(**LONG | given)
    plan = sum(planned(folder, settings).values())
    count = count_step(monkeypatch, folder, settings, algorithm_of(settings).needs(), fla=fla)
    print(f"plan {plan / 1e9:.1f} GB, step {count.step / 1e9:.1f}, loading {count.loading / 1e9:.1f}")
    assert plan == pytest.approx(max(count.step, count.loading), rel=0.15)
    assert count.loading <= 1.001 * plan


@pytest.mark.parametrize(
    ("name", "layers", "given"),
    [
        ("Qwen3-0.6B", 6, {}),
        ("Qwen3.5-4B", 4, {"lora_rank": 16}),
        ("Qwen3-30B-A3B", 2, {"lora_rank": 16, "activation_checkpointing": True}),
        ("Qwen3-32B", 8, {"freeze_layers": 7, "offload_optimizer": True, "token_budget": 512, "max_tokens": 600}),
        pytest.param(
            "Qwen3.5-4B", 4, {"lora_rank": 16, "fla": False, "max_tokens": 4097, "token_budget": 4096}, marks=slow
        ),
        pytest.param("Qwen3.5-4B", 4, {"lora_rank": 16, "token_budget": 512, "max_tokens": 4097}, marks=slow),
        pytest.param("Qwen3-4B", 4, {"algorithm": "ppo", "critic": "separate", "kl_coef": 0.1}, marks=slow),
        *(pytest.param(name, 4, {"lora_rank": rank}, marks=slow) for name, rank in product(OTHER_FAMILIES, [0, 16])),
    ],
    ids=str,
)
def test_the_plan_is_close_on_the_first_layers_of_real_models(name, layers, given, monkeypatch, tmp_path):
    assert_plan_is_close(monkeypatch, config_folder(name, tmp_path, layers), **given)


@slow
@pytest.mark.parametrize(("name", "rank", "recompute"), list(product(SIX, [0, 16], [False, True])))
def test_the_plan_is_close_on_whole_models(name, rank, recompute, monkeypatch, tmp_path):
    folder = config_folder(name, tmp_path)
    assert_plan_is_close(monkeypatch, folder, lora_rank=rank, activation_checkpointing=recompute)


@slow
@pytest.mark.parametrize(
    ("name", "given"),
    [("Qwen3-8B", {"lora_rank": 16, "max_tokens": 64_000}), ("Qwen3-4B", {}), ("Qwen3-8B", {})],
    ids=str,
)
def test_what_the_plan_chooses_for_one_gpu_fits_it(name, given, monkeypatch, tmp_path):
    recipe = Recipe(model=config_folder(name, tmp_path), **{"max_tokens": 32_000} | given)
    chosen = Planner.of(recipe, Needs(), Hardware(nodes=(1,), gpu_bytes=80e9)).choose().settings
    count = count_step(monkeypatch, recipe.model, replace(chosen, dtype="bfloat16"))
    print(f"step {count.step / 1e9:.1f} GB", chosen.token_budget, chosen.activation_checkpointing)
    assert max(count.step, count.loading) < 73.6e9


@slow
@pytest.mark.parametrize("name", ARCHITECTURES | MORE_FAMILIES)
def test_a_pass_of_every_family_is_measured(name, monkeypatch, tmp_path):
    monkeypatch.setattr(passes, "TOKENS", 16)
    monkeypatch.delattr("agentrl.planning.sizes.KEPT_PER_OUTPUT")
    (ARCHITECTURES | MORE_FAMILIES)[name]().save_pretrained(tmp_path)
    assert min(ModelSizes.of(str(tmp_path), Settings()).one_pass(torch.bfloat16, "cuda").kept) > 0


@slow
@pytest.mark.parametrize("wrapper", ["Qwen3_5Config", "Gemma4Config"])
def test_a_pass_of_a_multimodal_checkpoint_is_measured(wrapper, monkeypatch, tmp_path):
    monkeypatch.delattr("agentrl.planning.sizes.KEPT_PER_OUTPUT")
    getattr(transformers, wrapper)(vision_config={}).save_pretrained(tmp_path)
    assert min(ModelSizes.of(str(tmp_path), Settings(lora_rank=8)).one_pass(torch.bfloat16, "cuda").kept) > 0


def test_a_model_that_needs_values_is_guessed_from_its_matrices(monkeypatch, tmp_path):
    folder = config_folder("Qwen3-4B", tmp_path, 8)
    measured = planned(folder, Settings(**LONG))
    monkeypatch.setattr(passes._Tally, "_attend", lambda _, query, *__, **___: query.sum().item())
    guessed = planned(folder, Settings(**LONG))
    assert guessed["episode's cache"] == measured["episode's cache"]
    assert measured["activations"] < guessed["activations"] < 1.5 * measured["activations"]


STEP = """
import resource, sys, psutil, torch, transformers
from agentrl.models.policy import Policy
from agentrl.models.process import tune_actor
from agentrl.settings import Settings
from tests.meta_gpu import update
from tests.trainers.kit import torch_backend
tune_actor(torch.device("cpu"))
config = transformers.AutoConfig.from_pretrained(sys.argv[1])
before = psutil.Process().memory_info().rss
backend = torch_backend(Policy.adopt(transformers.AutoModelForCausalLM.from_config(config)), Settings(**{given}))
for length in (3, {given}["max_tokens"]):
    update(backend, length)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before)
"""


@slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(sys.platform != "linux", reason="the heap is tuned for glibc")
@pytest.mark.parametrize(("name", "rank"), [("Qwen3-0.6B", 16), ("Qwen3.5-0.8B", 16), ("Qwen3-0.6B", 0)])
def test_the_plan_is_close_to_the_resident_memory_of_a_cpu_run(name, rank, tmp_path):
    folder = config_folder(name, tmp_path)
    given = {"dtype": "float32", "lora_rank": rank, "max_tokens": 600, "token_budget": 512}
    plan = sum(planned(folder, Settings(**given), "cpu").values())
    resident = int(subprocess.check_output([sys.executable, "-c", STEP.format(given=given), folder]))
    print(f"plan {plan / 1e9:.2f} GB, resident {resident / 1e9:.2f}")
    assert plan == pytest.approx(resident, rel=0.15)
