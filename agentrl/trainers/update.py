"""The last stage: a step's groups and supplied rows, as epochs of minibatches for the backend."""

import math
import random
import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain, compress

import torch
from torch import Tensor

from agentrl.models.hardware import ComputeThread
from agentrl.rollouts.group import Group
from agentrl.sampling import derive_seed
from agentrl.settings import Settings
from agentrl.store import Episodes
from agentrl.trainers.algorithms import Algorithm
from agentrl.trainers.backend import Backend, Batch
from agentrl.trainers.losses import Objective
from agentrl.trajectory import Segment

SUMMED_METRICS = ("computed_tokens", "skipped_updates")


def sampler_logprobs(segments: Sequence[Segment]) -> Tensor:
    return torch.tensor([p for segment in segments for p in compress(segment.logprobs, segment.mask)])


def schedule(step: int, settings: Settings) -> float:
    """The share of the learning rate that a step uses. It is above 0 in every step."""
    if step <= settings.warmup_steps:
        return step / settings.warmup_steps
    if settings.schedule == "constant":
        return 1.0
    return (1 + math.cos(math.pi * (step - settings.warmup_steps - 1) / (settings.steps - settings.warmup_steps))) / 2


@dataclass(frozen=True)
class Update:
    backend: Backend
    compute: ComputeThread
    episodes: Episodes
    settings: Settings
    algorithm: Algorithm

    async def run(
        self,
        step: int,
        groups: Sequence[Group],
        trained: Collection[str],
        columns: list[str],
        supplied: list[Segment],
        kl_coef: float,
    ) -> dict[str, float]:
        """An epoch shuffles whole groups, so that each is seen once and its episodes still share a tree."""
        settings, algorithm, parts = self.settings, self.algorithm, self.settings.updates_per_step
        objective = Objective(
            policy_loss=algorithm.loss,
            low=1 - algorithm.clip,
            high=1 + (algorithm.clip_high or algorithm.clip),
            importance_cap=settings.importance_cap,
            kl_coef=kl_coef,
            value_clip=settings.value_clip,
            value_coef=settings.value_coef,
        )
        rng, share = random.Random(derive_seed(settings.seed, "epochs", step)), schedule(step, settings)
        results = defaultdict(list)
        for _ in range(settings.epochs):
            groups, supplied = rng.sample(groups, len(groups)), rng.sample(supplied, len(supplied))
            for part in range(parts):
                batch = await self._batch(groups[part::parts], trained, columns, supplied[part::parts], share)
                for name, value in (await self.compute.run(self.backend.update, batch, objective)).items():
                    results[name].append(value)
        metrics = {name: (sum if name in SUMMED_METRICS else statistics.fmean)(each) for name, each in results.items()}
        return metrics | {"learning_rate": share * settings.learning_rate}

    async def _batch(
        self, groups: Sequence[Group], trained: Collection[str], names: list[str], supplied: list[Segment], share: float
    ) -> Batch:
        """Episodes that are left out for having no gradient still count when the loss is averaged."""
        lengths = {key: group.episodes[key]["sampled_tokens"] for group in groups for key in group.rewards}
        weights = self.algorithm.token_weights(list(lengths.values()), self.settings.max_new_tokens)
        kept = {key: weight for key, weight in zip(lengths, weights, strict=True) if key in trained}
        segments = [*chain(*await self.episodes.segments(kept)), *supplied]
        sizes = torch.tensor([sum(segment.mask) for segment in segments], dtype=torch.long)
        extra = sum(sum(segment.mask) for segment in supplied)
        columns = {name: torch.cat([*await self.episodes.column(kept, name), torch.zeros(extra)]) for name in names}
        columns["sampler_logprobs"] = sampler_logprobs(segments)
        columns["sequences"] = torch.arange(len(segments)).repeat_interleave(sizes)
        columns["supplied"] = columns["sequences"] >= len(segments) - len(supplied)
        runs = [torch.full([lengths[key]], weight) for key, weight in kept.items()]
        runs.append(torch.full([extra], self.settings.data_coef / max(extra, 1)))
        return Batch(segments=segments, columns=columns, weights=torch.cat(runs), schedule=share)
