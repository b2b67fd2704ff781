"""What episodes hold for their rewards, such as a workspace. It rests after the episode, and ends after them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol

from agentrl.concurrency import gather_or_cancel, uninterrupted
from agentrl.errors import ConfigError
from agentrl.messages import Task
from agentrl.trajectory import Trajectory


class Held(Protocol):
    async def rest(self) -> None:
        """Stop all that runs, and keep what a reward can read."""

    async def aclose(self) -> None: ...


@dataclass(eq=False)
class Holdings:
    """What one episode holds."""

    task: Task
    items: list[tuple[Any, Held]] = field(default_factory=list)
    """Each with whatever made it."""
    trajectories: list[Trajectory] = field(default_factory=list)
    """The records by which rewards ask for them: one for each seat."""

    @staticmethod
    def current() -> "Holdings | None":
        """Those of the episode that the caller is part of. None if no worker is running it."""
        return _episode.get(None)

    @staticmethod
    def of(trajectory: Trajectory) -> "Holdings":
        for holdings in _group.get([]):
            if any(each is trajectory for each in holdings.trajectories):
                return holdings
        raise ConfigError(
            "this episode's workspace is gone: only the rewards of the run that played it can use it, "
            "and not with process=True"
        )


_episode: ContextVar[Holdings] = ContextVar("episode")
_group: ContextVar[list[Holdings]] = ContextVar("group")


@asynccontextmanager
async def held_for_rewards() -> AsyncIterator[None]:
    """Play and score a group within this block. What its episodes hold is closed afterwards."""
    episodes: list[Holdings] = []
    token = _group.set(episodes)
    try:
        yield
    finally:
        _group.reset(token)
        if items := [item for holdings in episodes for _, item in holdings.items]:
            await uninterrupted(gather_or_cancel(item.aclose() for item in items))


@asynccontextmanager
async def holding(task: Task, *, for_rewards: bool) -> AsyncIterator[Holdings]:
    """Play one episode within this block. However that ends, nothing that it holds runs afterwards."""
    holdings = Holdings(task)
    group = _group.get(None) if for_rewards else None
    if group is not None:
        group.append(holdings)
    token = _episode.set(holdings)
    try:
        yield holdings
    finally:
        _episode.reset(token)
        if items := [item for _, item in holdings.items]:
            await uninterrupted(gather_or_cancel(item.aclose() if group is None else item.rest() for item in items))
