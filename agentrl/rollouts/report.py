"""Metrics from the summaries of finished groups."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from agentrl.errors import AgentRLError
from agentrl.rollouts.group import Group
from agentrl.rollouts.outcomes import Outcome
from agentrl.rollouts.summary import by_episode

Z_95 = 1.96
COUNTS = ("episodes", "failed_episodes", "left_out_episodes", "skipped_tasks", "tokens", "sampled_tokens")


def summarize(groups: Sequence[Group]) -> dict[str, Any]:
    """The metrics of some groups. `reward` is None if no episode has one. An episode's seats add up its counts."""
    totals = Counter(dict.fromkeys(COUNTS, 0))
    per_episode = Counter(tool_errors=0)
    for group in groups:
        totals["skipped_tasks"] += group.skipped is not None
        totals["failed_episodes"] += group.count(Outcome.FAILED, Outcome.LEFT_OUT)
        totals["left_out_episodes"] += group.count(Outcome.LEFT_OUT)
        totals["episodes"] += group.size
        for summary in group.episodes.values():
            totals.update(tokens=summary["tokens"], sampled_tokens=summary["sampled_tokens"])
            if shared := summary.get("shared_tokens"):
                totals.update(sampled_tokens=-shared, shared_tokens=shared)
            per_episode.update(summary["counters"] | {"turns": summary["turns"]})
        for seats in by_episode(group.episodes).values():
            per_episode.update({f"stop/{summary['stop_reason']}": 1 for summary in seats.values()})
    means = {name: count / max(totals["episodes"], 1) for name, count in per_episode.items()}
    return {"reward": None} | means | totals | _mean_rewards(groups)


def _mean_rewards(groups: Sequence[Group]) -> dict[str, float]:
    """In all, by source, role and reward function. A function that a failure kept from scoring counts as 0.

    Branches are left out: their starts were chosen, so they do not show how well the policy does.
    """
    counted = [group.episodes[key] for group in groups for key in group.rewards if "parent" not in group.episodes[key]]
    functions = defaultdict[str, set[str]](set)
    for summary in counted:
        functions[summary["source"]].update(summary.get("rewards", {}))
    values: defaultdict[str, list[Any]] = defaultdict(list)
    for summary in counted:
        values["reward"].append(summary["reward"])
        values[f"source/{summary['source']}/reward"].append(summary["reward"])
        if "role" in summary:
            values[f"role/{summary['role']}/reward"].append(summary["reward"])
        for name in sorted(functions[summary["source"]]):
            values[f"reward/{name}"].append(summary.get("rewards", {}).get(name, 0.0))
    return {name: statistics.fmean(each) for name, each in values.items()}


def ranked_across_tasks(groups: Sequence[Group], lowest: float | None = None) -> tuple[list[Group], float | None]:
    """The groups of an evaluation with the rewards that count, and the lowest reward that any episode has earned.

    A task often has one episode here. So one that did not finish gets no more than that lowest reward, of any task.
    `lowest` is the one from earlier evaluations.
    """
    whole = Group.joined(groups).counted()
    outcomes = whole.outcomes
    earned = [reward for key, reward in whole.rewards.items() if outcomes[key] != Outcome.FAILED]
    lowest = min(earned if lowest is None else [*earned, lowest], default=None)
    ceiling = math.inf if lowest is None else lowest
    rewards = {key: r if outcomes[key] == Outcome.FINISHED else min(r, ceiling) for key, r in whole.rewards.items()}
    return [group.with_rewards(rewards) for group in groups], lowest


def held_out_summary(groups: Sequence[Group], pass_reward: float, lowest: float | None = None) -> dict[str, Any]:
    """The metrics of an evaluation, with pass@k and a 95% interval. A task that cannot start counts as failed."""
    groups, lowest = ranked_across_tasks(groups, lowest)
    outcomes = Group.joined(groups).outcomes
    means, passes, unfinished = [], [], []
    for group in groups:
        if group.rewards:
            finished = [key for key in group.rewards if outcomes[key] == Outcome.FINISHED]
            means.append(statistics.fmean(group.rewards.values()))
            passes += [_passes(seats, outcomes, pass_reward) for seats in group.by_role().values() if seats.rewards]
            unfinished.append(1 - len(finished) / len(group.rewards))
        elif group.skipped:
            means.append(min(0.0, lowest or 0.0))
            passes.append((1, 0))
            unfinished.append(1.0)
    metrics = summarize(groups) | {"tasks": len(groups), "left_out_tasks": len(groups) - len(means)}
    if not any(group.rewards for group in groups):
        return metrics
    metrics |= {"reward": statistics.fmean(means), "lowest_reward": lowest, "unfinished": statistics.fmean(unfinished)}
    # Tasks are the independent draws; their episodes are not. A task that was left out could have gone either way.
    gaps = metrics["left_out_tasks"]
    metrics["reward_low"], _ = confidence_interval(means + [min(0.0, *means)] * gaps)
    _, metrics["reward_high"] = confidence_interval(means + [max(pass_reward, *means)] * gaps)
    samples = max(group.size for group in groups)
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        metrics[f"pass@{k}"] = statistics.fmean(pass_at(min(k, count), count, passed) for count, passed in passes)
    return metrics


def _passes(seats: Group, outcomes: Mapping[str, Outcome], pass_reward: float) -> tuple[int, int]:
    """How many samples one role has of a task, and how many of them pass."""
    rewards = seats.rewards
    return len(rewards), sum(outcomes[key] == Outcome.FINISHED and rewards[key] >= pass_reward for key in rewards)


def require_a_result(groups: Sequence[Group]) -> None:
    """Raise if every episode ended in an error. A figure would then say nothing about the model."""
    if not any(group.has_run for group in groups):
        last = next((group for group in reversed(groups) if group.traceback), groups[-1])
        raise AgentRLError(f"no episode finished. The last error: {last.explanation}")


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
