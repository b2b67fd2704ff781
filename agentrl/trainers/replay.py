"""Training again on the groups of recent steps, which are still in the store."""

import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from agentrl.errors import ConfigError
from agentrl.rollouts.group import Group
from agentrl.rollouts.summary import Summary
from agentrl.sampling import derive_seed
from agentrl.trainers.config import LoopConfig, ReplayConfig

ReplaySampler = Callable[[list[Group], int, random.Random], tuple[Sequence[Group], Mapping[str, float]]]
"""From the candidates, oldest first, and how many are wanted, to the chosen groups and metrics to log."""


def informative(candidates: list[Group], count: int, rng: random.Random) -> tuple[list[Group], dict[str, float]]:
    """Choose at random, taking groups whose rewards differ before any others."""
    shuffled = rng.sample(candidates, len(candidates))
    return sorted(shuffled, key=lambda group: not group.rewards_differ)[:count], {}


@dataclass(frozen=True)
class Replay:
    config: ReplayConfig
    loop: LoopConfig
    sampler: ReplaySampler = informative

    def choose(self, stored: Mapping[str, Summary], step: int) -> tuple[list[Group], dict[str, float]]:
        """The groups that this step trains on again, and metrics."""
        trained_at = {key: summary.get("step") or 0 for key, summary in stored.items()}
        first = max(1, step - self.config.replay_steps)
        groups: dict[tuple[int, str], dict[str, Summary]] = defaultdict(dict)
        for at, key in sorted((at, key) for key, at in trained_at.items() if first <= at < step):
            groups[at, stored[key]["group"]][key] = stored[key]  # a server's client may use a group's name again
        if step < self.config.replay_start or not groups:
            return [], {}
        candidates = [Group(episodes=episodes) for episodes in groups.values()]
        count = self.config.replay_groups or self.loop.groups_per_step
        chosen, metrics = self.sampler(candidates, count, random.Random(derive_seed(self.loop.seed, "replay", step)))
        keys = [key for group in chosen for key in group.episodes]
        if len(set(keys)) < len(keys):
            raise ConfigError("the replay sampler chose a group twice")
        own = {"groups": len(chosen), "age": max((step - trained_at[key] for key in keys), default=0)}
        return list(chosen), {f"replay/{name}": float(value) for name, value in (own | dict(metrics)).items()}
