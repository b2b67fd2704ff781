"""Running groups of episodes on one event loop, storing each as it finishes, and scoring them."""

import asyncio
import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Protocol

from agentrl.calling import Clock, DeadlineExceeded, call, is_async, traceback_of
from agentrl.concurrency import Closable, gather_or_cancel
from agentrl.errors import ConfigError, EngineError, TaskError
from agentrl.messages import Task
from agentrl.outages import pauses
from agentrl.rewards import Rewards
from agentrl.rollouts.attempt import Attempt
from agentrl.rollouts.base_session import BaseSession
from agentrl.rollouts.branching import Branch, choose_branches, warn_of_leaving_early
from agentrl.rollouts.config import EpisodeConfig
from agentrl.rollouts.context_limit import ContextFull
from agentrl.rollouts.episode_log import EpisodeLog
from agentrl.rollouts.group import Group, Job
from agentrl.rollouts.group_scorer import GroupScorer
from agentrl.rollouts.outcomes import Outcome
from agentrl.rollouts.summary import Summary, by_episode, seat_key, stored_outcome, whole_episodes
from agentrl.sampling import Sampling, derive_seed
from agentrl.store import Episodes
from agentrl.tools.holdings import held_for_rewards, holding
from agentrl.trajectory import StopReason, Trajectory

Agent = Callable[[BaseSession, Task], Any]

CLEANUP_SECONDS = 5
HANG_SHARE = 0.25
"""A timeout is the engine's fault if it left a request without a token for this share of the episode's time."""


@dataclass(frozen=True, kw_only=True)
class Program:
    """What to do with the tasks of one source."""

    agent: Agent
    rewards: Rewards
    needs_reward: bool = True
    """If not, an episode that its env or agent did not reward stays unscored, and that is no failure."""

    async def aclose(self) -> None:
        await self.rewards.aclose()
        if isinstance(self.agent, Closable):
            await self.agent.aclose()


class Host(Protocol):
    """Gives a session its `base_url`."""

    def expose(self, session: BaseSession, *, trained: bool) -> AbstractContextManager[None]: ...


class NewSession(Protocol):
    """Makes a session on some engine or endpoint."""

    def __call__(self, *, sampling: Sampling, max_tokens: int | None, group_seed: int = 0) -> BaseSession: ...


@dataclass(frozen=True)
class AgentLoopWorker:
    new_session: NewSession
    episodes: Episodes
    programs: Mapping[str, Program]
    config: EpisodeConfig
    host: Host | None = None

    async def run_group(self, job: Job) -> Group:
        """Run the episodes that are not stored yet, and score the group. One that fails stops no other."""
        group = await self._finish_group(job)
        await self.episodes.journals.delete(job.keys)  # Not before, since replaying one rebuilds its workspace.
        return group

    async def _finish_group(self, job: Job) -> Group:
        kept = _kept_episodes(job)
        summaries = _all_seats(kept)
        if len(kept) == job.size and all(stored.get("reward") is not None for stored in summaries.values()):
            return Group(episodes=summaries)
        kept = {
            key: seats for key, seats in kept.items() if not any("needs_workspace" in each for each in seats.values())
        }
        async with held_for_rewards():
            return await self._play_and_score(job, kept)

    async def _play_and_score(self, job: Job, kept: dict[str, dict[str, Summary]]) -> Group:
        summaries = _all_seats(kept)
        if stale := job.stored.keys() - summaries.keys():  # played again, an episode may take other seats
            await self.episodes.delete(stale)
        trajectories = {}
        if summaries:
            # The reward tag would hide what the env gave, which scoring adds in again.
            for episode in await self.episodes.get(summaries):
                trajectories[episode.key] = replace(episode.trajectory, reward=episode.tags.get("env_reward"))
        attempts: list[Attempt] = []

        async def run_and_store(index: int, branch: Branch | None = None) -> None:
            attempt = await self._outlast_outages(job, index, branch)
            attempts.append(attempt)
            for trajectory, summary in zip(attempt.trajectories, attempt.summaries, strict=True):
                key = seat_key(job.keys[index], trajectory.role)
                trajectories[key] = trajectory
                summaries[key] = summary
                await self.episodes.put(key, trajectory, job.task, summary)

        missing = [index for index, key in enumerate(job.keys) if key not in kept]
        parents = job.size - self._branches(job)
        await gather_or_cancel([run_and_store(index) for index in missing if index < parents])
        if later := [index for index in missing if index >= parents]:
            branches = await choose_branches(job, summaries, self.episodes.journals, self.config)
            await gather_or_cancel([run_and_store(index, branches.get(index)) for index in later])
        refusals = [each.error for each in attempts if isinstance(each.error, TaskError) and not each.trajectory.turns]
        if len(refusals) == job.size:
            await self.episodes.delete(summaries)
            return Group(skipped=str(refusals[0]))
        group = await self._score(job, trajectories, summaries)
        await self.episodes.tag(group.episodes, group.episodes.values())
        error = next((attempt.error for attempt in attempts if attempt.error), None)
        return replace(group, traceback=traceback_of(error)) if error else group

    def _branches(self, job: Job) -> int:
        return self.config.branches if job.trained else 0

    async def _outlast_outages(self, job: Job, index: int, branch: Branch | None) -> Attempt:
        """Every attempt has the same seed, so an outage does not give the policy a second draw."""
        attempt = await self.run_episode(job, index, branch)
        for retry, pause in enumerate(pauses(self.config.retries), 1):
            if not attempt.outage:
                break
            await asyncio.sleep(pause)
            attempt = await self.run_episode(job, index, branch)
            attempt.trajectory.counters["retries"] = attempt.summaries[0]["counters"]["retries"] = retry
        return attempt

    async def run_episode(self, job: Job, index: int, branch: Branch | None = None) -> Attempt:
        session = self.new_session(
            sampling=replace(job.sampling, seed=derive_seed(job.sampling.seed, index)),
            max_tokens=self.config.max_tokens,
            group_seed=derive_seed(job.sampling.seed) % 2**31,  # numpy's legacy seeding takes no more
        )
        session.in_training = job.trained
        session.log = await self._open_log(job, index, branch)
        has_rewards = not self.programs[job.program].rewards.is_empty
        try:
            async with holding(job.task, for_rewards=has_rewards) as holdings:
                returned, error = await self._run_agent(job, session)
        finally:
            if session.log.journal:
                session.log.journal.release()
        if session.log.left_parent_early:
            warn_of_leaving_early()
        if session.log.has_diverged or session.log.left_parent_early:
            session.counters["unrepeatable"] = 1
        attempt = Attempt.of(job, session, returned, error)
        if attempt.outage and not isinstance(attempt.error, EngineError):  # What its tools gave may be gone with them.
            await self.episodes.journals.delete([job.keys[index]])
        holdings.trajectories += attempt.trajectories
        if has_rewards and holdings.items:
            for summary in attempt.summaries:
                summary["needs_workspace"] = True
        return attempt

    async def _open_log(self, job: Job, index: int, branch: Branch | None) -> EpisodeLog:
        """It has a journal only if something may read that: a resumed run, or a branch."""
        if not (self.episodes.store.outlasts_a_kill or self._branches(job)):
            return EpisodeLog()
        journal = await self.episodes.journals.open(job.keys[index])
        journal.tags["group"] = job.group
        if branch and not journal.earlier:
            return EpisodeLog(journal, branch.begin(journal))
        return EpisodeLog(journal, journal.earlier)

    async def _run_agent(self, job: Job, session: BaseSession) -> tuple[Any, Exception | None]:
        """What the agent returned, or the error that it raised."""
        agent = self.programs[job.program].agent
        timeout = self.config.episode_timeout
        try:
            with self.host.expose(session, trained=job.trained) if self.host else nullcontext():
                return await _play(agent, session, copy.deepcopy(job.task), timeout), None
        except DeadlineExceeded:
            if (silence := session.engine_watch.longest_silence) > HANG_SHARE * timeout:
                return None, EngineError(f"the engine gave no token for {silence:.1f} s, and the episode timed out")
            session.finish(StopReason.TIMEOUT)
        except ContextFull:
            session.finish(StopReason.MAX_TOKENS)
        except ConfigError:
            raise
        except Exception as error:
            return None, error
        return None, None

    async def _score(self, job: Job, trajectories: dict[str, Trajectory], summaries: dict[str, Summary]) -> Group:
        episodes = by_episode(summaries)
        in_order = {key: summaries[key] for episode in job.keys for key in sorted(episodes[episode])}
        program = self.programs[job.program]
        scorer = GroupScorer(program.rewards, program.needs_reward, self.config.retries)
        return await scorer.score(job.task, trajectories, in_order)


def _kept_episodes(job: Job) -> dict[str, dict[str, Summary]]:
    """The stored episodes that need not be played again, in order, each with its seats."""
    whole = whole_episodes(job.stored)
    return {
        key: dict(sorted(whole[key].items()))
        for key in job.keys
        if key in whole and not any(map(_runs_again, whole[key].values()))
    }


def _all_seats(episodes: Mapping[str, Mapping[str, Summary]]) -> dict[str, Summary]:
    return {key: summary for seats in episodes.values() for key, summary in seats.items()}


def _runs_again(stored: Summary) -> bool:
    """Whether a stored episode was left out before it ended. One that only lacks its score is just scored again."""
    ended_early = stored["stop_reason"] == StopReason.ERROR or not stored["turns"]
    return ended_early and stored_outcome(stored) == Outcome.LEFT_OUT


async def _play(agent: Agent, session: BaseSession, task: Task, timeout: float) -> Any:
    """When the run stops, the agent gets a moment to close its env before the process goes."""
    playing: list[Any] = []

    def start() -> Any:
        session.engine_watch.clock = Clock.current()
        return agent(session, task)

    async def play() -> Any:
        playing.append(asyncio.current_task())
        return await start()

    try:
        return await call(play if is_async(agent) else start, timeout=timeout)
    except asyncio.CancelledError:
        if playing:
            await asyncio.wait(playing, timeout=CLEANUP_SECONDS)
        raise
