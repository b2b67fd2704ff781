"""The unit of rollout work: several episodes of one task. Only these small records pass through the driver."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol, Self

from agentrl.messages import Task
from agentrl.rollouts.outcomes import COSTLY_STEPS, UNPLAYED_TURNS, Outcome, counted_rewards, outcome_of
from agentrl.rollouts.session import Session
from agentrl.sampling import Sampling
from agentrl.trajectory import Trajectory

if TYPE_CHECKING:
    from torch import Tensor

Tags = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Job:
    group: str
    task: Task
    source: str
    program: str
    """Which of the worker's agents and rewards to use."""
    size: int
    sampling: Sampling
    """Its seed is the group's."""
    task_id: str | None = None
    trained: bool = False
    stored: Mapping[str, Tags] = field(default_factory=dict)
    """Episodes that an earlier attempt left in the store. Those that finished are not run again."""

    @property
    def keys(self) -> list[str]:
        return [f"{self.group}/{index}" for index in range(self.size)]


@dataclass(frozen=True, kw_only=True)
class Group:
    episodes: dict[str, Tags] = field(default_factory=dict)
    """The tags of each episode, by its key in the store."""
    skipped: str | None = None
    """Why the task could not be started at all."""
    reward_seconds: float = 0.0
    traceback: str | None = None
    """Of one exception in the agent, env or reward."""

    @classmethod
    def joined(cls, groups: Iterable["Group"]) -> Self:
        """Several groups as one, for ranking episodes across tasks."""
        return cls(episodes={key: tags for group in groups for key, tags in group.episodes.items()})

    @property
    def rewards(self) -> dict[str, float]:
        """The rewards by key. Episodes that were left out have none."""
        return {key: tags["reward"] for key, tags in self.episodes.items() if tags.get("reward") is not None}

    @property
    def outcomes(self) -> dict[str, Outcome]:
        """Each episode's outcome. Once any shows that steps cost, every unplayed turn has avoided a cost."""
        outcomes = {key: stored_outcome(tags) for key, tags in self.episodes.items()}
        if any(self._counter(COSTLY_STEPS).values()):
            stalled = (key for key, turns in self._counter(UNPLAYED_TURNS).items() if turns)
            outcomes |= {key: Outcome.CUT_SHORT for key in stalled if outcomes[key] == Outcome.FINISHED}
        return outcomes

    @property
    def is_complete(self) -> bool:
        """Whether nothing was left out, so that running it again would add nothing."""
        return not self.skipped and Outcome.LEFT_OUT not in self.outcomes.values()

    @property
    def has_run(self) -> bool:
        """Whether any episode got through without an error, which shows that the recipe works."""
        return any(not tags.get("error") for tags in self.episodes.values())

    @property
    def explanation(self) -> str:
        """The problem, with its traceback if there is one."""
        return "\n".join(filter(None, [self.problem, self.traceback])).rstrip()

    def counted_rewards(self, earned: Mapping[str, float | None]) -> dict[str, float]:
        """Apply the rule for outcomes to some rewards of these episodes."""
        return counted_rewards(earned, self.outcomes, self._counter(UNPLAYED_TURNS))

    def counted(self) -> Self:
        """This group with the rule for outcomes applied to its rewards."""
        return self.with_rewards(self.counted_rewards({key: tags.get("reward") for key, tags in self.episodes.items()}))

    def with_rewards(self, rewards: Mapping[str, float]) -> Self:
        return replace(self, episodes={key: tags | {"reward": rewards.get(key)} for key, tags in self.episodes.items()})

    def _counter(self, name: str) -> dict[str, int]:
        return {key: tags["counters"].get(name, 0) for key, tags in self.episodes.items()}

    @property
    def problem(self) -> str | None:
        return self.skipped or next((tags["error"] for tags in self.episodes.values() if tags.get("error")), None)


class Rollouts(Protocol):
    """Where groups run: a worker in this process, or many on Ray."""

    async def run_group(self, job: Job) -> Group: ...

    async def update_weights(self, weights: Mapping[str, "Tensor"], version: int) -> None:
        """Returns once every engine samples with them."""
        ...


def stored_outcome(tags: Tags) -> Outcome:
    """The outcome in an episode's tags. Those of format 1 have none: there, every failure was left out."""
    if "outcome" in tags:
        return Outcome(tags["outcome"])
    return Outcome.LEFT_OUT if tags.get("error") else Outcome.FINISHED


def session_tags(session: Session, trajectory: Trajectory, group: str, source: str, *, outage: bool) -> Tags:
    """The tags of an episode that has just ended."""
    return episode_tags(trajectory, group, source) | {
        "outcome": outcome_of(trajectory, outage=outage).value,
        "fullest_reply": session.fullest_reply,
        "offered_tools": session.offered_tools,
        "called_tools": session.called_tools,
    }


def episode_tags(trajectory: Trajectory, group: str, source: str) -> Tags:
    """What a driver needs to know of an episode without reading it."""
    versions = [
        v for segment in trajectory.segments for v, on in zip(segment.versions, segment.mask, strict=True) if on
    ]
    return {
        "group": group,
        "source": source,
        "stop_reason": trajectory.stop_reason.value,
        "error": trajectory.error,
        "turns": trajectory.num_turns,
        "tokens": sum(len(segment.ids) for segment in trajectory.segments),
        "sampled_tokens": len(versions),
        "longest_turn": max((turn.end - turn.start for turn in trajectory.turns), default=0),
        "version": min(versions, default=None),
        "counters": dict(trajectory.counters),
    }
