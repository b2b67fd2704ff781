"""From scored groups to new weights. Each stage reads columns from the store by key, and adds its own."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor

from agentrl.errors import ConfigError
from agentrl.models.hardware import ComputeThread
from agentrl.rollouts.group import Group
from agentrl.settings import Settings
from agentrl.store import Episode, Episodes
from agentrl.trainers import advantages
from agentrl.trainers.algorithms import Algorithm
from agentrl.trainers.backend import Backend, CriticBackend
from agentrl.trainers.demonstrations.encoding import SuppliedData
from agentrl.trainers.frozen.teacher import Teacher
from agentrl.trainers.replay import ReplaySampler, informative, replayed
from agentrl.trainers.stored_batch import Rows, sampler_logprobs, stored_rows
from agentrl.trainers.update import Update
from agentrl.trajectory import Segment

Lengths = Mapping[str, int]
"""How many tokens each of some episodes sampled, by key."""


@dataclass(frozen=True, kw_only=True)
class Stages:
    backend: Backend
    compute: ComputeThread
    episodes: Episodes
    settings: Settings
    algorithm: Algorithm
    teacher: Teacher | None = None
    data: SuppliedData | None = None
    replay_sampler: ReplaySampler = informative

    async def run(self, groups: Sequence[Group], previous: Mapping[str, Any]) -> dict[str, Any]:
        """One step, after the one whose metrics are `previous`. The reward stage has run as each group finished."""
        settings, step = self.settings, previous["step"] + 1
        metrics: dict[str, Any] = {}
        if settings.replay_steps:
            again, metrics = replayed(await self.episodes.tags(), step, settings, self.replay_sampler)
            groups = [*groups, *again]
        if settings.kl_coef:
            metrics["kl_coef"] = self._kl_coef(previous)
        sizes = ((key, group.episodes[key]["sampled_tokens"]) for group in groups for key in group.rewards)
        sampled = {key: size for key, size in sizes if size}
        trained, columns = await self._add_columns(groups, sampled, metrics)

        with _timed(metrics, "update"):
            supplied: list[Segment] = []
            if self.data:
                rows = settings.data_per_step
                supplied, metrics["skipped_data"] = await self.data.segments(range((step - 1) * rows, step * rows))
            kl_coef = 0.0 if settings.algorithm == "ppo" else metrics.get("kl_coef", 0.0)  # ppo's is in its rewards
            update = Update(self.backend, self.compute, self.episodes, settings, self.algorithm)
            metrics |= await update.run(step, groups, trained, columns, supplied, kl_coef)
        if "logprob_gap" not in metrics:  # a step with nothing to learn still checks that the two sides agree
            segments = await self.segments(list(sampled)[:1])
            metrics["logprob_gap"] = await self.compute.run(logprob_gap, self.backend, segments) if segments else None
        return metrics

    async def _add_columns(
        self, groups: Sequence[Group], rows: Lengths, metrics: dict[str, Any]
    ) -> tuple[Lengths, list[str]]:
        """The stages before the update. Returns the episodes to train on, and the columns that the loss reads."""
        settings, columns = self.settings, ["advantages"]
        if settings.compares_episodes:
            with _timed(metrics, "advantage"):
                rows = await self._advantage_in_group(groups, rows)
        stored = Rows(rows=stored_rows(groups, rows), episodes=self.episodes)
        if settings.kl_coef:
            with _timed(metrics, "ref_logprob"):
                await self._put(rows, ref_logprobs=await self._logprobs(stored, reference=True))
            columns.append("ref_logprobs")
        if settings.algorithm == "ppo":
            critic = cast(CriticBackend, self.backend)
            with _timed(metrics, "old_logprob"):
                old, values = await self.compute.run(critic.logprobs_and_values, await stored.segments_for(critic))
                await self._put(rows, old_logprobs=old, old_values=values)
            with _timed(metrics, "advantage"):
                await self._advantage_by_critic(groups, rows, metrics.get("kl_coef", 0.0))
            columns += ["old_logprobs", "old_values", "returns"]
        elif settings.epochs * settings.updates_per_step > 1:  # a single update's own forward pass gives them
            with _timed(metrics, "old_logprob"):
                await self._put(rows, old_logprobs=await self._logprobs(stored))
            columns.append("old_logprobs")
        if self.teacher:
            with _timed(metrics, "teacher"):
                gain = await self.teacher_gain(await self.segments(rows))
                await self._put(rows, advantages=gain)
            metrics["teacher_kl"] = -gain.mean().item()
        return rows, columns

    async def segments(self, keys: Iterable[str]) -> list[Segment]:
        return list(chain(*await self.episodes.segments(keys)))

    async def teacher_gain(self, segments: Sequence[Segment]) -> Tensor:
        """How much likelier the teacher finds each token. As an advantage, it descends the reverse KL."""
        assert self.teacher
        return await self.teacher.logprobs(segments) - sampler_logprobs(segments)

    def _kl_coef(self, previous: Mapping[str, Any]) -> float:
        """A function of the last step's metrics, which every checkpoint holds."""
        coef, kl, target = previous.get("kl_coef", self.settings.kl_coef), previous.get("kl"), self.settings.kl_target
        return advantages.adapted_kl_coef(coef, kl, target) if target and kl and math.isfinite(kl) else coef

    def _penalty(self, tags: Mapping[str, Any]) -> float:
        used = tags.get("fullest_reply", tags["longest_turn"] / self.settings.max_new_tokens)  # format 1 has no share
        return advantages.overlong_penalty(used, self.algorithm.overlong)

    async def _advantage_in_group(self, groups: Sequence[Group], rows: Lengths) -> Lengths:
        """Returns the episodes that can have a gradient. The others need no forward pass."""
        found: dict[str, float] = {}
        limit = self.settings.reward_clip or math.inf
        for group in groups:
            shaped = {
                k: min(max(r, -limit), limit) + self._penalty(group.episodes[k]) for k, r in group.rewards.items()
            }
            rewards = list(group.counted_rewards(shaped).values())  # a penalty must not make failing pay
            values = [float(value) for value in self.algorithm.advantage(rewards)]
            if len(values) != len(rewards) or not all(map(math.isfinite, values)):
                raise ConfigError(f"the advantage function must give one finite number for each of {rewards}: {values}")
            found |= dict(zip(group.rewards, values, strict=True))
        # Only our own losses are known to be flat where the advantage is 0.
        all_count = self.settings.kl_coef or self.algorithm.loss.__module__ != "agentrl.trainers.losses"
        rows = {key: length for key, length in rows.items() if found[key] or all_count}
        await self.episodes.put_column(rows, "advantages", [torch.full([rows[key]], found[key]) for key in rows])
        return rows

    async def _advantage_by_critic(self, groups: Sequence[Group], rows: Lengths, kl_coef: float) -> None:
        settings, column = self.settings, self.episodes.column
        values, old = await column(rows, "old_values"), await column(rows, "old_logprobs")
        reference = await column(rows, "ref_logprobs") if settings.kl_coef else old
        found = []
        episodes = await self.episodes.get(rows)
        for at, (episode, rewards) in enumerate(zip(episodes, self._token_rewards(groups, episodes), strict=True)):
            order = advantages.sampling_order(episode.trajectory)
            rewards -= kl_coef * (old[at] - reference[at])[order]
            in_order = advantages.generalized_advantages(
                rewards, values[at][order], settings.discount, settings.gae_lambda
            )
            found.append(torch.empty_like(in_order).index_copy_(0, order, in_order))
        raw, before = (torch.cat([torch.empty(0), *each]) for each in (found, values))
        await self._put(rows, advantages=advantages.whitened(raw) if settings.whiten else raw, returns=raw + before)

    def _token_rewards(self, groups: Sequence[Group], episodes: Sequence[Episode]) -> list[Tensor]:
        """A critic compares the episodes of different tasks, so failures are ranked against the whole step."""
        step = Group.joined(groups)
        limit, rewards = self.settings.reward_clip or math.inf, {}
        for episode in episodes:
            tags = step.episodes[episode.key]
            rewards[episode.key] = advantages.token_rewards(episode.trajectory, tags["reward"], limit)
            rewards[episode.key][-1] += self._penalty(tags)
        totals = {key: each.sum().item() for key, each in rewards.items()}
        for key, counted in step.counted_rewards(totals).items():
            rewards[key][-1] += counted - totals[key]
        return list(rewards.values())

    async def _logprobs(self, rows: Rows, reference: bool = False) -> Tensor:
        return await self.compute.run(self.backend.logprobs, await rows.segments_for(self.backend), reference)

    async def _put(self, rows: Lengths, **columns: Tensor) -> None:
        for name, values in columns.items() if rows else ():
            await self.episodes.put_column(rows, name, values.split(list(rows.values())))


def logprob_gap(backend: Backend, segments: Sequence[Segment]) -> float:
    return (backend.logprobs(segments) - sampler_logprobs(segments)).abs().mean().item()


@contextmanager
def _timed(metrics: dict[str, Any], stage: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    metrics[f"seconds/{stage}"] = time.perf_counter() - start
