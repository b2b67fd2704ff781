"""`agentrl plan`."""

import math
from dataclasses import replace

from agentrl.commands.run_as_model import described_by
from agentrl.commands.setup import algorithm_of, check_context
from agentrl.commands.trainable import check_trainable
from agentrl.engines.provider import provider_named
from agentrl.errors import ConfigError
from agentrl.models.tree_logprobs import default_budget
from agentrl.planning.estimate import estimate
from agentrl.planning.hardware import Hardware
from agentrl.planning.report import plan_lines
from agentrl.planning.search import Planner
from agentrl.recipe import Recipe
from agentrl.terminal import printable

CPU_CACHE_GB = 2.0


def show_plan(recipe: Recipe, gpus: int | None = None, gpu_gb: float | None = None) -> None:
    """Print how the recipe would train on so many GPUs of that size, or else on this machine. Raises if it cannot."""
    check_trainable(recipe)
    recipe = recipe.override(model=described_by(recipe.model), teacher=recipe.teacher and described_by(recipe.teacher))
    max_tokens = check_context(recipe)
    hardware = _hardware(recipe, gpus, gpu_gb)
    planner = Planner.of(recipe, algorithm_of(recipe, recipe.settings).needs(), hardware)
    if hardware.gpus:
        found = planner.choose()
    else:
        settings = replace(
            recipe.settings,
            engine=recipe.engine_without_plan,
            max_tokens=max_tokens,
            token_budget=recipe.token_budget or default_budget("cpu", hardware.dtype),
            cache_gb=recipe.cache_gb or CPU_CACHE_GB,
        )
        found = estimate(settings, planner.work, hardware)
    provider_named(found.settings.engine).check_training(recipe.model, recipe.episode_sampling())
    sizes = planner.work.model
    print(f"{printable(recipe.model)}: {sizes.parameters / 1e9:.2f}B parameters, {sizes.trained / 1e9:.3f}B trained\n")
    print(*plan_lines(found, recipe.settings, hardware), sep="\n")
    if gpu_gb and found.settings.engine != recipe.engine_without_plan:
        print("This assumes that vLLM is installed there. If it is not, plan with --engine embedded")
    if hardware.gpus and sizes.one_pass(hardware.dtype, "cuda").states:
        print("Its recurrent layers are much slower without flash-linear-attention: install agentrl's `fla` extra")


def _hardware(recipe: Recipe, gpus: int | None, gpu_gb: float | None) -> Hardware:
    if gpus is None and gpu_gb is None:
        return Hardware.found(recipe)
    if gpus == 0 or recipe.device == "cpu":
        return Hardware.found(replace(recipe.settings, device="cpu"))
    if gpus is not None and gpus < 0:
        raise ConfigError(f"gpus must be at least 0, not {gpus}")
    if gpu_gb is None or not 0 < gpu_gb < math.inf:
        raise ConfigError("--gpus needs --gpu-gb, the memory of each, as a number above 0")
    return Hardware(nodes=(gpus or 1,), gpu_bytes=gpu_gb * 1e9)
