"""When a run is saved, and how it goes back to its last whole checkpoint."""

import asyncio
import copy
import logging
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from agentrl.concurrency import uninterrupted
from agentrl.errors import ConfigError
from agentrl.rollouts.summary import stored_summaries
from agentrl.runs.config import OutputConfig
from agentrl.runs.folder import RunFolder
from agentrl.runs.state import TrainerState
from agentrl.store import Episodes
from agentrl.store.recall import recall
from agentrl.trainers.learner import Learner

logger = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 900
"""Slow steps are checkpointed sooner than `checkpoint_every` says."""


@dataclass
class Checkpoints:
    folder: RunFolder
    episodes: Episodes
    learner: Learner
    config: OutputConfig
    replay_steps: int
    _saved_step: int = field(default=0, init=False)
    _saved_at: float = field(default_factory=time.monotonic, init=False)
    _writing: asyncio.Task[None] | None = field(default=None, init=False)

    def is_due(self, step: int) -> bool:
        return step % self.config.checkpoint_every == 0 or time.monotonic() - self._saved_at > CHECKPOINT_SECONDS

    async def start(self, state: TrainerState) -> None:
        """Begin a checkpoint. Training may go on as soon as this returns, while the files are written."""
        await self.wait()
        if state.step == self._saved_step:
            return
        await self.episodes.store.sync()
        self._saved_at = time.monotonic()
        begun: Future[None] = Future()
        self._writing = asyncio.create_task(self._write(copy.deepcopy(state), begun))
        await asyncio.wait([self._writing, asyncio.wrap_future(begun)], return_when=asyncio.FIRST_COMPLETED)

    async def save(self, state: TrainerState) -> None:
        await self.start(state)
        await self.wait()

    async def wait(self) -> None:
        """Wait for the checkpoint that is being written, and raise its error."""
        writing = self._writing
        self._writing = None
        if writing:
            await uninterrupted(writing)

    async def raise_failure(self) -> None:
        """Raise the error of a checkpoint that could not be written, without waiting for one."""
        if self._writing and self._writing.done():
            await self.wait()

    async def _write(self, state: TrainerState, begun: Future[None]) -> None:
        def save(draft: Path) -> None:
            finish = self.learner.compute.call(partial(self.learner.start_save, draft))
            begun.set_result(None)
            finish()

        await asyncio.to_thread(self.folder.save_checkpoint, state, save, self.config.keep_checkpoints)
        self._saved_step = state.step
        await self._archive()

    async def rewind(self, steps: int) -> TrainerState:
        """Take the metrics and the store back to the last whole checkpoint, so that later steps are trained again."""
        state = self.folder.state()
        self._saved_step = state.step
        await self.learner.compute.run(self.folder.check_outputs, steps)
        written = {row["step"]: row for row in self.folder.metrics.rows()}
        await self._recover_episodes(written)
        state.add_evaluation(written.get(state.step, {}))  # only an evaluation can be newer than its checkpoint
        self.folder.metrics.rewind(state.step)
        self.folder.completions.rewind(state.step + 1 if state.evaluated else state.step)
        await self._archive()
        undone = [key for key, step in (await self._steps_that_took()).items() if step > state.step]
        await self.episodes.tag(undone, [{"step": None, "taken": None}] * len(undone))
        return state

    async def _recover_episodes(self, written: Mapping[int, Mapping[str, Any]]) -> None:
        """Read back the episodes that were archived under a checkpoint that is lost. `written` has the metrics."""
        step = self._saved_step
        folder = self.folder
        if not folder.had_store and any(row.get("episodes") for row in written.values()):
            logger.warning("%s is missing. The run goes on without the episodes that it held", folder.store)
        after = max(0, step - self.replay_steps)
        needed = Counter({at: row.get("episodes", 0) for at, row in written.items() if at > after})
        lost_step = max([*await self._absent(needed), *folder.damaged], default=0)
        # The start serves as the checkpoint before the first. From further on, it would cost the run and the memory.
        if not step and lost_step > self.config.checkpoint_every:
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
            await recall(self.episodes.store, folder.store, after)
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
        return needed - Counter((await self._steps_that_took()).values())

    async def _archive(self) -> None:
        """Move out of memory the episodes that neither resuming nor replay needs any more."""
        last = self._saved_step - self.replay_steps
        await self.episodes.archive([key for key, step in (await self._steps_that_took()).items() if 0 < step <= last])

    async def _steps_that_took(self) -> dict[str, int]:
        """For each live episode, the step that took it, or 0."""
        return {key: summary.get("taken") or 0 for key, summary in (await stored_summaries(self.episodes)).items()}
