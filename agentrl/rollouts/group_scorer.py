"""From a group's finished episodes to the rewards that count."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from agentrl.concurrency import gather_or_cancel
from agentrl.messages import Task
from agentrl.rewards import Rewards
from agentrl.rollouts.group import Group
from agentrl.rollouts.outcomes import Outcome, outcome_of
from agentrl.rollouts.summary import Summary
from agentrl.trajectory import Trajectory


@dataclass(frozen=True)
class GroupScorer:
    rewards: Rewards
    needs_reward: bool
    retries: int

    async def score(
        self, task: Task, trajectories: Mapping[str, Trajectory], summaries: Mapping[str, Summary]
    ) -> Group:
        """Score each role apart, so that a reward that sees a group compares like with like.

        A trajectory's `reward` must be only what its env or agent gave.
        """
        start = time.perf_counter()
        unscored = {key: summary | {"reward": summary.get("env_reward")} for key, summary in summaries.items()}
        roles = Group(episodes=unscored).by_role().values()
        scored = await gather_or_cancel(self._score_role(task, trajectories, seats) for seats in roles)
        joined = Group.joined(scored).episodes
        return Group(
            episodes={key: joined[key] for key in summaries},
            reward_seconds=time.perf_counter() - start,
            traceback=next((each.traceback for each in scored if each.traceback), None),
        )

    async def _score_role(self, task: Task, trajectories: Mapping[str, Trajectory], seats: Group) -> Group:
        episodes = seats.episodes
        if not self.needs_reward and all(trajectories[key].reward is None for key in episodes):
            return seats
        keys = [key for key in episodes if self._can_be_scored(trajectories[key])]
        scores = await self.rewards.score([trajectories[key] for key in keys], task, self.retries)
        bad_task = all(score.bad_task for score in scores)  # if only some say so, their replies made the difference
        for key, score in zip(keys, scores, strict=True):
            scored = replace(trajectories[key], reward=score.total)
            # An episode that has failed stays failed, even if its judge is down.
            outage = (score.outage or bad_task) and outcome_of(scored) != Outcome.FAILED
            outcome = outcome_of(scored, outage=outage, reward_failed=score.error is not None)
            episodes[key] |= {"rewards": score.parts, "error": score.error, "outcome": outcome.value}
            episodes[key]["reward"] = episodes[key].get("env_reward") if score.error else score.total
        traceback = next((score.traceback for score in scores if score.traceback), None)
        return Group(episodes=episodes, traceback=traceback).counted()

    def _can_be_scored(self, trajectory: Trajectory) -> bool:
        if trajectory.error or not trajectory.turns:
            return False
        # Where the agent gives the reward, one that was stopped had no chance to.
        return trajectory.reward is not None or not self.rewards.is_empty or outcome_of(trajectory) != Outcome.FAILED
