"""Training again on the groups of recent steps, which are still in the store."""

import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agentrl.errors import ConfigError
from agentrl.rollouts.group import Group, Tags
from agentrl.sampling import derive_seed
from agentrl.settings import Settings
from agentrl.trainers.advantages import differ

ReplaySampler = Callable[[list[Group], int, random.Random], tuple[Sequence[Group], Mapping[str, float]]]
"""From the candidates, oldest first, and how many are wanted, to the chosen groups and metrics to log."""


def informative(candidates: list[Group], count: int, rng: random.Random) -> tuple[list[Group], dict[str, float]]:
    """At random, taking groups whose rewards differ before any others."""
    shuffled = rng.sample(candidates, len(candidates))
    return sorted(shuffled, key=lambda group: not differ(list(group.rewards.values())))[:count], {}


def replayed(
    stored: Mapping[str, Tags], step: int, settings: Settings, sampler: ReplaySampler
) -> tuple[list[Group], dict[str, Any]]:
    first = max(1, step - settings.replay_steps)
    recent = sorted((tags["step"], key) for key, tags in stored.items() if first <= (tags.get("step") or 0) < step)
    groups: dict[tuple[int, str], dict[str, Tags]] = defaultdict(dict)
    for trained_at, key in recent:  # a server's client may use a group's name again, for another task
        groups[trained_at, stored[key]["group"]][key] = stored[key]
    candidates = [Group(episodes=episodes) for episodes in groups.values()]
    if step < settings.replay_start or not candidates:
        return [], {}
    count = settings.replay_groups or settings.groups_per_step
    chosen, metrics = sampler(candidates, count, random.Random(derive_seed(settings.seed, "replay", step)))
    keys = [key for group in chosen for key in group.episodes]
    if len(set(keys)) < len(keys):
        raise ConfigError("the replay sampler chose a group twice")
    own = {"groups": len(chosen), "age": max((step - stored[key]["step"] for key in keys), default=0)}
    return list(chosen), {f"replay/{name}": float(value) for name, value in (own | dict(metrics)).items()}
