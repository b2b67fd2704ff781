"""The one rule for how an episode counts, whether it ran in a worker or for a client of the server.

What the policy can cause counts against it. What it cannot cause is left out, once retries have not helped.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from enum import StrEnum

from agentrl.trajectory import StopReason, Trajectory

UNPLAYED_TURNS = "unplayed_turns"
"""A counter: the turns that an env never got a move for, in an episode that the env did not end."""
COSTLY_STEPS = "costly_steps"
"""A counter: the moves that had a negative reward and did not end the episode."""

FAILURES = (StopReason.ERROR, StopReason.TIMEOUT, StopReason.MAX_TOKENS)


class Outcome(StrEnum):
    FINISHED = "finished"
    """It counts with its own reward."""
    CUT_SHORT = "cut_short"
    """It left an env early, and so avoided the costs of playing on. It ranks no higher than any finished episode."""
    FAILED = "failed"
    """An exception, a timeout or a full context after the first reply. It ranks as if cut short, and at most 0."""
    LEFT_OUT = "left_out"
    """An outage, or a failure before the first reply. It has no reward, and is in no mean and no loss."""


def outcome_of(trajectory: Trajectory, *, outage: bool = False, reward_failed: bool = False) -> Outcome:
    """Classify an episode. `trajectory.reward` is what it has earned so far."""
    if outage or not trajectory.turns:
        return Outcome.LEFT_OUT
    if reward_failed or trajectory.stop_reason in FAILURES:
        return Outcome.FAILED
    # An episode that used all of its turns, some on tools, and gained by it was not stalling, unless steps cost.
    gained = trajectory.stop_reason == StopReason.MAX_TURNS and (trajectory.reward or 0.0) > 0
    return Outcome.CUT_SHORT if trajectory.counters.get(UNPLAYED_TURNS) and not gained else Outcome.FINISHED


def counted_rewards(
    earned: Mapping[str, float | None], outcomes: Mapping[str, Outcome], unplayed: Mapping[str, int]
) -> dict[str, float]:
    """The rewards that count, for some episodes that are compared with each other, by key.

    No episode ranks above one that played more: a finished one, or one that was cut short with fewer `unplayed` turns.
    Applying this to its own result changes nothing, so it can follow each step that reshapes rewards.
    """
    shortfalls = {Outcome.FINISHED: 0, Outcome.FAILED: math.inf}
    levels: defaultdict[float, dict[str, float]] = defaultdict(dict)
    for key, reward in earned.items():
        if outcomes[key] == Outcome.FAILED:
            reward = min(0.0, reward or 0.0)
        if outcomes[key] != Outcome.LEFT_OUT and reward is not None:
            levels[shortfalls.get(outcomes[key], unplayed[key])][key] = reward
    counted: dict[str, float] = {}
    ceiling = math.inf
    for shortfall in sorted(levels):
        counted |= {key: min(reward, ceiling) for key, reward in levels[shortfall].items()}
        ceiling = min(ceiling, *levels[shortfall].values())
    return {key: counted[key] for key in earned if key in counted}
