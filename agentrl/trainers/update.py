"""The last stage: a step's groups and supplied rows, as epochs of minibatches for the backend."""

import math
import random
import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from agentrl.models.hardware import ComputeThread
from agentrl.rollouts.group import Group
from agentrl.sampling import derive_seed
from agentrl.settings import Settings
from agentrl.store import Episodes
from agentrl.trainers.algorithms import Algorithm
from agentrl.trainers.backend import Backend
from agentrl.trainers.losses import Objective
from agentrl.trainers.stored_batch import Rows, stored_rows, supplied_rows
from agentrl.trajectory import Segment

SUMMED_METRICS = ("computed_tokens", "skipped_updates")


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
                rows = self._rows(groups[part::parts], trained, columns, supplied[part::parts], share)
                batch = await rows.batch_for(self.backend)
                for name, value in (await self.compute.run(self.backend.update, batch, objective)).items():
                    results[name].append(value)
        metrics = {name: (sum if name in SUMMED_METRICS else statistics.fmean)(each) for name, each in results.items()}
        return metrics | {"learning_rate": share * settings.learning_rate}

    def _rows(
        self, groups: Sequence[Group], trained: Collection[str], names: list[str], supplied: list[Segment], share: float
    ) -> Rows:
        """Episodes that are left out for having no gradient still count when the loss is averaged."""
        every = stored_rows(groups, {key for group in groups for key in group.rewards})
        weights = self.algorithm.token_weights([row.tokens for row in every], self.settings.max_new_tokens)
        rows = [replace(row, weight=w) for row, w in zip(every, weights, strict=True) if row.source in trained]
        extra = sum(sum(segment.mask) for segment in supplied)
        rows += supplied_rows(supplied, self.settings.data_coef / max(extra, 1))
        return Rows(rows=rows, episodes=self.episodes, columns=names, schedule=share)
