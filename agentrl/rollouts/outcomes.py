"""The one rule for how an episode counts, whether it ran in a worker or for a client of the server.

What the policy can cause counts against it. What it cannot cause is left out, once retries have not helped.
"""

from collections.abc import Mapping
from enum import StrEnum

from agentrl.trajectory import StopReason, Trajectory

UNPLAYED_TURNS = "unplayed_turns"
"""A counter: the turns that an env never got a move for, in an episode that the env did not end."""

_FAILURES = (StopReason.ERROR, StopReason.TIMEOUT, StopReason.MAX_TOKENS)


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
    if reward_failed or trajectory.stop_reason in _FAILURES:
        return Outcome.FAILED
    # An episode that used all of its turns, some on tools, and gained by it was not stalling.
    gained = trajectory.stop_reason == StopReason.MAX_TURNS and (trajectory.reward or 0.0) > 0
    return Outcome.CUT_SHORT if trajectory.counters.get(UNPLAYED_TURNS) and not gained else Outcome.FINISHED


def counted_rewards(
    earned: Mapping[str, float | None], outcomes: Mapping[str, Outcome], lowest: float | None = None
) -> dict[str, float]:
    """The rewards that count, for some episodes that are compared with each other, by key.

    `lowest` is the lowest reward of any other finished episode that they will be compared with. Applying this to its
    own result changes nothing, so it can follow each step that reshapes rewards.
    """
    finished = [reward for key, reward in earned.items() if outcomes[key] == Outcome.FINISHED]
    ceilings = [reward for reward in (*finished, lowest) if reward is not None]
    counted = {}
    for key, reward in earned.items():
        if outcomes[key] == Outcome.FAILED:
            counted[key] = min(0.0, reward or 0.0, *ceilings)
        elif outcomes[key] == Outcome.CUT_SHORT and reward is not None:
            counted[key] = min([reward, *ceilings])
        elif outcomes[key] == Outcome.FINISHED and reward is not None:
            counted[key] = reward
    return counted
