"""Checks after each step: that there is something to learn, and that the engine holds the trainer's weights."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from agentrl.concurrency import gather_or_cancel
from agentrl.engines.pool import EnginePool
from agentrl.engines.protocol import Request
from agentrl.errors import AgentRLError, EngineError
from agentrl.rollouts.group import Group
from agentrl.rollouts.signal import count_informative, likely_cause
from agentrl.sampling import Sampling
from agentrl.store import Episodes
from agentrl.trainers.algorithm import Algorithm
from agentrl.trainers.experience import Experience
from agentrl.trainers.learner import Learner
from agentrl.trainers.stored_batch import StoredBatch, episode_rows, sampler_logprobs
from agentrl.trajectory import Segment

logger = logging.getLogger(__name__)

FIRST_SIGNAL_WARNING = 3
"""After this many steps in a row with nothing to learn. It is repeated after ten times as many."""
PROBED_EPISODES = 8
PROBE_PROMPT_TOKENS = 1024
PROBE_REPLY_TOKENS = 32


def gap_limit(dtype: str) -> float:
    """The largest mean gap that rounding explains. In bfloat16 it gives 0.02 to 0.05, and more on single replies."""
    return 0.05 if dtype == "float32" else 0.1


@dataclass(frozen=True)
class Gap:
    """The absolute difference between the sampler's logprobs and the trainer's, over some tokens."""

    mean: float
    standard_error: float

    @classmethod
    async def measure(cls, learner: Learner, segments: Sequence[Segment]) -> Self:
        gaps = (await learner.logprobs(StoredBatch.of(segments)) - sampler_logprobs(segments)).abs()
        return cls(gaps.mean().item(), gaps.std(correction=0).item() / math.sqrt(len(gaps)))

    def exceeds(self, limit: float) -> bool:
        """Whether it is above the limit by more than the luck of a few tokens explains."""
        return not self.mean - 2 * self.standard_error <= limit


@dataclass
class Guards:
    algorithm: Algorithm
    engines: EnginePool
    learner: Learner
    episodes: Episodes
    gap_limit: float
    pass_reward: float
    last_step: int
    _quiet_steps: int = field(default=0, init=False)
    _warn_after: int = field(default=FIRST_SIGNAL_WARNING, init=False)

    def count_informative(self, groups: Sequence[Group]) -> int | None:
        """How many groups have something to learn from. None if the algorithm does not learn from rewards."""
        if not self.algorithm.learns_from_rewards:
            return None
        return count_informative(groups, compares_episodes=self.algorithm.compares_episodes)

    async def measure_gap(self, experience: Experience) -> None:
        """Give a step that had nothing to learn a `logprob_gap` too, from one of its episodes."""
        if "logprob_gap" not in experience.metrics:
            keys = [row.key for row in episode_rows([*experience.accumulated, *experience.groups]) if row.tokens]
            gaps = [await Gap.measure(self.learner, segments) for segments in await self.episodes.segments(keys[:1])]
            experience.metrics["logprob_gap"] = gaps[0].mean if gaps else None

    async def after_step(self, step: int, groups: Sequence[Group], gap: float | None) -> None:
        """Call this once the step's weights are live."""
        self._check_signal(groups)
        if (gap or 0.0) > self.gap_limit:  # a step's own gap also holds staleness, so it only raises the suspicion
            await self._check_weights(step, groups)

    def _check_signal(self, groups: Sequence[Group]) -> None:
        if self.count_informative(groups) != 0:
            self._quiet_steps = 0
            self._warn_after = FIRST_SIGNAL_WARNING
            return
        self._quiet_steps += 1
        if self._quiet_steps in (self._warn_after, self.last_step):
            self._warn_after *= 10
            logger.warning(
                "no signal for %d steps: no group's rewards differ, so there is nothing to learn. Likely cause: %s",
                self._quiet_steps,
                likely_cause(groups, self.pass_reward),
            )

    async def _check_weights(self, step: int, groups: Sequence[Group]) -> None:
        """Compare on fresh samples. vLLM ignores weights whose names it does not know, until then unnoticed."""
        keys = [row.key for row in episode_rows(groups) if row.tokens]
        firsts = [each[0] for each in await self.episodes.segments(keys[:: max(1, len(keys) // PROBED_EPISODES)])]
        usable = [each for each in firsts if 1 in each.mask and all(placed.start for placed in each.images)]
        try:
            fresh = await gather_or_cancel(self._sample_afresh(segment, seed) for seed, segment in enumerate(usable))
        except EngineError:  # the episodes will report an outage, and the next step asks again
            return
        if not fresh:
            return
        async with self.engines.trainer_turn():
            gap = await Gap.measure(self.learner, fresh)
        if gap.exceeds(self.gap_limit):
            raise AgentRLError(
                f"step {step}: the engine does not hold the trainer's weights: on fresh samples their logprobs differ "
                f"by {gap.mean:.3f}. With vLLM, try --weight-transfer disk; otherwise try --dtype float32"
            )

    async def _sample_afresh(self, segment: Segment, seed: int) -> Segment:
        """A short reply to the text that a segment begins with. It is no longer than the segment, and so it fits."""
        end = min(segment.mask.index(1), PROBE_PROMPT_TOKENS, *(placed.start for placed in segment.images))
        sampling = Sampling(max_new_tokens=min(PROBE_REPLY_TOKENS, len(segment.ids) - end), seed=seed)
        generation = await self.engines.engine.generate(Request(prompt=segment.ids[:end], sampling=sampling))
        return Segment().add_given(segment.ids[:end]).add_sampled(generation.tokens)
