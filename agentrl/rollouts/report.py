"""Metrics from the tags of finished groups."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from agentrl.errors import AgentRLError
from agentrl.rollouts.group import Group, lowest_finished, stored_outcome
from agentrl.rollouts.outcomes import Outcome

Z_95 = 1.96
COUNTS = ("episodes", "failed_episodes", "left_out_episodes", "skipped_tasks", "tokens", "sampled_tokens")


def summarize(groups: Sequence[Group]) -> dict[str, Any]:
    """The metrics of some groups. `reward` is None if no episode has one."""
    totals = Counter(dict.fromkeys(COUNTS, 0))
    per_episode = Counter(tool_errors=0)
    for group in groups:
        outcomes = Counter(group.outcomes.values())
        totals["skipped_tasks"] += group.skipped is not None
        totals["failed_episodes"] += outcomes[Outcome.FAILED] + outcomes[Outcome.LEFT_OUT]
        totals["left_out_episodes"] += outcomes[Outcome.LEFT_OUT]
        for tags in group.episodes.values():
            totals.update(episodes=1, tokens=tags["tokens"], sampled_tokens=tags["sampled_tokens"])
            per_episode.update(tags["counters"] | {"turns": tags["turns"], f"stop/{tags['stop_reason']}": 1})
    means = {name: count / max(totals["episodes"], 1) for name, count in per_episode.items()}
    return {"reward": None} | means | totals | _mean_rewards(groups)


def _mean_rewards(groups: Sequence[Group]) -> dict[str, float]:
    """In all, by source and by reward function. A function that a failure kept from scoring counts as 0."""
    counted = [group.episodes[key] for group in groups for key in group.rewards]
    functions = defaultdict[str, set[str]](set)
    for tags in counted:
        functions[tags["source"]].update(tags.get("rewards", {}))
    values = defaultdict(list)
    for tags in counted:
        values["reward"].append(tags["reward"])
        values[f"source/{tags['source']}/reward"].append(tags["reward"])
        for name in sorted(functions[tags["source"]]):
            values[f"reward/{name}"].append(tags.get("rewards", {}).get(name, 0.0))
    return {name: statistics.fmean(each) for name, each in values.items()}


def held_out_summary(groups: Sequence[Group], pass_reward: float, lowest: float | None = None) -> dict[str, Any]:
    """The metrics of an evaluation, with pass@k and a 95% interval for the reward.

    A task often has one episode here, so a failure is ranked against the finished episodes of every task, and against
    `lowest`, from earlier evaluations. A task that cannot start counts as failed. Only outages leave gaps.
    """
    lowest = min((each for each in (lowest, lowest_finished(groups)) if each is not None), default=None)
    groups = [group.counted(lowest) for group in groups]
    means, passes = [], []
    for group in groups:
        if group.rewards:
            means.append(statistics.fmean(group.rewards.values()))
            passes.append([_passed(group, key, pass_reward) for key in group.rewards])
        elif group.skipped:
            means.append(min(0.0, lowest or 0.0))
            passes.append([False])
    metrics = summarize(groups) | {"tasks": len(groups), "left_out_tasks": len(groups) - len(means)}
    if not any(group.rewards for group in groups):
        return metrics
    metrics["reward"], metrics["lowest_reward"] = statistics.fmean(means), lowest
    # Tasks are the independent draws; their episodes are not. A task that was left out could have gone either way.
    gaps = metrics["left_out_tasks"]
    metrics["reward_low"], _ = confidence_interval(means + [min(0.0, *means)] * gaps)
    _, metrics["reward_high"] = confidence_interval(means + [max(pass_reward, *means)] * gaps)
    samples = max(len(group.episodes) for group in groups)
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        metrics[f"pass@{k}"] = statistics.fmean(pass_at(min(k, len(each)), len(each), sum(each)) for each in passes)
    return metrics


def require_a_result(groups: Sequence[Group]) -> None:
    """Raise if every episode ended in an error. A figure would then say nothing about the model."""
    if not any(group.has_run for group in groups):
        last = next((group for group in reversed(groups) if group.traceback), groups[-1])
        raise AgentRLError(f"no episode finished. The last error: {last.explanation}")


def _passed(group: Group, key: str, pass_reward: float) -> bool:
    return group.episodes[key]["reward"] >= pass_reward and stored_outcome(group.episodes[key]) != Outcome.FAILED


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
