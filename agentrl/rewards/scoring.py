"""Scoring a group of episodes. A reward function that fails gives a score with an error, and never a 0."""

import asyncio
import functools
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from agentrl.calling import call, describe, is_async, traceback_of
from agentrl.concurrency import Closable, gather_or_cancel
from agentrl.errors import ConfigError, TaskError
from agentrl.messages import Task
from agentrl.outages import RETRIES, is_outage, pauses
from agentrl.rewards.processes import ProcessPool
from agentrl.rewards.reward import ENV_PART, Reward, named_rewards
from agentrl.rewards.signals import SignalWatch
from agentrl.trajectory import Trajectory


@dataclass(frozen=True)
class _Failure:
    """Why a reward function gave no value."""

    reason: str
    error: Exception | None = None


@dataclass(frozen=True, kw_only=True)
class Score:
    total: float | None
    """None exactly when there is an error."""
    parts: dict[str, float]
    """Each valid value by name, before its weight."""
    error: str | None = None
    traceback: str | None = None
    outage: bool = False
    """The only errors were outages, which retries did not outlast."""
    bad_task: bool = False
    """A function raised `TaskError`, as when the task has no reference answer."""


class Rewards:
    """A recipe's reward functions, by name."""

    def __init__(self, rewards: dict[str, Reward]) -> None:
        self._rewards = rewards
        self._watches = {name: SignalWatch() for name in rewards}
        self._pools = {name: ProcessPool.of(reward.fn) for name, reward in rewards.items() if reward.process}

    @classmethod
    def of(cls, spec: Any) -> "Rewards":
        """From None, a function or Reward, or a list or dict of them."""
        return spec if isinstance(spec, Rewards) else cls(named_rewards(spec))

    @property
    def is_empty(self) -> bool:
        return not self._rewards

    async def score(self, trajectories: Sequence[Trajectory], task: Task, retries: int = RETRIES) -> list[Score]:
        """One score for each episode of a task. The trajectories are left as they are."""
        if not trajectories:
            return []
        columns = await gather_or_cancel(self._column(name, trajectories, task, retries) for name in self._rewards)
        return [
            self._combine(trajectory, {name: column[row] for name, column in zip(self._rewards, columns, strict=True)})
            for row, trajectory in enumerate(trajectories)
        ]

    async def aclose(self) -> None:
        """Stop worker processes, and call `aclose` on each reward that has one. Scoring again starts them again."""
        for owner in (*self._pools.values(), *(reward.fn for reward in self._rewards.values())):
            if isinstance(owner, Closable):
                await owner.aclose()

    async def _column(
        self, name: str, trajectories: Sequence[Trajectory], task: Task, retries: int
    ) -> list[float | _Failure]:
        """One function's value for each episode."""
        if not self._rewards[name].group:
            values = await gather_or_cancel(self._value(name, each, task, retries) for each in trajectories)
            return [_number(value) for value in values]
        values = await self._value(name, list(trajectories), task, retries)
        if isinstance(values, _Failure):
            return [values] * len(trajectories)
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != len(trajectories):
            return [_Failure(f"gave {values!r:.80}, not a list of {len(trajectories)} numbers")] * len(trajectories)
        return [_number(value) for value in values]

    async def _value(self, name: str, episodes: Trajectory | list[Trajectory], task: Task, retries: int) -> Any:
        """What a function returns, or a `_Failure`. An outage is tried again, for at most the function's timeout."""
        give_up_at = math.inf
        waits = pauses(retries)
        while True:
            try:
                return await self._call(name, episodes, task)
            except ConfigError:
                raise
            except Exception as error:
                pause = next(waits, math.inf)
                give_up_at = min(give_up_at, time.monotonic() + (self._rewards[name].timeout or math.inf))
                if not is_outage(error) or time.monotonic() + pause >= give_up_at:
                    return _Failure(f"failed with {describe(error)}", error)
            await asyncio.sleep(pause)

    async def _call(self, name: str, *args: Any) -> Any:
        reward = self._rewards[name]
        if reward.process:  # the pool keeps the deadline, so that waiting for a worker does not count
            return await call(functools.partial(self._pools[name].run, *args, timeout=reward.timeout))
        if is_async(reward.fn):
            return await call(reward.fn, *args, timeout=reward.timeout)
        return await call(self._watches[name].run, reward.fn, *args, timeout=reward.timeout)

    def _combine(self, trajectory: Trajectory, values: dict[str, float | _Failure]) -> Score:
        if trajectory.reward is not None:
            values[ENV_PART] = _number(trajectory.reward)
        if not values:
            return Score(total=None, parts={}, error="no reward: the recipe has none, and the env or agent gave none")
        parts = {name: value for name, value in values.items() if not isinstance(value, _Failure)}
        failures = {name: value for name, value in values.items() if isinstance(value, _Failure)}
        if failures:
            errors = [failure.error for failure in failures.values()]
            return Score(
                total=None,
                parts=parts,
                error="; ".join(f"reward {name!r} {failure.reason}" for name, failure in failures.items()),
                traceback=next((traceback_of(error) for error in errors if error), None),
                outage=all(error and is_outage(error) for error in errors),
                bad_task=any(isinstance(error, TaskError) for error in errors),
            )
        total = sum(value * (1 if name == ENV_PART else self._rewards[name].weight) for name, value in parts.items())
        if not math.isfinite(total):
            return Score(total=None, parts=parts, error=f"the weighted sum of {parts} is not finite")
        return Score(total=float(total), parts=parts)


def _number(value: Any) -> float | _Failure:
    if isinstance(value, _Failure):
        return value
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if math.isfinite(value):
            return float(value)
    return _Failure(f"gave {value!r:.80}, not a finite number")
