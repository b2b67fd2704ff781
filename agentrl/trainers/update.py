"""The update: a step's experience and demonstrations, as epochs of minibatches for the backend."""

import math
import random
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from agentrl.rollouts.group import Group
from agentrl.sampling import derive_seed
from agentrl.trainers.algorithm import Algorithm
from agentrl.trainers.config import LoopConfig
from agentrl.trainers.demonstrations.encoding import Demonstrations
from agentrl.trainers.experience import Experience
from agentrl.trainers.stored_batch import BatchRow, StoredBatch, episode_rows, segment_rows
from agentrl.trajectory import Segment


class UpdateSize(NamedTuple):
    """What an update's loss is averaged over."""

    episodes: int
    tokens: int


UNKNOWN_SIZE = UpdateSize(episodes=1, tokens=1)
SUMMED_METRICS = ("computed_tokens", "skipped_updates")


def schedule(step: int, config: LoopConfig) -> float:
    """The share of the learning rate that a step uses. It is above 0 in every step."""
    if step <= config.warmup_steps:
        return step / config.warmup_steps
    if config.schedule == "constant":
        return 1.0
    return (1 + math.cos(math.pi * (step - config.warmup_steps - 1) / (config.steps - config.warmup_steps))) / 2


async def update(
    step: int, experience: Experience, algorithm: Algorithm, data: Demonstrations | None, config: LoopConfig
) -> None:
    """Take a step's optimizer steps. An epoch shuffles whole groups, so that their episodes still share a tree."""
    groups = experience.groups
    demonstrations: list[Segment] = []
    if data:
        positions = range((step - 1) * config.data_per_step, step * config.data_per_step)
        demonstrations, experience.metrics["skipped_data"] = await data.segments(positions)
    objective = algorithm.objective(experience.kl_coef)
    rng = random.Random(derive_seed(config.seed, "epochs", step))
    share = schedule(step, config)
    parts = config.updates_per_step
    results = defaultdict(list)
    for _ in range(config.epochs):
        groups = rng.sample(groups, len(groups))
        demonstrations = rng.sample(demonstrations, len(demonstrations))
        for part in range(parts):
            size = _size([*experience.accumulated, *groups[part::parts]])
            if experience.accumulated and size.tokens:
                scale = algorithm.token_weight(1, *size) / algorithm.token_weight(1, *UNKNOWN_SIZE)
                await experience.learner.scale_accumulated(scale)
            rows = _weighted_rows(groups[part::parts], size, experience, algorithm)
            rows += _demonstration_rows(demonstrations[part::parts], config.data_coef)
            batch = StoredBatch(rows=rows, episodes=experience.episodes, columns=experience.columns, schedule=share)
            for name, value in (await experience.learner.update(batch, objective)).items():
                results[name].append(value)
    for name, values in results.items():
        experience.metrics[name] = sum(values) if name in SUMMED_METRICS else statistics.fmean(values)
    experience.metrics["learning_rate"] = share * config.learning_rate


async def accumulate(experience: Experience, algorithm: Algorithm) -> None:
    """Add the gradient of some groups that finished early. `update` scales it, once the step's size is known."""
    if rows := _weighted_rows(experience.groups, UNKNOWN_SIZE, experience, algorithm):
        batch = StoredBatch(rows=rows, episodes=experience.episodes, columns=experience.columns)
        await experience.learner.accumulate(batch, algorithm.objective(experience.kl_coef))
    experience.accumulated += experience.groups


def _size(groups: Sequence[Group]) -> UpdateSize:
    rows = [row for row in episode_rows(groups) if row.tokens > row.shared]
    return UpdateSize(episodes=len(rows), tokens=sum(row.tokens - row.shared for row in rows))


def _weighted_rows(
    groups: Sequence[Group], size: UpdateSize, experience: Experience, algorithm: Algorithm
) -> list[BatchRow]:
    rows = [row for row in episode_rows(groups) if row.key in experience.lengths]
    return [replace(row, weight=algorithm.token_weight(row.tokens, *size)) for row in rows]


def _demonstration_rows(segments: Sequence[Segment], coef: float) -> list[BatchRow]:
    tokens = sum(sum(segment.mask) for segment in segments)
    return segment_rows(segments, coef / max(tokens, 1))
