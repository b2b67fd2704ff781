"""The unit of rollout work: several episodes of one task. Only these small records pass through the driver."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

from agentrl.messages import Task
from agentrl.rollouts.outcomes import COSTLY_STEPS, UNPLAYED_TURNS, Outcome, counted_rewards
from agentrl.rollouts.roles import Role
from agentrl.rollouts.summary import Summary, by_episode, stored_outcome
from agentrl.sampling import Sampling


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
    stored: Mapping[str, Summary] = field(default_factory=dict)
    """Episodes that an earlier attempt left in the store. Those that finished are not run again."""

    @property
    def keys(self) -> list[str]:
        return [f"{self.group}/{index}" for index in range(self.size)]


@dataclass(frozen=True, kw_only=True)
class Group:
    episodes: dict[str, Summary] = field(default_factory=dict)
    """By key. An episode with several trained seats has an entry for each."""
    skipped: str | None = None
    """Why the task could not be started at all."""
    reward_seconds: float = 0.0
    traceback: str | None = None
    """Of one exception in the agent, env or reward."""

    @classmethod
    def joined(cls, groups: Iterable["Group"]) -> Self:
        """Several groups as one, for ranking episodes across tasks."""
        return cls(episodes={key: summary for group in groups for key, summary in group.episodes.items()})

    def by_role(self) -> dict[Role, "Group"]:
        """Split it into the sets whose rewards are compared: a seat only competes with the same seat."""
        parts: defaultdict[Role, dict[str, Summary]] = defaultdict(dict)
        for key, summary in self.episodes.items():
            parts[summary.get("role")][key] = summary
        return {role: Group(episodes=episodes) for role, episodes in parts.items()}

    def count(self, *outcomes: Outcome) -> int:
        """Count the episodes in which some seat has one of these outcomes."""
        matching = (key for key, outcome in self.outcomes.items() if outcome in outcomes)
        return len(by_episode({key: self.episodes[key] for key in matching}))

    @property
    def size(self) -> int:
        """How many episodes it has, whatever their seats."""
        return len(by_episode(self.episodes))

    @property
    def rewards(self) -> dict[str, float]:
        """The rewards by key. Episodes that were left out have none."""
        return {key: reward for key, summary in self.episodes.items() if (reward := summary.get("reward")) is not None}

    @property
    def rewards_differ(self) -> bool:
        return any(len(set(seats.rewards.values())) > 1 for seats in self.by_role().values())

    @property
    def outcomes(self) -> dict[str, Outcome]:
        """Each episode's outcome. Once any shows that steps cost, every unplayed turn has avoided a cost."""
        outcomes = {key: stored_outcome(summary) for key, summary in self.episodes.items()}
        for seats in self.by_role().values():
            if any(seats._counter(COSTLY_STEPS).values()):
                stalled = (key for key, turns in seats._counter(UNPLAYED_TURNS).items() if turns)
                outcomes |= {key: Outcome.CUT_SHORT for key in stalled if outcomes[key] == Outcome.FINISHED}
        return outcomes

    @property
    def is_complete(self) -> bool:
        """Whether nothing was left out, so that running it again would add nothing."""
        return not self.skipped and Outcome.LEFT_OUT not in self.outcomes.values()

    @property
    def has_run(self) -> bool:
        """Whether any episode got through without an error, which shows that the recipe works."""
        return any(not summary.get("error") for summary in self.episodes.values())

    @property
    def explanation(self) -> str:
        """The problem, with its traceback if there is one."""
        return "\n".join(filter(None, [self.problem, self.traceback])).rstrip()

    def counted_rewards(self, earned: Mapping[str, float | None]) -> dict[str, float]:
        """Apply the rule for outcomes to some rewards of these episodes, within each role."""
        counted: dict[str, float] = {}
        for seats in self.by_role().values():
            own = {key: earned[key] for key in seats.episodes if key in earned}
            counted |= counted_rewards(own, seats.outcomes, seats._counter(UNPLAYED_TURNS))
        return {key: counted[key] for key in earned if key in counted}

    def counted(self) -> Self:
        """This group with the rule for outcomes applied to its rewards."""
        return self.with_rewards(
            self.counted_rewards({key: summary.get("reward") for key, summary in self.episodes.items()})
        )

    def with_rewards(self, rewards: Mapping[str, float | None]) -> Self:
        return replace(
            self, episodes={key: summary | {"reward": rewards.get(key)} for key, summary in self.episodes.items()}
        )

    def _counter(self, name: str) -> dict[str, int]:
        return {key: summary["counters"].get(name, 0) for key, summary in self.episodes.items()}

    @property
    def problem(self) -> str | None:
        return self.skipped or next(
            (summary["error"] for summary in self.episodes.values() if summary.get("error")), None
        )


class GroupRunner(Protocol):
    """What runs groups: a worker in this process, or many on Ray."""

    async def run_group(self, job: Job) -> Group:
        """Run a job's episodes, store each as it ends, and score them."""
        ...
