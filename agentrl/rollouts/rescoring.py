"""Scoring stored episodes anew, and comparing the ranks that two rewards give within a group."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from agentrl.concurrency import gather_or_cancel
from agentrl.rewards.reward import ENV_PART
from agentrl.rollouts.group import Group, Job
from agentrl.rollouts.group_scorer import GroupScorer
from agentrl.rollouts.outcomes import Outcome, outcome_of
from agentrl.rollouts.summary import Summary, stored_outcome
from agentrl.store import Episode, Episodes
from agentrl.tasks.values import content_hash

_OF_THE_OLD_REWARD = ("reward", "rewards", "env_reward", "needs_workspace")


@dataclass(frozen=True, kw_only=True)
class Rescorer:
    """A `GroupRunner` for one group that was played before. It copies the episodes to a store, and scores them."""

    played: Sequence[Episode]
    scorer: GroupScorer
    keeps_env_reward: bool
    episodes: Episodes

    async def run_group(self, job: Job) -> Group:
        unscored = [_unscored(episode, self.keeps_env_reward) for episode in self.played]
        # The sessions of a server's group need not have the same task.
        by_task: defaultdict[str, list[Episode]] = defaultdict(list)
        for episode in unscored:
            await self.episodes.put(episode.key, episode.trajectory, episode.task, episode.tags)
            if stored_outcome(_summary(episode)) != Outcome.LEFT_OUT:
                by_task[episode.tags.get("task_id") or content_hash(episode.task)].append(episode)
        scored = await gather_or_cancel(self._score(each) for each in by_task.values())
        summaries = {episode.key: _summary(episode) for episode in unscored} | Group.joined(scored).episodes
        traceback = next((each.traceback for each in scored if each.traceback), None)
        group = Group(episodes=summaries, traceback=traceback).counted()
        await self.episodes.tag(group.episodes, group.episodes.values())
        return group

    async def _score(self, episodes: list[Episode]) -> Group:
        trajectories = {episode.key: episode.trajectory for episode in episodes}
        return await self.scorer.score(episodes[0].task, trajectories, {each.key: _summary(each) for each in episodes})


def _summary(episode: Episode) -> Summary:
    return cast(Summary, episode.tags)


def _unscored(episode: Episode, keeps_env_reward: bool) -> Episode:
    """An episode as it was before any reward function or reward model saw it."""
    old = episode.tags
    tags = {name: value for name, value in old.items() if name not in _OF_THE_OLD_REWARD} | {"reward": None}
    env_reward = old.get("env_reward", old.get("rewards", {}).get(ENV_PART)) if keeps_env_reward else None
    trajectory = replace(episode.trajectory, reward=env_reward)
    if env_reward is None:
        trajectory.turns = [replace(turn, reward=None) for turn in trajectory.turns]
    else:
        tags["env_reward"] = env_reward
    if "rewards" in old:  # its error and its outcome may be the old reward's doing
        tags |= {"error": trajectory.error, "outcome": outcome_of(trajectory).value}
    return replace(episode, trajectory=trajectory, tags=tags)


def rank_changes(group: Group, old_rewards: Mapping[str, float | None]) -> list[dict[str, Any]]:
    """A row for each role of the group whose order has changed. Only episodes that have both rewards are ranked."""
    rows = []
    for role, seats in group.by_role().items():
        new = seats.rewards
        old = {key: reward for key in new if (reward := old_rewards[key]) is not None}
        old_ranks = _ranks(old)
        ranks = _ranks({key: new[key] for key in old})
        if ranks != old_ranks:
            first = next(iter(seats.episodes.values()))
            episodes = [
                {"id": key, "old_reward": old[key], "reward": new[key], "old_rank": old_ranks[key], "rank": ranks[key]}
                for key in old
            ]
            rows.append({"group": first["group"], "role": role, "task_id": first.get("task_id"), "episodes": episodes})
    return rows


def _ranks(rewards: Mapping[str, float]) -> dict[str, int]:
    """1 is the best, and equal rewards share a rank."""
    ranks: dict[float, int] = {}
    for place, reward in enumerate(sorted(rewards.values(), reverse=True), 1):
        ranks.setdefault(reward, place)
    return {key: ranks[reward] for key, reward in rewards.items()}
