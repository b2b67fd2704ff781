"""Running the forward and backward passes of finished groups while a synchronous step still waits for its others.

The weights do not change meanwhile, so nothing is stale. Only the loss's denominator needs the whole step, and
`update` scales the gradient by it at the end.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from agentrl.concurrency import cancel_all
from agentrl.engines.pool import EnginePool
from agentrl.rollouts.group import Group
from agentrl.trainers.algorithm import Algorithm
from agentrl.trainers.config import LoopConfig
from agentrl.trainers.experience import Experience
from agentrl.trainers.update import accumulate

Offer = Callable[[Iterable[Group]], None]
"""Takes all the groups so far that the step is sure to train on, and returns at once."""

WORTH_HIDING_SECONDS = 0.25
"""A quicker update stays whole, so that its rounding does not depend on which group finished first."""


def overlap_obstacle(config: LoopConfig, algorithm: type[Algorithm], *, own_backend: bool) -> str | None:
    """Why a step's passes cannot begin before it has all its groups, on any hardware."""
    if config.max_lag:
        return "with max_lag, training already runs beside generation"
    if config.epochs * config.updates_per_step > 1:
        return "it needs one update a step, so epochs and updates_per_step must be 1"
    if not algorithm.judges_groups_alone:
        return "this algorithm works on a whole step at once"
    if own_backend:
        return "a recipe's own backend takes each step as one batch"
    return None


@dataclass
class Overlap:
    algorithm: Algorithm
    engines: EnginePool
    enabled: bool | None
    """None leaves it to the length of the last update."""
    _update_seconds: float = field(default=0.0, init=False)

    @asynccontextmanager
    async def early_passes(self, experience: Experience) -> AsyncIterator[Offer]:
        """Learn from the groups that are offered during the block. At its end, those not begun are left to `update`."""
        is_worthwhile = self.enabled is None and self._update_seconds >= WORTH_HIDING_SECONDS
        if not (self.enabled or is_worthwhile):
            yield lambda groups: None
            return
        passes = _EarlyPasses(experience, self.algorithm, self.engines)
        try:
            yield passes.offer
            await passes.finish()
            experience.metrics["overlapped_groups"] = len(experience.accumulated)
        finally:
            await passes.cancel()

    def note_update(self, experience: Experience) -> None:
        """A step that had nothing to learn does not show how long an update takes."""
        if experience.metrics.get("computed_tokens"):
            self._update_seconds = experience.metrics["seconds/update"]


class _EarlyPasses:
    """Whenever the backend is free, it takes all the groups that wait as one batch, so that they share a tree."""

    def __init__(self, experience: Experience, algorithm: Algorithm, engines: EnginePool) -> None:
        self._experience = experience
        self._algorithm = algorithm
        self._engines = engines
        self._offered: list[Group] = []
        self._working: list[asyncio.Task[None]] = []

    def offer(self, groups: Iterable[Group]) -> None:
        self._offered = list(groups)
        if self._working and self._working[0].done():
            self._working.pop().result()  # an error need not wait for the slowest episode
        if not self._working:
            self._working.append(asyncio.create_task(self._work()))

    async def finish(self) -> None:
        self._offered = []
        await asyncio.gather(*self._working)

    async def cancel(self) -> None:
        await cancel_all(self._working)

    async def _work(self) -> None:
        experience = self._experience
        while groups := experience.not_accumulated(self._offered):
            experience.turn_to(groups)
            async with self._engines.trainer_turn():
                await self._algorithm.prepare(experience)
                with experience.timed("update"):
                    await accumulate(experience, self._algorithm)
