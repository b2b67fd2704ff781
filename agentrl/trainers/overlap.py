"""Running the forward and backward passes of finished groups while a synchronous step still waits for its others.

The weights do not change meanwhile, so nothing is stale. Only the loss's denominator needs the whole step, and
`update` scales the gradient by it at the end.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from agentrl.concurrency import gather_or_cancel
from agentrl.engines.pool import EnginePool
from agentrl.rollouts.group import Group
from agentrl.trainers.algorithm import Algorithm
from agentrl.trainers.config import LoopConfig
from agentrl.trainers.experience import Experience
from agentrl.trainers.update import accumulate

T = TypeVar("T")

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

    async def learn_during(self, wait: Callable[[Offer], Awaitable[T]], experience: Experience) -> T:
        """Learn from the groups that `wait` offers, and return its result. `update` takes those not begun by then.

        An error on either side ends the other at once.
        """
        is_worthwhile = self.enabled is None and self._update_seconds >= WORTH_HIDING_SECONDS
        if not (self.enabled or is_worthwhile):
            return await wait(lambda groups: None)
        offers: asyncio.Queue[list[Group] | None] = asyncio.Queue()

        async def wait_and_end_offers() -> T:
            result = await wait(lambda groups: offers.put_nowait(list(groups)))
            offers.put_nowait(None)
            return result

        work: list[Awaitable[Any]] = [wait_and_end_offers(), self._learn_from(offers, experience)]
        result, _ = await gather_or_cancel(work)
        experience.metrics["overlapped_groups"] = len(experience.accumulated)
        return result

    def note_update(self, experience: Experience) -> None:
        """A step that had nothing to learn does not show how long an update takes."""
        if experience.metrics.get("computed_tokens"):
            self._update_seconds = experience.metrics["seconds/update"]

    async def _learn_from(self, offers: asyncio.Queue[list[Group] | None], experience: Experience) -> None:
        """Only the newest offer counts. Its new groups are one batch, so that they share a tree."""
        while (offered := await offers.get()) is not None:
            if offers.empty() and (groups := experience.not_accumulated(offered)):
                experience.turn_to(groups)
                async with self.engines.trainer_turn():
                    await self.algorithm.prepare(experience)
                    with experience.timed("update"):
                        await accumulate(experience, self.algorithm)
