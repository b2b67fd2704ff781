"""The one training loop. With `max_lag=0` it is synchronous."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

from cachetools import cached

from agentrl.concurrency import uninterrupted
from agentrl.engines.pool import EnginePool
from agentrl.errors import AgentRLError
from agentrl.rollouts.group import Group
from agentrl.rollouts.report import summarize
from agentrl.rollouts.schedule import Feed
from agentrl.rollouts.summary import stored_summaries
from agentrl.runs.state import TrainerState
from agentrl.store import Episodes
from agentrl.trainers.algorithm import Algorithm
from agentrl.trainers.checkpoints import Checkpoints
from agentrl.trainers.config import LoopConfig
from agentrl.trainers.demonstrations.encoding import Demonstrations
from agentrl.trainers.evaluation import Evaluator
from agentrl.trainers.experience import Experience
from agentrl.trainers.guards import Guards
from agentrl.trainers.learner import Learner
from agentrl.trainers.overlap import Offer, Overlap
from agentrl.trainers.replay import Replay
from agentrl.trainers.update import update
from agentrl.trajectory import Trajectory


@dataclass(kw_only=True)
class Trainer:
    config: LoopConfig
    algorithm: Algorithm
    learner: Learner
    engines: EnginePool
    episodes: Episodes
    replay: Replay
    demonstrations: Demonstrations | None
    evaluator: Evaluator
    checkpoints: Checkpoints
    guards: Guards
    overlap: Overlap
    report: Callable[[dict[str, Any], Trajectory | None], None]
    """Gets each row of metrics, and one of its step's episodes."""
    state: TrainerState = field(default_factory=TrainerState, init=False)
    _logged_step: int = field(default=-1, init=False)
    _sample: Trajectory | None = field(default=None, init=False)
    _mid_update: bool = field(default=False, init=False)

    async def _train(self, feed: Feed) -> None:
        config = self.config
        await self._evaluate_and_log()
        # Groups are only launched under new weights, so sampling is never more than `max_lag` steps ahead.
        feed.open(min(config.max_lag + 1, config.steps - self.state.step) * config.groups_per_step)
        while self.state.step < config.steps:
            start = time.perf_counter()
            experience = self._new_experience()
            replayed = await self._replayed_groups(experience)
            wait = partial(self._take_groups, feed, experience, replayed)
            taken, kept = await self.overlap.learn_during(wait, experience)
            experience.turn_to([*kept, *replayed])
            await uninterrupted(self._step(experience, taken, kept, feed, start))
            await self._evaluate_and_log()
            await self.guards.after_step(self.state.step, taken, self.state.metrics["logprob_gap"])
            if self.state.step + config.max_lag < config.steps:
                feed.open(config.groups_per_step)
            await self.checkpoints.raise_failure()
            if self.checkpoints.is_due(self.state.step):
                await uninterrupted(self.checkpoints.start(self.state))
        await uninterrupted(self.checkpoints.save(self.state))

    async def _step(
        self, experience: Experience, taken: list[Group], kept: list[Group], feed: Feed, start: float
    ) -> None:
        step = self.state.step + 1
        row = self._rollout_metrics(step, taken, kept)
        self._mid_update = True
        async with self.engines.trainer_turn():
            await self.algorithm.prepare(experience)
            with experience.timed("update"):
                await update(step, experience, self.algorithm, self.demonstrations, self.config)
            await self.guards.measure_gap(experience)
        self.overlap.note_update(experience)
        await self._mark_as_taken(step, taken, kept)
        self._advance(step, feed, experience, row)
        self._mid_update = False
        with experience.timed("weights"):
            await self.engines.update_weights(await self.learner.weights(), step)
        self.state.metrics |= experience.metrics | {"step_seconds": time.perf_counter() - start}

    async def restore(self) -> None:
        """Go back to the last whole checkpoint, if there is one."""
        await self.evaluator.discard_episodes()
        self.state = await self.checkpoints.rewind(self.config.steps)
        if self.state.step:
            async with self.engines.trainer_turn():
                await self.learner.load(self.checkpoints.folder.checkpoint(self.state.step))
            await self.engines.update_weights(await self.learner.weights(), self.state.step)

    async def run(self, feed: Feed) -> None:
        """Train up to `steps`. However that ends, the last finished step is logged and saved."""
        try:
            await self._train(feed)
        except asyncio.CancelledError:
            await self._stop(feed)
            raise
        except Exception:
            with contextlib.suppress(AgentRLError):  # the first error is the one to show
                await self._stop(feed)
            raise

    async def _stop(self, feed: Feed) -> None:
        await feed.aclose()
        self._log()
        await self.checkpoints.wait()
        if not self._mid_update:  # the weights would be those of no step
            await self.checkpoints.save(self.state)

    async def _take_groups(
        self, feed: Feed, experience: Experience, replayed: list[Group], offer: Offer
    ) -> tuple[list[Group], list[Group]]:
        """The groups taken, and those of them to train on. If refills run out, the step is smaller."""
        taken: list[Group] = []
        kept: list[Group] = []

        @cached(cache={}, key=id)  # A recipe's keep_group might answer otherwise the second time.
        def keeps(group: Group) -> bool:
            return bool(group.rewards) and self.algorithm.keeps(group)

        for refill in range(self.algorithm.config.refill_rounds + 1):
            missing = self.config.groups_per_step - len(kept)
            if missing <= 0:
                break
            if refill:
                feed.open(missing)
            with experience.timed("rollout"):
                groups = await feed.take(missing, lambda ended: offer(chain(replayed, kept, filter(keeps, ended))))
            taken += groups
            kept.extend(filter(keeps, groups))
        return taken, kept

    def _rollout_metrics(self, step: int, taken: list[Group], kept: list[Group]) -> dict[str, Any]:
        row = {"step": step} | summarize(taken) | {"trained_groups": len(kept)}
        if (informative := self.guards.count_informative(taken)) is not None:
            row["informative_groups"] = informative
        versions = [group.episodes[key]["version"] for group in kept for key in group.rewards]
        oldest = min((version for version in versions if version is not None), default=step)
        return row | {"lag": max(0, step - 1 - oldest), "seconds/reward": sum(group.reward_seconds for group in taken)}

    def _new_experience(self) -> Experience:
        kl_coef = self.algorithm.next_kl_coef(self.state.kl_coef or self.algorithm.config.kl_coef, self.state.kl)
        updates = self.config.epochs * self.config.updates_per_step
        return Experience([], self.episodes, self.learner, kl_coef=kl_coef, updates=updates)

    async def _replayed_groups(self, experience: Experience) -> list[Group]:
        if not self.replay.config.replay_steps:
            return []
        replayed, metrics = self.replay.choose(await stored_summaries(self.episodes), self.state.step + 1)
        experience.metrics |= metrics
        return replayed

    async def _mark_as_taken(self, step: int, taken: list[Group], kept: list[Group]) -> None:
        trained = dict.fromkeys([key for group in kept for key in group.rewards], step)
        # The reward and the outcome are stored again, since they are final only when the group is complete.
        marks = {
            key: {"taken": step, "step": trained.get(key), "taken_with": next(iter(group.episodes))}
            | {"reward": group.episodes[key]["reward"], "outcome": outcome.value}
            for group in taken
            for key, outcome in group.outcomes.items()
        }
        await self.episodes.tag(marks, marks.values())
        self._sample = next((episode.trajectory for episode in await self.episodes.get(list(trained)[:1])), None)
        await self.episodes.spill(marks)  # only a resumed run or a replay reads them again

    def _advance(self, step: int, feed: Feed, experience: Experience, row: dict[str, Any]) -> None:
        rests = feed.task_rests
        if self.algorithm.config.max_task_rest:
            row = row | {"settled_tasks": len(rests)}
        self.state = replace(
            self.state,
            step=step,
            cursor=feed.cursor,
            overtaken=feed.overtaken,
            task_rests=rests,
            kl_coef=experience.kl_coef,
            kl=experience.metrics.get("kl"),
            evaluated=False,
            metrics=row | experience.metrics,
        )

    async def _evaluate_and_log(self) -> None:
        if self.evaluator.is_due(self.state.step, self.config.steps) and not self.state.evaluated:
            self.state.add_evaluation(await self.evaluator.run(self.state))
        self._log()

    def _log(self) -> None:
        if self.state.step != self._logged_step and (self.state.step or self.state.evaluated):
            self._logged_step = self.state.step
            self.checkpoints.folder.metrics.append([self.state.metrics])
            self.report(self.state.metrics, self._sample)
