"""From scored groups to new weights. Each stage reads columns from the store by key, and adds its own."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, compress
from typing import Any

import torch

from agentrl.models.hardware import ComputeThread
from agentrl.rollouts.group import Group
from agentrl.settings import Settings
from agentrl.store import Episodes
from agentrl.trainers.backend import Backend, Batch
from agentrl.trainers.grpo import clipped_loss, group_advantages
from agentrl.trajectory import Segment

SUMMED_METRICS = ("computed_tokens", "skipped_updates")


class Stages:
    def __init__(self, backend: Backend, compute: ComputeThread, episodes: Episodes, settings: Settings) -> None:
        self.backend, self.compute, self.episodes, self.settings = backend, compute, episodes, settings
        self.loss = partial(
            clipped_loss, clip=settings.clip, kl_coef=settings.kl_coef, importance_cap=settings.importance_cap
        )

    async def run(self, groups: Sequence[Group]) -> dict[str, Any]:
        """The reward stage has run already, beside generation, as each group finished."""
        metrics: dict[str, Any] = {"seconds/reward": sum(group.reward_seconds for group in groups)}
        groups = [group for group in groups if group.rewards]
        with _timed(metrics, "advantage"):
            keys = await self.advantage(groups)
        columns = ["advantages"]
        if self.settings.kl_coef:
            with _timed(metrics, "ref_logprob"):
                await self.logprobs(keys, "ref_logprobs", reference=True)
            columns.append("ref_logprobs")
        # With a single update, the old logprobs are those of its own forward pass.
        if self.settings.updates_per_step > 1:
            with _timed(metrics, "old_logprob"):
                await self.logprobs(keys, "old_logprobs", reference=False)
            columns.append("old_logprobs")
        with _timed(metrics, "update"):
            metrics |= await self.update(groups, set(keys), columns)
        if "logprob_gap" not in metrics:
            metrics["logprob_gap"] = await self._gap_of_one_episode(groups)
        return metrics

    async def advantage(self, groups: Sequence[Group]) -> list[str]:
        """Returns the episodes that can have a gradient. The others need no forward pass."""
        advantages, lengths = {}, {}
        for group in groups:
            rewards = group.rewards
            advantages |= dict(zip(rewards, group_advantages(list(rewards.values())), strict=True))
            lengths |= {key: group.episodes[key]["sampled_tokens"] for key in rewards}
        keys = [key for key, value in advantages.items() if lengths[key] and (value or self.settings.kl_coef)]
        await self.episodes.put_column(
            keys, "advantages", [torch.full([lengths[key]], advantages[key]) for key in keys]
        )
        return keys

    async def logprobs(self, keys: list[str], column: str, reference: bool) -> None:
        episodes = await self.episodes.segments(keys)
        logprobs = await self.compute.run(self.backend.logprobs, list(chain(*episodes)), reference)
        lengths = [sum(sum(segment.mask) for segment in segments) for segments in episodes]
        await self.episodes.put_column(keys, column, logprobs.split(lengths) if keys else [])

    async def update(self, groups: Sequence[Group], trained: set[str], columns: list[str]) -> dict[str, float]:
        """Groups stay whole within an optimizer step, so that their episodes share a tree."""
        results = defaultdict(list)
        for first in range(self.settings.updates_per_step):
            part = groups[first :: self.settings.updates_per_step]
            lengths = {key: group.episodes[key]["sampled_tokens"] for group in part for key in group.rewards}
            keys = [key for key in lengths if key in trained]
            segments = list(chain(*await self.episodes.segments(keys)))
            tensors = {name: torch.cat([torch.empty(0), *await self.episodes.column(keys, name)]) for name in columns}
            tensors["sampler_logprobs"] = sampler_logprobs(segments)
            batch = Batch(segments=segments, columns=tensors, denominator=sum(lengths.values()))
            for name, value in (await self.compute.run(self.backend.update, batch, self.loss)).items():
                results[name].append(value)
        return {name: (sum if name in SUMMED_METRICS else statistics.fmean)(each) for name, each in results.items()}

    async def _gap_of_one_episode(self, groups: Sequence[Group]) -> float | None:
        """A step with nothing to learn still checks that the sampler and the trainer agree."""
        keys = [key for group in groups for key in group.rewards if group.episodes[key]["sampled_tokens"]]
        if not keys:
            return None
        [segments] = await self.episodes.segments(keys[:1])
        return await self.compute.run(logprob_gap, self.backend, segments)


def sampler_logprobs(segments: Sequence[Segment]) -> torch.Tensor:
    return torch.tensor([p for segment in segments for p in compress(segment.logprobs, segment.mask)])


def logprob_gap(backend: Backend, segments: Sequence[Segment]) -> float:
    return (backend.logprobs(segments) - sampler_logprobs(segments)).abs().mean().item()


@contextmanager
def _timed(metrics: dict[str, Any], stage: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    metrics[f"seconds/{stage}"] = time.perf_counter() - start
