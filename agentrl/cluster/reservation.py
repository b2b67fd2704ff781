"""Taking a layout's GPUs from the Ray cluster, all at once."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from agentrl.cluster.placement import Demand, GpuLayout, Places, plan_layout
from agentrl.errors import ConfigError
from agentrl.models.hardware import pick_device

RESERVE_SECONDS = 60
"""Enough for another run's actors to go, and for a process to start."""


def cluster_layout(demand: Demand) -> GpuLayout:
    """The layout of a demand on the connected cluster."""
    device = pick_device(demand.device)
    if device.index and (demand.engines.fills_gpus or demand.ranks):
        raise ConfigError(f"Ray picks the GPUs here, so leave out device={device}, and set CUDA_VISIBLE_DEVICES")
    return plan_layout(demand, gpus_by_node(), driver_has_gpu=device.type == "cuda")


def gpus_by_node() -> tuple[int, ...]:
    """The driver's node comes first."""
    here = ray.get_runtime_context().get_node_id()
    nodes = sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeID"] != here)
    return tuple(int(node["Resources"].get("GPU", 0)) for node in nodes)


@contextmanager
def reserve(demand: Demand, layout: GpuLayout) -> Iterator[Places]:
    """Hold a layout's GPUs within the block."""
    engines: list[dict[str, Any]] = [{}] * demand.engines.actors
    ranks: list[dict[str, Any]] = [{}] * demand.ranks
    borrowed: list[str | None] = [None] * len(engines)
    with ExitStack() as stack:
        if layout.driver:
            stack.enter_context(_drivers_gpu())
        # There is a bundle for each engine, and one for each rank that does not share an engine's GPU.
        shared = min(layout.ranks, layout.engine_gpus) if demand.engines.colocated else 0
        if sizes := [layout.per_replica] * layout.replicas + [1] * (layout.ranks - shared):
            group = ray.util.placement_group([{"GPU": size} for size in sizes])
            stack.callback(ray.util.remove_placement_group, group)
            _wait(group.ready(), sum(sizes))

            def place(bundle: int, gpus: int) -> dict[str, Any]:
                return {"num_gpus": gpus, "scheduling_strategy": PlacementGroupSchedulingStrategy(group, bundle)}

            for number in range(layout.replicas):
                engines[number] = place(number, 0 if shared else layout.per_replica)
                if shared:
                    with _held(place(number, layout.per_replica)) as ids:
                        borrowed[number] = ",".join(map(str, ids))
            bundles = [rank // layout.per_replica for rank in range(shared)] + [*range(layout.replicas, len(sizes))]
            ranks = [place(bundle, 1) for bundle in bundles]
        on_gpus = layout != GpuLayout()
        # With no GPU to spare, a frozen model shares the driver's.
        frozen_gpus = None if on_gpus and not layout.frozen else min(layout.frozen, 1)
        yield Places(engines=engines, ranks=ranks, engine_gpus=borrowed, on_gpus=on_gpus, frozen_gpus=frozen_gpus)


@contextmanager
def _drivers_gpu() -> Iterator[None]:
    """Keep Ray from handing out the GPU that this process computes on, which it does not know of."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    with _held({"num_gpus": 1, "scheduling_strategy": here}) as [given]:  # Ray gives a node's first free GPU
        if str(given) != (used := os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]):
            raise ConfigError(
                f"this process computes on GPU {used}, but the first that Ray has free here is {given}: "
                f"set CUDA_VISIBLE_DEVICES={given}, or train with --ranks"
            )
        yield


@contextmanager
def _held(options: dict[str, Any]) -> Iterator[list[Any]]:
    """Occupy GPUs with an idle actor, within the block. Gives their ids."""
    # The class goes by value. A process that imported this module, and so torch, might not answer in time.
    holder = ray.remote(num_cpus=0, **options)(type("Holder", (), {"gpu_ids": lambda _: ray.get_gpu_ids()})).remote()
    try:
        yield _wait(holder.gpu_ids.remote(), options["num_gpus"])
    finally:
        ray.kill(holder)


def _wait(call: ray.ObjectRef, gpus: int) -> Any:
    try:
        return ray.get(call, timeout=RESERVE_SECONDS)
    except TimeoutError as error:
        free, total = (counts.get("GPU", 0) for counts in (ray.available_resources(), ray.cluster_resources()))
        raise ConfigError(
            f"found no room for {gpus} GPUs within {RESERVE_SECONDS} s: {free:g} of the cluster's {total:g} are free"
        ) from error
