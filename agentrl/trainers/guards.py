"""Checks after each step: that there is something to learn, and that the engine holds the trainer's weights."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from agentrl.engines.protocol import Engine
from agentrl.errors import AgentRLError, EngineError
from agentrl.rollouts.group import Group, Rollouts
from agentrl.rollouts.signal import likely_cause
from agentrl.trainers.agreement import Gap, gap_limit, sample_afresh
from agentrl.trainers.stages import Stages
from agentrl.trainers.stored_batch import sampler_logprobs
from agentrl.trainers.torch.offload import trainer_turn

logger = logging.getLogger(__name__)

FIRST_SIGNAL_WARNING = 3
"""After this many steps in a row with nothing to learn. It is repeated after ten times as many."""
PROBED_EPISODES = 8


@dataclass(kw_only=True)
class Guards:
    stages: Stages
    rollouts: Rollouts
    engine: Engine
    _quiet_steps: int = field(default=0, init=False)
    _warn_after: int = field(default=FIRST_SIGNAL_WARNING, init=False)

    async def after_step(self, row: Mapping[str, Any], groups: Sequence[Group]) -> None:
        """Call this once the step's weights are live."""
        self._check_signal(row, groups)
        # A step's own gap also holds staleness, so it can only raise the suspicion.
        if (row["logprob_gap"] or 0.0) > gap_limit(self.stages.settings.dtype):
            await self._check_weights(row["step"], groups)

    def _check_signal(self, row: Mapping[str, Any], groups: Sequence[Group]) -> None:
        if row.get("informative_groups") != 0:
            self._quiet_steps, self._warn_after = 0, FIRST_SIGNAL_WARNING
            return
        self._quiet_steps += 1
        settings = self.stages.settings
        if self._quiet_steps in (self._warn_after, settings.steps):
            self._warn_after *= 10
            logger.warning(
                "no signal for %d steps: no group's rewards differ, so there is nothing to learn. Likely cause: %s",
                self._quiet_steps,
                likely_cause(groups, settings.pass_reward),
            )

    async def _check_weights(self, step: int, groups: Sequence[Group]) -> None:
        stages = self.stages
        keys = [key for group in groups for key in group.rewards]
        spread = keys[:: max(1, len(keys) // PROBED_EPISODES)]
        first_segments = [segments[0] for segments in await stages.episodes.segments(spread)]
        try:
            fresh = await sample_afresh(self.engine, first_segments)
        except EngineError:  # the episodes will report an outage, and the next step asks again
            return
        if not fresh:
            return
        async with trainer_turn(self.rollouts):
            gap = Gap.between(sampler_logprobs(fresh), await stages.compute.run(stages.backend.logprobs, fresh))
        if gap.exceeds(gap_limit(stages.settings.dtype)):
            raise AgentRLError(
                f"step {step}: the engine does not hold the trainer's weights: on fresh samples their logprobs differ "
                f"by {gap.mean:.3f}. With vLLM, try --weight-transfer disk; otherwise try --dtype float32"
            )
