"""Scoring a group of episodes. Whatever goes wrong in a reward function is an error, and never a score of 0."""

import asyncio
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from agentrl.calling import call, describe, is_async
from agentrl.messages import Task
from agentrl.rewards.processes import ProcessPool
from agentrl.rewards.reward import ENV_PART, Reward, named_rewards
from agentrl.rewards.signals import SignalWatch
from agentrl.trajectory import Trajectory

_Outcome = float | str
"""A valid value, or why there is none."""


@dataclass(frozen=True, kw_only=True)
class Score:
    total: float | None
    """None exactly when there is an error."""
    parts: dict[str, float]
    """Each valid value by name, before its weight."""
    error: str | None = None


class Rewards:
    def __init__(self, rewards: dict[str, Reward]) -> None:
        self._rewards = rewards
        self._watches = {name: SignalWatch() for name in rewards}
        self._pools = {name: ProcessPool.of(reward.fn) for name, reward in rewards.items() if reward.process}

    @classmethod
    def of(cls, spec: Any) -> "Rewards":
        """From None, a function or Reward, or a list or dict of them."""
        return spec if isinstance(spec, Rewards) else cls(named_rewards(spec))

    async def score(self, trajectories: Sequence[Trajectory], task: Task) -> list[Score]:
        """One score for each episode of a task. The trajectories are left as they are."""
        if not trajectories:
            return []
        columns = await asyncio.gather(*(self._column(name, trajectories, task) for name in self._rewards))
        return [
            self._combine(trajectory, {name: column[row] for name, column in zip(self._rewards, columns, strict=True)})
            for row, trajectory in enumerate(trajectories)
        ]

    async def aclose(self) -> None:
        """Stop worker processes, and call `aclose` on each reward that has one. Scoring again starts them again."""
        for owner in (*self._pools.values(), *(reward.fn for reward in self._rewards.values())):
            if hasattr(owner, "aclose"):
                await owner.aclose()

    async def _column(self, name: str, trajectories: Sequence[Trajectory], task: Task) -> list[_Outcome]:
        if not self._rewards[name].group:
            return await asyncio.gather(*(self._single(name, trajectory, task) for trajectory in trajectories))
        try:
            values = await self._call(name, list(trajectories), task)
        except Exception as error:
            return [f"failed with {describe(error)}"] * len(trajectories)
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != len(trajectories):
            return [f"gave {values!r:.80}, not a list of {len(trajectories)} numbers"] * len(trajectories)
        return [_number(value) for value in values]

    async def _single(self, name: str, trajectory: Trajectory, task: Task) -> _Outcome:
        try:
            return _number(await self._call(name, trajectory, task))
        except Exception as error:
            return f"failed with {describe(error)}"

    async def _call(self, name: str, *args: Any) -> Any:
        reward = self._rewards[name]
        if reward.process:  # the pool keeps the deadline, so that waiting for a worker does not count
            return await call(functools.partial(self._pools[name].run, *args, timeout=reward.timeout))
        if is_async(reward.fn):
            return await call(reward.fn, *args, timeout=reward.timeout)
        return await call(self._watches[name].run, reward.fn, *args, timeout=reward.timeout)

    def _combine(self, trajectory: Trajectory, outcomes: dict[str, _Outcome]) -> Score:
        if trajectory.reward is not None:
            outcomes[ENV_PART] = _number(trajectory.reward)
        if not outcomes:
            return Score(total=None, parts={}, error="no reward: the recipe has none, and the env or agent gave none")
        parts = {name: value for name, value in outcomes.items() if not isinstance(value, str)}
        errors = [f"reward {name!r} {why}" for name, why in outcomes.items() if isinstance(why, str)]
        if errors:
            return Score(total=None, parts=parts, error="; ".join(errors))
        total = sum(value * (1 if name == ENV_PART else self._rewards[name].weight) for name, value in parts.items())
        if not math.isfinite(total):
            return Score(total=None, parts=parts, error=f"the weighted sum of {parts} is not finite")
        return Score(total=float(total), parts=parts)


def _number(value: Any) -> _Outcome:
    try:
        if math.isfinite(value):
            return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    return f"gave {value!r:.80}, not a finite number"
