"""A plan as lines of text."""

from collections.abc import Iterator

from agentrl.planning.estimate import Estimate
from agentrl.planning.hardware import Hardware
from agentrl.settings import Settings

PLANNED = (
    "engine",
    "max_tokens",
    "ranks",
    "tensor_parallel",
    "colocate",
    "token_budget",
    "activation_checkpointing",
    "offload_optimizer",
    "cache_gb",
)


def choices(planned: Settings, given: Settings) -> Iterator[str]:
    """Each setting that a plan decides, and whether the user gave it."""
    for name in PLANNED:
        if (value := vars(planned)[name]) is not None:
            shown = round(value, 1) if isinstance(value, float) else value
            yield f"{name}={shown}" + (" (given)" if value == vars(given)[name] else "")
    if planned.ranks:
        yield from (f"{name}={size} (given)" for name, size in planned.splits().items())


def plan_lines(found: Estimate, given: Settings, hardware: Hardware) -> Iterator[str]:
    yield from choices(found.settings, given)
    for usage in found.usages:
        where = f"{usage.gpus} GPU{'s' if usage.gpus > 1 else ''}" if hardware.gpus else "the CPU"
        yield ""
        yield f"{usage.role}, on {where}: peak {usage.peak / 1e9:.2f} GB"
        for name, size in usage.parts.items():
            if size:
                yield f"  {name:<26}{size / 1e9:7.2f} GB"
    yield ""
    if found.cached_episodes < float("inf"):
        yield f"an engine's cache holds {found.cached_episodes:.1f} episodes of max_tokens"
    if found.host_bytes:
        yield f"host memory: {found.host_bytes / 1e9:.0f} GB"
    counts = [usage.gpus for usage in found.usages]
    used = (max(counts, default=0) if found.settings.colocate else sum(counts)) + found.layout.frozen
    if used < hardware.gpus:
        yield f"GPUs left idle: {hardware.gpus - used}. To use them, raise ranks, or engines and workers"
