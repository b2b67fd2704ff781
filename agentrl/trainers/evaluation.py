"""Held-out evaluation during a run. Its rewards carry no KL or length penalty."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from agentrl.engines.pool import EnginePool
from agentrl.messages import abridged
from agentrl.rollouts.group import Group, GroupRunner
from agentrl.rollouts.report import held_out_summary, ranked_across_tasks, require_a_result
from agentrl.rollouts.schedule import Plan, launch_order, one_pass
from agentrl.runs.folder import Rating, RunFolder
from agentrl.runs.state import TrainerState
from agentrl.store import Episode, Episodes
from agentrl.trainers.algorithm import Algorithm
from agentrl.trainers.config import EvalConfig
from agentrl.trainers.demonstrations.encoding import Demonstrations
from agentrl.trainers.learner import Learner
from agentrl.trainers.stored_batch import StoredBatch

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluator:
    config: EvalConfig
    tasks: Plan | None
    data: Demonstrations | None
    algorithm: Algorithm
    runner: GroupRunner
    engines: EnginePool
    learner: Learner
    episodes: Episodes
    folder: RunFolder
    export: Callable[[Path], None]

    def is_due(self, step: int, last_step: int) -> bool:
        is_periodic = self.config.eval_every > 0 and step % self.config.eval_every == 0
        return bool(self.tasks or self.data) and (is_periodic or step in (0, last_step))

    async def run(self, state: TrainerState) -> dict[str, Any]:
        """Evaluate the current weights, and keep them as `best/` if they are. Metric names start with `eval_`."""
        start = time.perf_counter()
        metrics = await self._on_tasks(self.tasks, state) if self.tasks else {}
        if self.data:
            segments, metrics["skipped_data"] = await self.data.segments(range(self.data.rows.size or 0))
            async with self.engines.trainer_turn():
                metrics["loss"] = -(await self.learner.logprobs(StoredBatch.of(segments))).mean().item()
        if gaps := metrics.get("left_out_episodes"):
            logger.warning(
                "step %d: the evaluation lacks %d episodes, so its model cannot become best/", state.step, gaps
            )
        elif self.config.eval_every:
            await self._offer_best(state.step, metrics)
        metrics["seconds"] = time.perf_counter() - start
        return {f"eval_{name}": value for name, value in metrics.items()}

    async def discard_episodes(self) -> None:
        """Delete the held-out episodes. They only pass through the store, and are never trained on or exported."""
        if self.tasks:
            await self.episodes.journals.delete_under(f"{self.tasks.name}-")  # later weights reuse their keys
            await self.episodes.delete(
                [key for key in await self.episodes.tags() if key.startswith(f"{self.tasks.name}-")]
            )

    async def _offer_best(self, step: int, metrics: dict[str, Any]) -> None:
        by_loss = "reward" not in metrics or ("loss" in metrics and not self.algorithm.learns_from_rewards)
        merit = -metrics["loss"] if by_loss else metrics["reward"]
        # A resumed run may have other held-out rows, whose figures do not compare with the earlier ones.
        rows = self.data.rows if by_loss and self.data else self.tasks and self.tasks.tasks
        measure = f"{'loss' if by_loss else 'reward'} on {rows and rows.fingerprint()}"
        floor = 0.0 if by_loss else min(0.0, metrics["lowest_reward"] or 0.0)
        rating = Rating(merit=merit, measure=measure, floor=floor, unfinished=metrics.get("unfinished", 0.0))
        if math.isfinite(merit):
            await self.learner.compute.run(self.folder.offer_best, step, rating, self.export)

    async def _on_tasks(self, tasks: Plan, state: TrainerState) -> dict[str, Any]:
        groups: list[Group] = []
        completions = []
        loss = None
        try:
            async with aclosing(one_pass(tasks, self.runner, has_run=state.step > 0)) as finishing:
                async for group in finishing:
                    groups.append(group)
                    completions += [_completion(each, state.step) for each in await self.episodes.get(group.episodes)]
            if not self.algorithm.learns_from_rewards:
                keys = [key for group in groups for key in group.rewards]
                loss = await self.algorithm.held_out_loss(list(chain(*await self.episodes.segments(keys))))
        finally:
            await self.discard_episodes()
        if not state.step and not any(group.rewards for group in groups):
            require_a_result(groups)
        metrics = held_out_summary(groups, self.config.pass_reward, state.lowest_eval_reward)
        counted = Group.joined(ranked_across_tasks(groups, state.lowest_eval_reward)[0]).rewards
        completions.sort(key=lambda row: launch_order(row["id"]))
        self.folder.completions.append(row | {"reward": counted.get(row["id"])} for row in completions)
        metrics["answer"] = completions[0]["answer"] if completions else None
        return metrics if loss is None else metrics | {"loss": loss}


def _completion(episode: Episode, step: int) -> dict[str, Any]:
    row = episode.exported()
    kept = {name: row[name] for name in ("id", "task_id", "reward", "stop_reason", "counters", "messages")}
    kept |= {name: row[name] for name in ("role", "untrained", "rewards") if name in row}
    kept |= {"outcome": episode.tags.get("outcome"), "error": episode.tags.get("error") or row["error"]}
    kept["task"] = {name: abridged(value) for name, value in row["task"].items()}
    if episode.trajectory.transcript:
        kept["transcript"] = episode.trajectory.transcript
    return {"step": step, "answer": episode.trajectory.final_answer, "turns": episode.trajectory.num_turns} | kept
