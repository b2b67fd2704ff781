"""Held-out evaluation during a run. Its rewards carry no KL or length penalty."""

import logging
import math
import statistics
import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentrl.rollouts.group import Group, Rollouts
from agentrl.rollouts.report import held_out_summary, ranked_across_tasks, require_a_result
from agentrl.rollouts.schedule import Plan, launch_order, one_pass
from agentrl.runs.folder import Rating, RunFolder
from agentrl.store import Episode
from agentrl.trainers.demonstrations.encoding import SuppliedData
from agentrl.trainers.stages import Stages
from agentrl.trainers.torch.offload import trainer_turn

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Evaluator:
    tasks: Plan | None
    data: SuppliedData | None
    rollouts: Rollouts
    stages: Stages
    folder: RunFolder
    export: Callable[[Path], None]

    async def __call__(self, step: int) -> dict[str, Any]:
        start, settings = time.perf_counter(), self.stages.settings
        metrics = await self._on_tasks(self.tasks, step) if self.tasks else {}
        if self.data:
            segments, metrics["skipped_data"] = await self.data.segments(range(self.data.rows.size or 0))
            async with trainer_turn(self.rollouts):
                logprobs = await self.stages.compute.run(self.stages.backend.logprobs, segments)
            metrics["loss"] = -logprobs.mean().item()
        by_loss = "reward" not in metrics or (settings.algorithm in ("sft", "distill") and "loss" in metrics)
        merit = -metrics["loss"] if by_loss else metrics["reward"]
        if gaps := metrics.get("left_out_episodes"):
            logger.warning("step %d: the evaluation lacks %d episodes, so its model cannot become best/", step, gaps)
        if settings.eval_every and not gaps and math.isfinite(merit):
            # A resumed run may have other held-out rows, whose figures do not compare with the earlier ones.
            rows = self.data.rows if by_loss and self.data else self.tasks and self.tasks.tasks
            measure = f"{'loss' if by_loss else 'reward'} on {rows and rows.fingerprint()}"
            floor = 0.0 if by_loss else min(0.0, metrics["lowest_reward"] or 0.0)
            rating = Rating(merit=merit, measure=measure, floor=floor, unfinished=metrics.get("unfinished", 0.0))
            await self.stages.compute.run(self.folder.offer_best, step, rating, self.export)
        return metrics | {"seconds": time.perf_counter() - start}

    async def discard_leftovers(self) -> None:
        """Held-out episodes only pass through the store. They are never trained on or exported."""
        if self.tasks:
            stored = await self.stages.episodes.tags()
            await self.stages.episodes.delete([key for key in stored if key.startswith(f"{self.tasks.name}-")])

    async def _on_tasks(self, tasks: Plan, step: int) -> dict[str, Any]:
        groups: list[Group] = []
        completions, gains = [], []
        episodes = self.stages.episodes
        try:
            at_once = self.stages.settings.episodes_at_once
            async with aclosing(one_pass(tasks, self.rollouts, at_once, has_run=step > 0)) as finishing:
                async for group in finishing:
                    groups.append(group)
                    completions += [_completion(episode, step) for episode in await episodes.get(group.episodes)]
            if self.stages.teacher:
                keys = [key for group in groups for key in group.rewards]
                gains = (await self.stages.teacher_gain(await self.stages.segments(keys))).tolist()
        finally:
            await self.discard_leftovers()
        if not step and not any(group.rewards for group in groups):
            require_a_result(groups)
        earlier = [row.get("eval_lowest_reward") for row in self.folder.metrics.rows()]
        lowest = next((reward for reward in reversed(earlier) if reward is not None), None)
        metrics = held_out_summary(groups, self.stages.settings.pass_reward, lowest)
        counted = Group.joined(ranked_across_tasks(groups, lowest)[0]).rewards
        completions = [row | {"reward": counted.get(row["id"])} for row in completions]
        completions.sort(key=lambda row: launch_order(row["id"]))
        self.folder.completions.append(completions)
        metrics["answer"] = completions[0]["answer"] if completions else None
        return metrics | ({"loss": -statistics.fmean(gains)} if gains else {})


def _completion(episode: Episode, step: int) -> dict[str, Any]:
    row = episode.exported()
    kept = {name: row[name] for name in ("id", "reward", "stop_reason", "counters", "messages")}
    return {"step": step, "answer": episode.trajectory.final_answer, "turns": episode.trajectory.num_turns} | kept
