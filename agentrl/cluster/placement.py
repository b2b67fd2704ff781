"""How many GPUs each part of a run gets. A layout that cannot fit is refused here, with the arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from agentrl.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class EngineDemand:
    actors: int = 0
    gpus_each: int = 0
    in_driver: bool = False
    """Whether an engine computes in the driver."""
    fills_gpus: bool = False
    """Whether an engine takes nearly all of a GPU's memory, so that it cannot share the driver's."""
    colocated: bool = False
    """Whether the engines and the trainer take turns on the same GPUs."""


@dataclass(frozen=True, kw_only=True)
class Demand:
    """What a run has to place."""

    device: str = "auto"
    engines: EngineDemand = EngineDemand()
    ranks: int = 0
    trains_in_driver: bool = False
    frozen_models: int = 0
    """A teacher and a reward model."""


@dataclass(frozen=True, kw_only=True)
class GpuLayout:
    """All zero is a run on CPUs."""

    driver: int = 0
    """1 if the first GPU of the driver's node is kept for what the driver computes."""
    ranks: int = 0
    replicas: int = 0
    per_replica: int = 0
    frozen: int = 0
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
    frozen_gpus: int | None = None
    """For the actor of a teacher or a reward model. None keeps it in the driver."""


def plan_layout(demand: Demand, nodes: Sequence[int], *, driver_has_gpu: bool) -> GpuLayout:
    """`nodes` has the number of GPUs on each node, the driver's first."""
    total = sum(nodes)
    if demand.device == "cpu" or not (total or driver_has_gpu):
        return GpuLayout()
    engines = demand.engines
    replicas = engines.actors if engines.gpus_each else 0
    per_replica = max(engines.gpus_each, 1)
    computes_in_driver = driver_has_gpu and (demand.trains_in_driver or engines.in_driver)
    # The GPUs that cannot be done without. The driver and the frozen models can otherwise share another part's.
    for_trainer = demand.ranks or int(computes_in_driver and engines.fills_gpus)
    for_engines = replicas * per_replica
    for_frozen = demand.frozen_models if not computes_in_driver and (demand.ranks or engines.fills_gpus) else 0
    if_colocated = max(for_trainer, for_engines) + for_frozen
    needed = if_colocated if engines.colocated else for_trainer + for_engines + for_frozen
    if needed > total:
        message = f"this run needs {needed} GPUs: {_arithmetic(engines, for_trainer, replicas, for_frozen)}. "
        message += f"The Ray cluster has {total}"
        if engines.fills_gpus and if_colocated <= total:
            message += ". With --colocate, training and generation take turns on the same GPUs"
        raise ConfigError(message)
    spare = total - needed
    driver = int(computes_in_driver and nodes[0] > 0 and not engines.colocated and (spare > 0 or engines.fills_gpus))
    if not engines.fills_gpus:
        spare -= driver
    free = [nodes[0] - driver, *nodes[1:]]
    if (room := sum(gpus // per_replica for gpus in free)) < replicas:
        raise ConfigError(
            f"a vLLM server needs its {per_replica} GPUs (tensor_parallel) on one node. Nodes with "
            f"{', '.join(str(gpus) for gpus in free if gpus)} free GPUs hold {room} such servers, not {replicas}"
        )
    frozen = demand.frozen_models if for_frozen or spare >= demand.frozen_models else 0
    return GpuLayout(driver=driver, ranks=demand.ranks, replicas=replicas, per_replica=engines.gpus_each, frozen=frozen)


def trains_apart(demand: Demand, layout: GpuLayout) -> bool:
    """Whether the trainer shares no GPU with an engine, and no process."""
    engines = demand.engines
    if engines.colocated or (demand.trains_in_driver and engines.in_driver):
        return False
    driver_computes = demand.trains_in_driver or engines.in_driver
    actors_have_gpus = layout.ranks or layout.engine_gpus
    return not (driver_computes and actors_have_gpus and not layout.driver)


def _arithmetic(engines: EngineDemand, trainer: int, replicas: int, frozen: int) -> str:
    parts = [f"{trainer} for training"] if trainer else []
    if replicas:
        parts.append(f"{replicas} x {engines.gpus_each} for generation (engines x tensor_parallel)")
    need = f"the larger of {' and '.join(parts)}" if engines.colocated and trainer else " + ".join(parts)
    return f"{need} + {frozen} for the teacher or reward model" if frozen else need
