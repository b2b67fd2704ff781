"""What one try at an episode leaves behind: a trajectory and a summary for each trained seat."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

from agentrl.calling import describe
from agentrl.outages import is_outage
from agentrl.rollouts.base_session import BaseSession
from agentrl.rollouts.engine_watch import EngineWatch
from agentrl.rollouts.group import Job
from agentrl.rollouts.roles import rewards_by_role
from agentrl.rollouts.summary import Summary, session_summary
from agentrl.trajectory import StopReason, Trajectory

NEVER_CALLED = (
    "the agent never called the model. "
    "If its framework caches replies, turn that off, as with dspy.LM(..., cache=False)"
)
ONLY_UNTRAINED = "the agent never called the model in a trained seat"


@dataclass(frozen=True, kw_only=True)
class Attempt:
    trajectories: list[Trajectory]
    """Of the trained seats that replied. If none did, one that says why."""
    summaries: list[Summary]
    error: Exception | None
    outage: bool

    @classmethod
    def of(cls, job: Job, session: BaseSession, returned: Any, error: Exception | None) -> Self:
        """From the session of an agent that has returned, or raised."""
        error = session.engine_watch.error or error  # whatever the agent made of it
        if error:
            session.finish(StopReason.ERROR, error=describe(error))
        records = _records(session)
        first = next(iter(records.values()))
        played = [trajectory.role for trajectory in records.values() if trajectory.turns]
        rewards = rewards_by_role(returned, played, list(session.seats))
        # Only an env or an engine can have been too slow before the first reply.
        too_slow = first.stop_reason == StopReason.TIMEOUT and not first.turns
        outage = _is_outage(error, session.engine_watch) if error else too_slow
        is_branch = any(turn.shared for trajectory in records.values() for turn in trajectory.turns)
        summaries = []
        for seat, trajectory in records.items():
            trajectory.reward = rewards.get(trajectory.role, trajectory.reward)
            _explain_failure(trajectory, outage)
            summary = session_summary(seat, trajectory, job.group, job.source, outage=outage) | {"task_id": job.task_id}
            if is_branch and session.log.journal:
                summary["parent"] = session.log.journal.tags["parent"]
            if len(records) > 1:
                summary["seats"] = len(records)
            if trajectory.reward is not None and math.isfinite(trajectory.reward):
                summary["env_reward"] = trajectory.reward
            summaries.append(summary)
        return cls(trajectories=list(records.values()), summaries=summaries, error=error, outage=outage)

    @property
    def trajectory(self) -> Trajectory:
        """The first seat's. It has turns if any trained seat has."""
        return self.trajectories[0]


def _records(session: BaseSession) -> dict[BaseSession, Trajectory]:
    named = [seat for seat in list(session.seats.values()) if seat.trained]
    everyone = {seat: seat.trajectory() for seat in [session, *named]}
    records = {seat: trajectory for seat, trajectory in everyone.items() if trajectory.turns}
    if not records:
        waiting = named[0] if named else session
        records = {waiting: everyone[waiting]}
    if session not in records:  # what the agent counted on the episode's own session is kept all the same
        first = next(iter(records.values()))
        counters = Counter(first.counters)
        counters.update(everyone[session].counters)
        first.counters = dict(counters)
    return records


def _explain_failure(trajectory: Trajectory, outage: bool) -> None:
    """Give an error to a trajectory that has failed without one."""
    if not trajectory.turns and not trajectory.error:
        silent = ONLY_UNTRAINED if trajectory.untrained else NEVER_CALLED
        trajectory.error = "the episode timed out before the first reply" if outage else silent
        trajectory.stop_reason = StopReason.TIMEOUT if outage else StopReason.ERROR
    if trajectory.stop_reason == StopReason.ERROR and not trajectory.error:
        trajectory.error = "the agent ended the episode with an error"


def _is_outage(error: Exception, watch: EngineWatch) -> bool:
    """If the agent's own deadline ended a request, the engine is at fault only if no token had come."""
    if watch.unanswered_tokens is not None and "Timeout" in type(error).__name__:
        return watch.unanswered_tokens == 0
    return is_outage(error)
