"""Choosing the settings that a recipe leaves open, so that its run fits the GPUs."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Self

from agentrl.errors import ConfigError
from agentrl.models.pretrained import check_quantization, load_config
from agentrl.planning.demand import frozen_models
from agentrl.planning.estimate import Estimate, Workload, estimate
from agentrl.planning.hardware import Hardware
from agentrl.planning.sizes import ModelSizes, parameter_count
from agentrl.recipe import Recipe
from agentrl.settings import Settings
from agentrl.trainers.algorithm import algorithm_named
from agentrl.trainers.backend import Needs

PASSES = ((8192, False), (4096, False), (8192, True), (4096, True), (2048, True), (1024, True))
"""Token budgets and whether to recompute activations, fastest first."""
ROOMY_CACHE = 0.2
"""The share of a GPU that the embedded engine's cache gets, if slower passes can make room for it."""
LONG_CONTEXT = 65536
"""Without `max_tokens`, speed is traded for episodes of up to this length."""
SHORT_CONTEXT = 8192
"""Without `max_tokens`, a run that cannot have episodes of this length is refused."""
SUGGESTED_RANK = 16
SUGGESTED_SPLITS = {"expert_parallel": (2, 4, 8, 16, 32, 64), "train_tensor_parallel": (2, 4, 8)}
MOST_GPUS = 256
MEMORY_SETTINGS = ("token_budget", "activation_checkpointing", "offload_optimizer", "cache_gb", "colocate", "ranks")


@dataclass(frozen=True)
class Planner:
    model: str
    settings: Settings
    work: Workload
    hardware: Hardware

    @classmethod
    def of(cls, recipe: Recipe, needs: Needs | None, hardware: Hardware) -> Self:
        """`needs` is None for a run that does not train."""
        if needs is not None and not recipe.backend:
            check_quantization(recipe.model, load_config(recipe.model))
        work = Workload(
            model=ModelSizes.of(recipe.model, recipe),
            trains=needs is not None,
            needs=needs or Needs(),
            samples=needs is None or algorithm_named(recipe.algorithm).samples,
            own_backend=bool(recipe.backend),
            frozen_parameters=sum(map(parameter_count, frozen_models(recipe, trains=needs is not None))),
        )
        settings = recipe.settings if work.trains else replace(recipe.settings, ranks=None, colocate=None)
        return cls(recipe.model, settings, work, hardware)

    def choose(self) -> Estimate:
        """The fastest layout that fits. If none does, the error says what would."""
        best = self._best()
        if isinstance(best, str):
            remedies = ", or ".join(self._remedies()) or "a smaller model"
            raise ConfigError(f"{self.model} does not fit: {best}. It would with {remedies}")
        return best if self.settings.max_tokens else self._lengthened(best)

    def _best(self) -> Estimate | str:
        """The first layout that fits, or the problem of the one that comes closest."""
        too_large = []
        too_few = ""
        for layout in self._layouts():
            fitting = []
            for settings in self._passes(layout):
                try:
                    found = estimate(settings, self.work, self.hardware)
                except ConfigError as error:
                    too_few = too_few or str(error)
                    break
                if problem := found.problem(self.hardware):
                    too_large.append((found.fullness, problem))
                elif self._has_roomy_cache(found):
                    return found
                else:
                    fitting.append(found)
            if fitting:
                return max(fitting, key=lambda each: each.cached_episodes)
        return min(too_large)[1] if too_large else too_few

    def _lengthened(self, best: Estimate) -> Estimate:
        """The same layout, with the longest episodes that it has room for."""
        for length in _halving(self.work.model.context or 0, best.settings.max_tokens or 0):
            settings = replace(best.settings, max_tokens=length, cache_gb=self.settings.cache_gb)
            found = estimate(settings, self.work, self.hardware)
            if not found.problem(self.hardware) and self._has_roomy_cache(found):
                return found
        return best

    def _has_roomy_cache(self, found: Estimate) -> bool:
        size = found.settings.cache_gb
        if not size or self.settings.cache_gb or not self.work.samples:
            return True
        return size * 1e9 >= ROOMY_CACHE * self.hardware.gpu_bytes

    def _layouts(self) -> Iterator[Settings]:
        """Long episodes come first, then vLLM, then one GPU before several, then GPUs apart before shared ones."""
        given = self.settings
        gpus = self.hardware.gpus
        for max_tokens, engine in product(self._contexts(), self._engines()):
            starts_vllm = engine == "vllm" and not given.vllm_urls
            splits: list[Any] = self._splits() if starts_vllm else [None]
            can_take_turns = starts_vllm and self.work.trains and not given.max_lag and not self.work.own_backend
            turns = [True] if given.weight_transfer == "ipc" else [False, True]
            for on_ranks, colocate, split in product(
                self._on_ranks(),
                _given_or(given.colocate, turns if can_take_turns else [False]),
                _given_or(given.tensor_parallel, splits),
            ):
                generating = 0 if colocate or given.vllm_urls else given.engines * (split or 1)
                spare = gpus - generating - len(frozen_models(given, trains=True))
                ranks = (given.ranks or self._most_ranks(spare)) if on_ranks else 0
                if on_ranks and ranks < 2 and not given.ranks:
                    continue
                chosen = {"ranks": ranks, "colocate": colocate, "tensor_parallel": split}
                with suppress(ConfigError):  # such as colocation with weight_transfer="nccl"
                    yield replace(given, max_tokens=max_tokens, engine=engine, **chosen)

    def _on_ranks(self) -> list[bool]:
        if self.settings.ranks is not None:
            return [self.settings.ranks > 0]
        if not self._may_use_ranks():
            return [False]
        return [True] if self.settings.splits() else [False, True]

    def _most_ranks(self, gpus: int) -> int:
        """A number that the splits divide. If none fits on these GPUs, the fewest, which placing then refuses."""
        step = math.lcm(*self.settings.splits().values())
        return max(step, gpus - gpus % step)

    def _may_use_ranks(self) -> bool:
        return self.work.trains and not self.work.own_backend

    def _contexts(self) -> list[int]:
        if self.settings.max_tokens:
            return [self.settings.max_tokens]
        longest = min(self.work.model.context or LONG_CONTEXT, LONG_CONTEXT)
        return [*_halving(longest, SHORT_CONTEXT), min(longest, SHORT_CONTEXT)]

    def _splits(self) -> list[int]:
        """Values for `tensor_parallel`. Those that leave half of each GPU to the cache come first."""
        model = self.work.model
        weights = self.hardware.dtype.itemsize * model.parameters
        splits = [gpus for gpus in (1, 2, 4, 8) if model.heads % gpus == 0]
        return sorted(splits, key=lambda gpus: weights / gpus > self.hardware.gpu_bytes / 2)

    def _engines(self) -> list[str]:
        if self.settings.engine != "auto" or self.settings.vllm_settings:
            return [self.settings.engine_without_plan]
        if not self.hardware.has_vllm or (self.work.trains and self.work.model.served.packed_bits):
            return ["embedded"]
        # A run that samples nothing would only wait for vLLM to start, and to take its turns.
        return ["vllm", "embedded"] if self.work.samples else ["embedded", "vllm"]

    def _passes(self, layout: Settings) -> Iterator[Settings]:
        """The layout with each way to train on it, fastest first."""
        if not self._may_use_ranks():
            yield layout
            return
        for offload, (budget, recompute) in product(_given_or(layout.offload_optimizer, [False, True]), PASSES):
            yield replace(
                layout,
                offload_optimizer=offload,
                token_budget=layout.token_budget or budget,
                activation_checkpointing=_given_or(layout.activation_checkpointing, [recompute])[0],
            )

    def _remedies(self) -> Iterator[str]:
        given = self.settings
        for name in MEMORY_SETTINGS:
            if name == "colocate" and not given.colocate:  # `serve` switches it off, and its user cannot undo that
                continue
            if vars(given)[name] is not None and self._fits(**{name: None}):
                yield f"{name} left to the plan"
        if given.max_lag and self._fits(max_lag=0):
            yield "--max-lag 0"
        shorter = _halving((given.max_tokens or SHORT_CONTEXT), 512)[1:]
        if length := next((each for each in shorter if self._fits(max_tokens=each)), None):
            yield f"--max-tokens {length}"
        if self._may_use_ranks() and not given.lora_rank and self._fits_resized(lora_rank=SUGGESTED_RANK):
            yield f"--lora-rank {SUGGESTED_RANK}"
        for name, suggested in SUGGESTED_SPLITS.items() if self._may_use_ranks() else ():
            sizes = [each for each in suggested if vars(given)[name] < each <= self.hardware.gpus]
            if size := next((each for each in sizes if self._fits_resized(**{name: each})), None):
                yield f"--{name.replace('_', '-')} {size}"
        for gpus in (1 << bits for bits in range(self.hardware.gpus.bit_length(), MOST_GPUS.bit_length())):
            larger = replace(self, hardware=replace(self.hardware, nodes=(gpus,), host_bytes=None))
            if larger._fits():
                yield f"{gpus} GPUs"
                break

    def _fits_resized(self, **changes: Any) -> bool:
        """For changes that alter the model's sizes, and that it may refuse."""
        try:
            settings = replace(self.settings, **changes)
            work = replace(self.work, model=ModelSizes.of(self.model, settings))
        except ConfigError:
            return False
        return replace(self, settings=settings, work=work)._fits()

    def _fits(self, **changes: Any) -> bool:
        return isinstance(replace(self, settings=replace(self.settings, **changes))._best(), Estimate)


def _halving(length: int, above: int) -> list[int]:
    """The length, and each power of two below it, as far as they are above the bound."""
    powers = [2**bits for bits in reversed(range((length - 1).bit_length()))]
    return [each for each in (length, *powers) if each > above]


def _given_or(given: Any, choices: list[Any]) -> list[Any]:
    return choices if given is None else [given]
