"""Running groups of episodes on one event loop, storing each as it finishes, and scoring them."""

import asyncio
import copy
import math
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from agentrl.calling import DeadlineExceeded, call, describe, is_async
from agentrl.chat import ChatFormat
from agentrl.concurrency import gather_or_cancel
from agentrl.errors import ConfigError, TaskError
from agentrl.messages import Task
from agentrl.rewards import Rewards
from agentrl.rollouts.endpoint import Endpoint, EndpointSession
from agentrl.rollouts.group import Group, Job, Tags, episode_tags
from agentrl.rollouts.session import ContextFull, Session
from agentrl.sampling import derive_seed
from agentrl.settings import Settings
from agentrl.store import Episodes
from agentrl.trajectory import StopReason, Trajectory

Agent = Callable[[Session, Task], Any]

CLEANUP_SECONDS = 5


@dataclass(frozen=True, kw_only=True)
class Program:
    """What to do with the tasks of one source."""

    agent: Agent
    rewards: Rewards
    needs_reward: bool = True
    """If not, an episode that its env or agent did not reward stays unscored, and that is no failure."""

    async def aclose(self) -> None:
        await self.rewards.aclose()
        if hasattr(self.agent, "aclose"):
            await self.agent.aclose()


class Host(Protocol):
    """Gives a session its `base_url`."""

    def expose(self, session: Session, *, trained: bool) -> AbstractContextManager[None]: ...


class AgentLoopWorker:
    def __init__(
        self,
        engine: Any,
        chat_format: ChatFormat,
        episodes: Episodes,
        programs: Mapping[str, Program],
        settings: Settings,
        host: Host | None = None,
    ) -> None:
        self.engine, self.chat_format, self.episodes = engine, chat_format, episodes
        self.programs, self.settings, self.host = programs, settings, host

    async def update_weights(self, weights: Mapping[str, Any], version: int) -> None:
        await self.engine.update_weights(weights, version)

    async def run_group(self, job: Job) -> Group:
        """An episode that fails is recorded without a reward. The rest of its group goes on."""
        failed = [key for key, tags in job.stored.items() if tags["stop_reason"] == StopReason.ERROR]
        tags = {key: dict(stored) for key, stored in job.stored.items() if key not in failed}
        if len(tags) == job.size and all(stored.get("reward") is not None for stored in tags.values()):
            return Group(episodes={key: tags[key] for key in job.keys})
        if failed:
            await self.episodes.delete(failed)
        trajectories = {}
        if tags:
            # The reward tag would hide what the env gave, which scoring adds in again.
            for episode in await self.episodes.get(tags):
                trajectories[episode.key] = replace(episode.trajectory, reward=episode.tags.get("env_reward"))
        refusals = []

        async def run_and_store(key: str, index: int) -> None:
            trajectory, error = await self.run_episode(job, index)
            if isinstance(error, TaskError) and not trajectory.turns:
                refusals.append(str(error))
            trajectories[key], tags[key] = trajectory, episode_tags(trajectory, job.group, job.source)
            tags[key]["task_id"] = job.task_id
            if trajectory.reward is not None and math.isfinite(trajectory.reward):
                tags[key]["env_reward"] = trajectory.reward
            await self.episodes.put(key, trajectory, job.task, tags[key])

        await gather_or_cancel([run_and_store(key, i) for i, key in enumerate(job.keys) if key not in tags])
        if len(refusals) == job.size:
            await self.episodes.delete(job.keys)
            return Group(skipped=refusals[0])
        start = time.perf_counter()
        scored = await self._score(job, {key: trajectories[key] for key in job.keys})
        await self.episodes.tag(list(scored), list(scored.values()))
        episodes = {key: tags[key] | scored[key] for key in job.keys}
        return Group(episodes=episodes, reward_seconds=time.perf_counter() - start)

    async def run_episode(self, job: Job, index: int) -> tuple[Trajectory, Exception | None]:
        on_endpoint = isinstance(self.engine, Endpoint)
        new_session = partial(EndpointSession) if on_endpoint else partial(Session, chat_format=self.chat_format)
        session = new_session(
            self.engine,
            sampling=replace(job.sampling, seed=derive_seed(job.sampling.seed, index)),
            max_tokens=self.settings.max_tokens,
            group_seed=derive_seed(job.sampling.seed) % 2**31,  # numpy's legacy seeding takes no more
        )
        agent, reward, failure = self.programs[job.program].agent, None, None
        try:
            with self.host.expose(session, trained=job.trained) if self.host else nullcontext():
                given = await _play(agent, session, copy.deepcopy(job.task), self.settings.episode_timeout)
            if given is not None and not hasattr(given, "__float__"):
                raise ConfigError(f"an agent returns the episode's reward or None, not {given!r:.80}")
            reward = None if given is None else float(given)
        except DeadlineExceeded:
            session.finish(StopReason.TIMEOUT)
        except ContextFull:
            session.finish(StopReason.MAX_TOKENS)
        except ConfigError:
            raise
        except Exception as error:
            session.finish(StopReason.ERROR, error=describe(error))
            failure = error
        trajectory = session.trajectory()
        if reward is not None:
            trajectory.reward = reward
        if not trajectory.turns and trajectory.stop_reason == StopReason.DONE:
            trajectory.stop_reason, trajectory.error = StopReason.ERROR, "the agent never called the model"
        if trajectory.stop_reason == StopReason.ERROR and not trajectory.error:
            trajectory.error = "the agent ended the episode with an error"
        return trajectory, failure

    async def _score(self, job: Job, trajectories: dict[str, Trajectory]) -> dict[str, Tags]:
        program = self.programs[job.program]
        ended = {
            key: each
            for key, each in trajectories.items()
            if each.stop_reason != StopReason.ERROR and (program.needs_reward or each.reward is not None)
        }
        scores = await program.rewards.score(list(ended.values()), job.task)
        scored: dict[str, Tags] = {key: {"reward": None} for key in trajectories}
        for key, score in zip(ended, scores, strict=True):
            scored[key] = {"reward": score.total, "rewards": score.parts, "error": score.error}
        return scored


async def _play(agent: Agent, session: Session, task: Task, timeout: float) -> Any:
    """When the run stops, the agent gets a moment to close its env before the process goes."""
    if not is_async(agent):
        return await call(agent, session, task, timeout=timeout)
    playing: list[Any] = []

    async def play() -> Any:
        playing.append(asyncio.current_task())
        return await agent(session, task)

    try:
        return await call(play, timeout=timeout)
    except asyncio.CancelledError:
        if playing:
            await asyncio.wait(playing, timeout=CLEANUP_SECONDS)
        raise
