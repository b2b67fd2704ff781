"""How many GPUs each part of a run gets. A layout that cannot fit is refused here, with the arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from agentrl.errors import ConfigError
from agentrl.settings import Settings

TRAINED_BYTES, FROZEN_BYTES = 16, 2
"""For each parameter: a float32 master, its gradient and AdamW's two moments; a bfloat16 weight."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """All zero is a run on CPUs."""

    driver: int = 0
    """1 if the first GPU of the driver's node is kept for what the driver computes."""
    ranks: int = 0
    replicas: int = 0
    per_replica: int = 0
    scorers: int = 0
    """The teacher and the reward model, if each has a GPU to itself."""

    @property
    def engine_gpus(self) -> int:
        return self.replicas * self.per_replica


@dataclass(frozen=True, kw_only=True)
class Places:
    """Where a layout has landed: the Ray options of each actor."""

    engines: list[dict[str, Any]] = field(default_factory=list)
    ranks: list[dict[str, Any]] = field(default_factory=list)
    engine_gpus: list[str | None] = field(default_factory=list)
    """The ids of the GPUs that each engine borrows from the ranks, and which Ray therefore does not assign it."""
    on_gpus: bool = False
    scorer_gpus: int | None = None


def replica_count(settings: Settings) -> int:
    """How many engines are Ray actors."""
    if settings.vllm_urls:
        return len(settings.vllm_servers) if settings.workers else 0
    return settings.engines if settings.workers or settings.starts_vllm else 0


def plan_layout(settings: Settings, nodes: Sequence[int], *, train: bool, driver_has_gpu: bool) -> Layout:
    """`nodes` has the number of GPUs on each node, the driver's first."""
    total, ranks = sum(nodes), settings.ranks * train
    if settings.device == "cpu" or not (total or driver_has_gpu):
        return Layout()
    replicas, each = 0 if settings.vllm_urls else replica_count(settings), settings.tensor_parallel
    engine_here = settings.engine == "embedded" and not settings.workers and not settings.endpoint
    in_driver = driver_has_gpu and ((train and not ranks) or engine_here)
    scorers = bool(settings.reward_model) + bool(train and settings.teacher and not settings.teacher_url)
    # vLLM takes nearly all of a GPU's memory, whereas an embedded engine can share the driver's.
    trainer = ranks or int(in_driver and settings.starts_vllm)
    together = max(trainer, replicas * each) if settings.colocate else trainer + replicas * each
    apart = scorers if not in_driver and (ranks or settings.starts_vllm) else 0
    if together + apart > total:
        parts = [f"{trainer} for training"] * bool(trainer)
        parts += [f"{replicas} x {each} for generation (engines x tensor_parallel)"] * bool(replicas)
        need = f"the larger of {' and '.join(parts)}" if settings.colocate and trainer else " + ".join(parts)
        need += f" + {apart} for the teacher or reward model" * bool(apart)
        shares = settings.starts_vllm and not settings.colocate and max(trainer, replicas * each) + apart <= total
        raise ConfigError(
            f"this run needs {together + apart} GPUs: {need}. The Ray cluster has {total}"
            + ". With --colocate, training and generation take turns on the same GPUs" * shares
        )
    spare = total - together - apart
    driver = int(in_driver and nodes[0] > 0 and not settings.colocate and (spare > 0 or settings.starts_vllm))
    spare -= driver and not settings.starts_vllm
    free = [nodes[0] - driver, *nodes[1:]]
    if (room := sum(gpus // each for gpus in free)) < replicas:
        raise ConfigError(
            f"a vLLM server needs its {each} GPUs (tensor_parallel) on one node. Nodes with "
            f"{', '.join(str(gpus) for gpus in free if gpus)} free GPUs hold {room} such servers, not {replicas}"
        )
    scorers = scorers if apart or spare >= scorers else 0
    return Layout(driver=driver, ranks=ranks, replicas=replicas, per_replica=each * bool(replicas), scorers=scorers)


def check_memory(settings: Settings, layout: Layout, parameters: int, gpu_bytes: int, *, train: bool) -> None:
    """Counts the weights and the optimizer alone, so what is refused could never have fitted."""
    trained = FROZEN_BYTES if settings.lora_rank or settings.freeze_layers else TRAINED_BYTES
    generation = "raise --tensor-parallel" if settings.starts_vllm else "use --engine vllm with --tensor-parallel"
    needs = [
        ("training", trained * train, layout.ranks or 1, "raise --ranks, or train an adapter with --lora-rank"),
        ("generation", FROZEN_BYTES * bool(layout.replicas), layout.per_replica or 1, generation),
    ]
    for what, size, gpus, advice in needs:
        if (share := parameters * size / gpus) > gpu_bytes:
            raise ConfigError(
                f"{what} needs at least {parameters / 1e9:.1f} billion parameters x {size} bytes / {gpus} = "
                f"{share / 1e9:.0f} GB on each of its GPUs, which have {gpu_bytes / 1e9:.0f} GB: {advice}"
            )
