"""One layout of a run, with what each of its GPUs would hold."""

import math
from dataclasses import dataclass, replace

import torch

from agentrl.cluster.placement import Demand, GpuLayout, plan_layout
from agentrl.engines.provider import provider_named
from agentrl.engines.vllm.gpu_share import COLOCATED_SHARE, SHARE_FLAG, given_share, taken_share
from agentrl.models.hardware import pick_dtype
from agentrl.planning.demand import demand_of
from agentrl.planning.hardware import Hardware
from agentrl.planning.memory import Footprint
from agentrl.planning.sizes import ModelSizes
from agentrl.settings import Settings
from agentrl.trainers.backend import Needs

USABLE = 0.92
"""The share of a GPU that is planned for. The rest is for CUDA's context, and for gaps between allocations."""
ENGINE_WORK_BYTES = 3e9
"""For an engine's own activations, logits and CUDA graphs."""
ASLEEP_BYTES = 2e9


@dataclass(frozen=True, kw_only=True)
class Workload:
    """All that a plan needs to know of a recipe, apart from its settings."""

    model: ModelSizes
    trains: bool
    needs: Needs
    samples: bool = True
    """If not, the engine serves evaluations at most, and its speed hardly matters."""
    own_backend: bool = False
    """Its memory is unknown, so the plan leaves the trainer alone."""
    frozen_parameters: int = 0
    """Of the teacher and the reward model together."""


@dataclass(frozen=True, kw_only=True)
class Usage:
    """Some GPUs that hold the same."""

    role: str
    gpus: int
    parts: dict[str, float]
    limit: float

    @property
    def peak(self) -> float:
        return sum(self.parts.values())


@dataclass(frozen=True, kw_only=True)
class Estimate:
    settings: Settings
    layout: GpuLayout
    usages: list[Usage]
    host_bytes: float
    cached_episodes: float
    """How many episodes of `max_tokens` one engine's cache holds, if they share nothing."""

    @property
    def fullness(self) -> float:
        """The share of its limit that the fullest GPU takes."""
        return max((usage.peak / usage.limit for usage in self.usages), default=0)

    def problem(self, hardware: Hardware) -> str | None:
        """Why it does not fit."""
        for usage in self.usages:
            if usage.peak > usage.limit * (1 + 1e-9):
                parts = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in usage.parts.items())
                return (
                    f"{usage.role} needs {usage.peak / 1e9:.1f} GB on each of its GPUs ({parts}), and can use "
                    f"{usage.limit / 1e9:.1f} of their {hardware.gpu_bytes / 1e9:.0f}"
                )
        if hardware.host_bytes and self.host_bytes > USABLE * hardware.host_bytes:
            return f"it needs {self.host_bytes / 1e9:.0f} GB of host memory, of {hardware.host_bytes / 1e9:.0f}"
        return None


def estimate(settings: Settings, work: Workload, hardware: Hardware) -> Estimate:
    """Raises `ConfigError` if there are too few GPUs. A cache whose size is not given gets the room that is left."""
    engines = provider_named(settings.engine).demand(settings)
    demand = demand_of(settings, engines, trains=work.trains)
    layout = plan_layout(demand, hardware.nodes, driver_has_gpu=hardware.nodes[0] > 0)
    dtype = hardware.dtype if settings.dtype == "auto" else pick_dtype(torch.device("cpu"), settings.dtype)
    footprint = Footprint(
        model=work.model,
        settings=settings,
        needs=work.needs,
        dtype=dtype,
        device="cuda" if hardware.gpus else "cpu",
    )
    limit = USABLE * hardware.gpu_bytes
    counts_trainer = work.trains and not work.own_backend
    host_bytes = footprint.trainer_on_host() if counts_trainer else 0
    training = footprint.trainer() if counts_trainer else {}
    if work.frozen_parameters and not layout.frozen:
        frozen = training["teacher and reward model"] = dtype.itemsize * work.frozen_parameters + ENGINE_WORK_BYTES
        if engines.colocated and hardware.gpus:
            settings = _leaving_room(settings, frozen / hardware.gpu_bytes)
    if engines.colocated:
        training["sleeping vLLM"] = ASLEEP_BYTES
        host_bytes += engines.actors * footprint.engine_weights()

    if engines.fills_gpus:
        weights, episode = _on_vllm(footprint, engines.gpus_each)
        engine_limit = taken_share(settings.vllm_args, colocated=engines.colocated) * hardware.gpu_bytes
    else:
        weights = footprint.engine_weights()
        episode = footprint.cache_of_one_episode()
        engine_limit = limit
    reads_trainers_weights = engines.in_driver and demand.trains_in_driver and counts_trainer and settings.lora_rank
    generation = {} if reads_trainers_weights else {"engine's weights": weights}
    if hardware.gpus:
        generation["engine's work"] = ENGINE_WORK_BYTES
    on_trainers_gpu = _generates_on_trainers_gpu(demand, layout)
    room = engine_limit - sum(generation.values()) - (sum(training.values()) if on_trainers_gpu else 0)
    if work.own_backend and on_trainers_gpu:
        room = min(room, hardware.gpu_bytes / 4)
    cache = generation["engine's cache"] = settings.cache_gb * 1e9 if settings.cache_gb else max(room, episode)

    usages = []
    if not (engines.in_driver or engines.gpus_each):  # the user's own servers generate
        generation = {}
    if on_trainers_gpu and generation:
        role = "training and generation" if work.trains else "generation"
        usages.append(Usage(role=role, gpus=demand.ranks or 1, parts=training | generation, limit=limit))
    else:
        usages.append(Usage(role="training", gpus=demand.ranks or 1, parts=training, limit=limit))
        usages.append(Usage(role="generation", gpus=layout.engine_gpus or 1, parts=generation, limit=engine_limit))
    if generation and not engines.fills_gpus and not settings.cache_gb:  # vLLM measures the room for itself
        settings = replace(settings, cache_gb=max(cache, 1e6) / 1e9)
    return Estimate(
        settings=settings,
        layout=layout,
        usages=[usage for usage in usages if usage.parts],
        host_bytes=host_bytes,
        cached_episodes=cache / episode if episode and generation else float("inf"),
    )


def _generates_on_trainers_gpu(demand: Demand, layout: GpuLayout) -> bool:
    """Whether the engine and the trainer hold memory on one GPU at the same time."""
    engines = demand.engines
    if engines.in_driver and demand.trains_in_driver:
        return True
    driver_computes = engines.in_driver or demand.trains_in_driver
    return driver_computes and not layout.driver and not engines.fills_gpus


def _leaving_room(settings: Settings, share: float) -> Settings:
    """Have a colocated vLLM take less of its GPU, for the models that stay there while it works."""
    if given_share(settings.vllm_args):
        return settings
    percent = max(1, math.floor(100 * (COLOCATED_SHARE - share)))
    return replace(settings, vllm_args=f"{SHARE_FLAG} {percent / 100} {settings.vllm_args or ''}".strip())


def _on_vllm(footprint: Footprint, gpus: int) -> tuple[float, float]:
    """The weights, and the cache of one episode, on each of a server's GPUs."""
    model = footprint.model
    itemsize = footprint.compute_bytes
    adapter = itemsize * model.trained if footprint.settings.lora_rank else 0
    weights = model.served.weights(model.parameters, model.embeddings, itemsize) + adapter
    tokens = footprint.settings.max_tokens or 1
    return weights / gpus, model.served.episode(footprint.cache_of_one_episode(), tokens, itemsize, gpus)
