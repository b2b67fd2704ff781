"""The unit of rollout work: several episodes of one task. Only these small records pass through the driver."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from agentrl.messages import Task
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

    @property
    def rewards(self) -> dict[str, float]:
        """Episodes that failed, or have no valid reward, are in neither the statistics nor the loss."""
        return {key: tags["reward"] for key, tags in self.episodes.items() if tags.get("reward") is not None}

    @property
    def problem(self) -> str | None:
        return self.skipped or next((tags["error"] for tags in self.episodes.values() if tags.get("error")), None)


class Rollouts(Protocol):
    """Where groups run: a worker in this process, or many on Ray."""

    async def run_group(self, job: Job) -> Group: ...

    async def update_weights(self, weights: Mapping[str, "Tensor"], version: int) -> None:
        """Returns once every engine samples with them."""
        ...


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
