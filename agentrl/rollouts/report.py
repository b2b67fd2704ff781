"""Metrics from the tags of finished groups."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from agentrl.errors import AgentRLError
from agentrl.rollouts.group import Group

Z_95 = 1.96


def summarize(groups: Iterable[Group]) -> dict[str, Any]:
    """The metrics of some groups. `reward` is None if no episode has one."""
    totals = Counter(dict.fromkeys(["episodes", "failed_episodes", "skipped_tasks", "tokens", "sampled_tokens"], 0))
    per_episode = Counter(tool_errors=0)
    rewards, sources = defaultdict(list), defaultdict(list)
    for group in groups:
        totals["skipped_tasks"] += group.skipped is not None
        errors = sum(bool(tags.get("error")) for tags in group.episodes.values())
        totals["failed_episodes"] += len(group.episodes) - len(group.rewards) if group.rewards else errors
        for tags in group.episodes.values():
            totals.update(episodes=1, tokens=tags["tokens"], sampled_tokens=tags["sampled_tokens"])
            per_episode.update(tags["counters"] | {"turns": tags["turns"], f"stop/{tags['stop_reason']}": 1})
            for name, value in tags.get("rewards", {}).items():
                rewards[f"reward/{name}"].append(value)
            if tags.get("reward") is not None:
                rewards["reward"].append(tags["reward"])
                sources[f"source/{tags['source']}/reward"].append(tags["reward"])
    means = {name: statistics.fmean(values) for name, values in (rewards | sources).items()}
    return (
        {"reward": None}
        | {name: count / max(totals["episodes"], 1) for name, count in per_episode.items()}
        | totals
        | means
    )


def held_out_summary(groups: Sequence[Group], pass_reward: float) -> dict[str, Any]:
    """With pass@k, and a 95% interval for the reward. Tasks are the independent draws; their episodes are not."""
    tasks = [list(group.rewards.values()) for group in groups if group.rewards]
    if not tasks:
        raise AgentRLError(f"no episode of the evaluation has a reward: {groups[-1].problem}")
    means, most = [statistics.fmean(rewards) for rewards in tasks], max(map(len, tasks))
    metrics = summarize(groups) | {"reward": statistics.fmean(means)}
    metrics["reward_low"], metrics["reward_high"] = confidence_interval(means)
    for k in sorted({most, *(2**power for power in range(most.bit_length()))}):
        chances = [pass_at(k, len(r), sum(reward >= pass_reward for reward in r)) for r in tasks if len(r) >= k]
        metrics[f"pass@{k}"] = statistics.fmean(chances)
    return metrics


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a pass."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def confidence_interval(values: Sequence[float]) -> tuple[float | None, float | None]:
    """Wilson's for values from 0 to 1, since the normal interval shrinks to nothing when every task passes."""
    mean, count = statistics.fmean(values), len(values)
    if 0 <= min(values) <= max(values) <= 1:
        pull = Z_95**2 / count
        centre, radius = mean + pull / 2, math.sqrt(pull * mean * (1 - mean) + pull**2 / 4)
        return max(0.0, (centre - radius) / (1 + pull)), min(1.0, (centre + radius) / (1 + pull))
    if count < 2:
        return None, None
    radius = Z_95 * statistics.stdev(values) / math.sqrt(count)
    return mean - radius, mean + radius
