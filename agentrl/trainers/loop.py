"""The one training loop. With `max_lag=0` it is synchronous."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from agentrl.concurrency import uninterrupted
from agentrl.errors import AgentRLError, ConfigError
from agentrl.rollouts.group import Group, Rollouts
from agentrl.rollouts.report import summarize
from agentrl.rollouts.signal import count_informative
from agentrl.runs.folder import Progress, RunFolder
from agentrl.settings import RL
from agentrl.store.recall import recall
from agentrl.trainers.guards import Guards
from agentrl.trainers.stages import Stages
from agentrl.trainers.torch.offload import trainer_turn
from agentrl.trajectory import Trajectory

logger = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 900
"""Slow steps are checkpointed sooner than `checkpoint_every` says."""
EVALUATED = "eval_seconds"
"""A key of every row whose step was evaluated."""


class Feed(Protocol):
    """Where scored groups come from."""

    cursor: int
    """What a feed needs to go on after the groups that `take` has returned."""

    def open(self, slots: int) -> None:
        """Allow this many more groups to be sampled."""
        ...

    async def take(self, count: int) -> list[Group]:
        """`count` groups that have rewards, and any that were passed over on the way."""
        ...

    async def aclose(self) -> None: ...


class NoFeed:
    """`sft` samples nothing."""

    cursor = 0

    def open(self, slots: int) -> None:
        """There is nothing to launch."""

    async def take(self, count: int) -> list[Group]:
        return []

    async def aclose(self) -> None:
        """There is nothing to stop."""


@dataclass(kw_only=True)
class Trainer:
    stages: Stages
    rollouts: Rollouts
    folder: RunFolder
    guards: Guards
    evaluate: Callable[[int], Awaitable[dict[str, Any]]] | None
    report: Callable[[dict[str, Any], Trajectory | None], None]
    progress: Progress = field(default_factory=Progress)
    _saved: tuple[int, float] = (0, 0.0)
    """The step and time of the last checkpoint."""
    _mid_update: bool = False

    async def restore(self) -> None:
        """Go back to the last whole checkpoint. Later steps are trained again, on the episodes that they stored."""
        stages = self.stages
        self.progress = self.folder.progress()
        step, row = self.progress.step, self.progress.metrics
        self._saved = step, time.monotonic()
        await stages.compute.run(self.folder.check_outputs, stages.settings.steps)
        written = {each["step"]: each for each in self.folder.metrics.rows()}
        await self._recover_episodes(written)
        if step:
            async with trainer_turn(self.rollouts):
                await stages.compute.run(stages.backend.load, self.folder.checkpoint(step))
            await self._publish_weights()
        # Only an evaluation can be newer than the checkpoint. What steers training must come from the checkpoint.
        row.update({name: value for name, value in written.get(step, {}).items() if name.startswith("eval_")})
        self.folder.metrics.rewind(step)
        self.folder.completions.rewind(step + (EVALUATED in row))
        await self._archive()
        undone = [key for key, tags in (await stages.episodes.tags()).items() if (tags.get("taken") or 0) > step]
        await stages.episodes.tag(undone, [{"step": None, "taken": None}] * len(undone))

    async def _recover_episodes(self, written: dict[int, dict[str, Any]]) -> None:
        """Read back the episodes that were archived under a checkpoint that is lost. `written` has the metrics."""
        step, settings, folder = self.progress.step, self.stages.settings, self.folder
        after = max(0, step - settings.replay_steps)
        needed = Counter({at: row.get("episodes", 0) for at, row in written.items() if at > after})
        lost_step = max([*await self._absent(needed), *folder.damaged], default=0)
        # The start serves as the checkpoint before the first. From further on, it would cost the run and the memory.
        if not step and lost_step > settings.checkpoint_every:
            cause = "; ".join(folder.damaged.values()) or f"{folder.checkpoint(lost_step)} is missing"
            raise ConfigError(
                f"{cause}. No whole checkpoint is left of a run that had trained {lost_step} steps. "
                "Put one back, or choose another folder"
            )
        if (reached := max([lost_step, *written])) > step:
            logger.warning(
                "the run had reached step %d, and goes back to step %d, as it has no later whole checkpoint",
                reached,
                step,
            )
        if lost_step:
            await recall(self.stages.episodes.store, folder.store, after)
            if absent := await self._absent(needed):
                logger.warning(
                    "%s has lost %d episodes of steps %d to %d, so the run may not repeat those steps exactly",
                    folder.store,
                    absent.total(),
                    min(absent),
                    max(absent),
                )

    async def _absent(self, needed: Counter[int]) -> Counter[int]:
        """How many of the episodes that each step took are not live in the store."""
        stored = await self.stages.episodes.tags()
        return needed - Counter(tags.get("taken") or 0 for tags in stored.values())

    async def run(self, feed: Feed) -> None:
        settings = self.stages.settings
        try:
            await self._conclude(None)
            feed.open(min(settings.max_lag + 1, settings.steps - self.progress.step) * settings.groups_per_step)
            while self.progress.step < settings.steps:
                start = time.perf_counter()
                taken, kept = await self._gather(feed)
                await self._conclude(self._learn(taken, kept, feed.cursor, start))
                await self.guards.after_step(self.progress.metrics, taken)
                step, saved_at = self.progress.step, self._saved[1]
                if step + settings.max_lag < settings.steps:
                    feed.open(settings.groups_per_step)
                if step % settings.checkpoint_every == 0 or time.monotonic() - saved_at > CHECKPOINT_SECONDS:
                    await uninterrupted(self._checkpoint())
        except Exception:
            await feed.aclose()
            with contextlib.suppress(AgentRLError):  # the first error is the one to show
                await self._checkpoint()
            raise
        except asyncio.CancelledError:
            await feed.aclose()
            await self._checkpoint()
            raise
        await uninterrupted(self._checkpoint())

    async def _gather(self, feed: Feed) -> tuple[list[Group], list[Group]]:
        """The groups taken, and those of them to train on. If refills run out, the step is smaller."""
        settings, keep = self.stages.settings, self.stages.algorithm.keep_group
        taken: list[Group] = []
        kept: list[Group] = []
        for refill in range(settings.refill_rounds + 1):
            missing = settings.groups_per_step - len(kept)
            if refill:
                feed.open(missing)
            groups = await feed.take(missing)
            taken += groups
            kept += [g for g in groups if g.rewards and (keep is None or keep(list(g.rewards.values())))]
            if keep is None or len(kept) >= settings.groups_per_step:
                break
        return taken, kept

    async def _learn(self, groups: list[Group], kept: list[Group], cursor: int, start: float) -> Trajectory | None:
        """Returns one of the step's episodes, to show."""
        step, episodes = self.progress.step + 1, self.stages.episodes
        row = {"step": step} | summarize(groups) | {"seconds/rollout": time.perf_counter() - start}
        row |= {"seconds/reward": sum(group.reward_seconds for group in groups), "trained_groups": len(kept)}
        if (settings := self.stages.settings).algorithm in RL:
            row["informative_groups"] = count_informative(groups, compares_episodes=settings.compares_episodes)
        trained = {key: group.episodes[key] for group in kept for key in group.rewards}
        versions = [tags["version"] for tags in trained.values() if tags["version"] is not None]
        row["lag"] = max(0, step - 1 - min(versions, default=step))
        self._mid_update = True
        async with trainer_turn(self.rollouts):
            row |= await self.stages.run(kept, self.progress.metrics)
        # A server's groups get their final rewards only once they are complete.
        taken = {key: tags["reward"] for group in groups for key, tags in group.episodes.items()}
        marks = [{"taken": step, "step": step if key in trained else None, "reward": taken[key]} for key in taken]
        await episodes.tag(taken, marks)
        self.progress, self._mid_update = Progress(step=step, cursor=cursor, metrics=row), False
        updated = time.perf_counter()
        await self._publish_weights()
        row |= {"seconds/weights": time.perf_counter() - updated, "step_seconds": time.perf_counter() - start}
        return next((episode.trajectory for episode in await episodes.get(list(trained)[:1])), None)

    async def _conclude(self, learning: Awaitable[Trajectory | None] | None) -> None:
        """Finish a step, evaluate if that is due, and write the step's row even if the evaluation is interrupted."""
        settings, before, sample = self.stages.settings, self.progress, None
        try:
            if learning:
                sample = await uninterrupted(learning)
            step, row = self.progress.step, self.progress.metrics
            due = step in (0, settings.steps) or (settings.eval_every and step % settings.eval_every == 0)
            if self.evaluate and due and EVALUATED not in row:
                row |= {f"eval_{name}": value for name, value in (await self.evaluate(step)).items()}
        finally:
            if (self.progress is not before or not learning) and len(self.progress.metrics) > 1:
                self.folder.metrics.append([self.progress.metrics])
                self.report(self.progress.metrics, sample)

    async def _publish_weights(self) -> None:
        weights = await self.stages.compute.run(self.stages.backend.weights)
        await self.rollouts.update_weights(weights, self.progress.step)

    async def _checkpoint(self) -> None:
        if self._mid_update or self.progress.step == self._saved[0]:
            return
        stages = self.stages
        await stages.episodes.store.sync()
        keep = stages.settings.keep_checkpoints
        await stages.compute.run(self.folder.save_checkpoint, self.progress, stages.backend.save, keep)
        self._saved = self.progress.step, time.monotonic()
        await self._archive()

    async def _archive(self) -> None:
        """Episodes leave memory once a checkpoint covers their step. Until then resuming, or replay, needs them."""
        stored = await self.stages.episodes.tags()
        last = self._saved[0] - self.stages.settings.replay_steps
        covered = [key for key, tags in stored.items() if 0 < (tags.get("taken") or 0) <= last]
        await self.stages.episodes.archive(covered)
