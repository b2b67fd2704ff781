"""One step's groups, while an algorithm works on them. It reads columns from the store by key, and adds its own."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from agentrl.rollouts.group import Group
from agentrl.store import Episodes
from agentrl.trainers.learner import Learner
from agentrl.trainers.stored_batch import StoredBatch, episode_rows


class Experience:
    def __init__(
        self, groups: Sequence[Group], episodes: Episodes, learner: Learner, *, kl_coef: float, updates: int
    ) -> None:
        self.episodes = episodes
        self.learner = learner
        self.kl_coef = kl_coef
        self.accumulated: list[Group] = []
        """The groups that finished early, and whose gradient the backend already holds."""
        self.metrics: dict[str, Any] = {"kl_coef": kl_coef} if kl_coef else {}
        self._updates = updates
        self._totals: defaultdict[str, float] = defaultdict(float)
        self._counts: Counter[str] = Counter()
        self.turn_to(groups)

    def turn_to(self, groups: Sequence[Group]) -> None:
        """Work on those of these groups whose gradient is still missing."""
        self.groups = self.not_accumulated(groups)
        self.lengths = {row.key: row.tokens for row in episode_rows(self.groups) if row.tokens > row.shared}
        """How many tokens each episode that is trained on has sampled, by key."""
        self.columns: list[str] = []
        """The names of the columns so far. The loss gets them all."""

    def not_accumulated(self, groups: Sequence[Group]) -> list[Group]:
        done = set(map(id, self.accumulated))
        return [group for group in groups if id(group) not in done]

    def train_only(self, keys: Iterable[str]) -> None:
        """Spare the other episodes their passes. They still count when the loss is averaged."""
        self.lengths = {key: self.lengths[key] for key in keys}

    def batch(self) -> StoredBatch:
        rows = [row for row in episode_rows(self.groups) if row.key in self.lengths]
        return StoredBatch(rows=rows, episodes=self.episodes)

    async def put(self, name: str, values: Tensor | Sequence[Tensor]) -> None:
        """Add a column with a value for each sampled token: a tensor for each episode, or one for them all."""
        self.columns.append(name)
        if self.lengths:
            each = values.split(list(self.lengths.values())) if isinstance(values, Tensor) else values
            await self.episodes.put_column(self.lengths, name, each)

    async def column(self, name: str) -> list[Tensor]:
        return await self.episodes.column(self.lengths, name)

    async def add_reference_logprobs(self) -> None:
        """Add the starting model's logprobs, if there is a KL penalty."""
        if self.kl_coef:
            with self.timed("ref_logprob"):
                await self.put("ref_logprobs", await self.learner.logprobs(self.batch(), reference=True))

    async def add_old_logprobs(self) -> None:
        """Add the policy's logprobs before this step. If the step has one update, its own forward pass gives them."""
        if self._updates > 1:
            with self.timed("old_logprob"):
                await self.put("old_logprobs", await self.learner.logprobs(self.batch()))

    def add_to_mean(self, name: str, values: Tensor) -> None:
        """Log the mean of a metric over the whole step, though its groups may be prepared a few at a time."""
        self._totals[name] += values.sum().item()
        self._counts[name] += len(values)
        self.metrics[name] = self._totals[name] / self._counts[name] if self._counts[name] else math.nan

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        name = f"seconds/{stage}"
        self.metrics[name] = self.metrics.get(name, 0.0) + time.perf_counter() - start
