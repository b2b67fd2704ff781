"""What the driver knows of an episode without reading it. The store keeps it as the episode's tags.

An episode with several trained seats has a row and a summary for each, under the key `group/index/role`.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NotRequired, TypedDict, cast

from agentrl.rollouts.base_session import BaseSession
from agentrl.rollouts.outcomes import Outcome, outcome_of
from agentrl.store import Episodes
from agentrl.store.episode_row import EPISODES
from agentrl.trajectory import Trajectory


class Summary(TypedDict):
    group: str
    source: str
    stop_reason: str
    error: str | None
    turns: int
    tokens: int
    sampled_tokens: int
    longest_turn: int
    version: int | None
    """The oldest weights that sampled any of its tokens."""
    counters: dict[str, int]

    # Format 1 lacks these four.
    outcome: NotRequired[str]
    fullest_reply: NotRequired[float]
    """The largest share of its own token limit that any reply used."""
    offered_tools: NotRequired[bool]
    called_tools: NotRequired[bool]

    role: NotRequired[str]
    """Only for a named seat."""
    shared_turns: NotRequired[int]
    shared_tokens: NotRequired[int]
    """Only for a branch: how many of its `turns` and `sampled_tokens` are its parent's."""

    # The worker adds these.
    parent: NotRequired[str]
    """For a branch, the episode that it goes on from."""
    seats: NotRequired[int]
    """How many rows its episode has, if that is more than one."""
    needs_workspace: NotRequired[bool]
    """Its rewards may read files that end with the process, so it cannot be scored again after a crash."""
    task_id: NotRequired[str | None]
    env_reward: NotRequired[float]
    """What the agent or env gave."""
    rewards: NotRequired[dict[str, float]]
    """The value of each reward function."""
    reward: NotRequired[float | None]
    """The reward that counts."""

    # The server adds these.
    to_train: NotRequired[bool]
    ended: NotRequired[float]

    # The trainer adds these.
    taken: NotRequired[int | None]
    """The step that took its group."""
    step: NotRequired[int | None]
    """The same, if that step trained on it."""
    taken_with: NotRequired[str]
    """The first key of its group. A server's clients may use one group id for many groups."""


def summary_of(trajectory: Trajectory, group: str, source: str) -> Summary:
    versions = [version for segment in trajectory.segments for version in segment.sampled("versions")]
    summary = Summary(
        group=group,
        source=source,
        stop_reason=trajectory.stop_reason.value,
        error=trajectory.error,
        turns=trajectory.num_turns,
        tokens=sum(segment.length for segment in trajectory.segments),
        sampled_tokens=len(versions),
        longest_turn=max((turn.end - turn.start for turn in trajectory.turns), default=0),
        version=min(versions, default=None),
        counters=dict(trajectory.counters),
    )
    if shared := [turn.end - turn.start for turn in trajectory.turns if turn.shared]:
        summary["shared_turns"] = len(shared)
        summary["shared_tokens"] = sum(shared)
    return summary | {"role": trajectory.role} if trajectory.role else summary


def session_summary(session: BaseSession, trajectory: Trajectory, group: str, source: str, *, outage: bool) -> Summary:
    """The summary of an episode that has just ended."""
    return summary_of(trajectory, group, source) | {
        "outcome": outcome_of(trajectory, outage=outage).value,
        "fullest_reply": session.fullest_reply,
        "offered_tools": session.offered_tools,
        "called_tools": session.called_tools,
    }


def stored_outcome(summary: Summary) -> Outcome:
    """An episode's outcome. In format 1, which names none, every failure was left out."""
    if "outcome" in summary:
        return Outcome(summary["outcome"])
    return Outcome.LEFT_OUT if summary.get("error") else Outcome.FINISHED


def seat_key(episode: str, role: str | None) -> str:
    return episode if role is None else f"{episode}/{role}"


def by_episode(summaries: Mapping[str, Summary]) -> dict[str, dict[str, Summary]]:
    """Collect the seats of each episode under its key."""
    episodes: defaultdict[str, dict[str, Summary]] = defaultdict(dict)
    for key, summary in summaries.items():
        episodes[key.removesuffix(f"/{summary['role']}") if "role" in summary else key][key] = summary
    return dict(episodes)


def whole_episodes(summaries: Mapping[str, Summary]) -> dict[str, dict[str, Summary]]:
    """Like `by_episode`, without the episodes that a crash has left with only some of their seats."""
    return {
        episode: seats
        for episode, seats in by_episode(summaries).items()
        if all(summary.get("seats", 1) == len(seats) for summary in seats.values())
    }


async def stored_group(episodes: Episodes, group: str) -> dict[str, Summary]:
    """The summaries that the store has of one group. This reads all tags, since the keys of seats are not known."""
    return {key: summary for key, summary in (await stored_summaries(episodes)).items() if summary["group"] == group}


async def stored_summaries(episodes: Episodes, keys: Iterable[str] | None = None) -> dict[str, Summary]:
    """The summaries of the episodes that are live in the store, by key."""
    return cast(dict[str, Summary], await episodes.store.tags(EPISODES, keys))
