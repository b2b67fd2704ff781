"""The sessions that outside programs create, from their start to the store."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from agentrl.errors import AgentRLError
from agentrl.messages import Message, Task
from agentrl.rollouts.base_session import BaseSession
from agentrl.rollouts.context_limit import ContextFull
from agentrl.rollouts.group import Group
from agentrl.rollouts.summary import session_summary, stored_summaries
from agentrl.server.conversation import Conversation, Directory, Memory
from agentrl.server.dispatcher import Dispatcher
from agentrl.server.errors import ApiError
from agentrl.server.feed import SessionFeed
from agentrl.store import Episode, Episodes
from agentrl.trajectory import StopReason

logger = logging.getLogger(__name__)

TIDY_SECONDS = 1.0
ROLLOUT = "rollout-"
"""How the keys of episodes from POST /rollouts begin."""


@dataclass(frozen=True, kw_only=True)
class _Purpose:
    group: str | None
    task: Task


class Sessions:
    def __init__(
        self,
        dispatcher: Dispatcher,
        new_session: Callable[[], BaseSession],
        episodes: Episodes,
        feed: SessionFeed | None = None,
    ) -> None:
        self.dispatcher, self.directory, self.feed = dispatcher, Directory(), feed
        self._new_session, self._episodes = new_session, episodes
        self._purposes: dict[str, _Purpose] = {}
        self._shared_memory = Memory()
        self._to_archive: list[str] = []
        self._warned = False
        dispatcher.metrics.open_sessions.set_function(lambda: len(self.directory.open))

    @property
    def training(self) -> bool:
        return self.feed is not None and not self.feed.closed

    async def restore(self) -> None:
        """Take over what an earlier server left. Rows that a step took, or an evaluation made, are the trainer's."""
        stored = await stored_summaries(self._episodes)
        self.archive_soon(
            [k for k, summary in stored.items() if summary.get("to_train") is False or k.startswith(ROLLOUT)]
        )
        pending = {
            key: summary for key, summary in stored.items() if summary.get("to_train") and not summary.get("taken")
        }
        if self.feed:
            for key in sorted(pending, key=lambda key: pending[key]["ended"]):
                self.feed.add(key, pending[key])

    def unrecorded(self) -> Conversation:
        return Conversation(self._new_session(), memory=self._shared_memory)

    def create(self, group: str | None, task: Task) -> Conversation:
        if len(self.directory.open) >= (limit := self.dispatcher.limits.max_sessions):
            raise ApiError(429, f"{limit} sessions are open already; finish some", code="too_many_sessions")
        feed = self.feed if self.training else None
        if feed and feed.compares and group is None:
            if not self._warned:
                logger.warning('sessions without a "group" have none to be compared with, so they are not trained on')
            self._warned, feed = True, None
        session = self._new_session()
        session.sampling = replace(session.sampling, seed=secrets.randbits(63))
        conversation = Conversation(session, trained=feed is not None, ready=feed.ready if feed else None)
        self.directory.add(conversation)
        self._purposes[conversation.id] = _Purpose(group=group, task=task)
        return conversation

    def reward(self, name: str, reward: float, turn: int | str) -> None:
        conversation = self.directory.find(name)
        if isinstance(turn, str) and turn not in conversation.turns:
            raise ApiError(400, f"this session has no reply with the id {turn!r:.80}", param="turn")
        conversation.session.reward_turn(reward, conversation.turns[turn] if isinstance(turn, str) else turn)
        conversation.last_used = time.monotonic()

    async def finish(
        self,
        name: str,
        reward: float | None,
        messages: list[Message] | None = None,
        error: str | None = None,
        outage: bool = False,
    ) -> dict[str, Any]:
        """End a session and store it. Returns the exported row."""
        conversation = self.directory.find(name)
        session, failure = conversation.session, conversation.failure
        if failure and not isinstance(failure, ContextFull):
            error = error or str(failure)
        if not error and outage:
            error = "the client reported an outage"
        if not error and not conversation.turns:
            error = "the session never called the model"
        reason = StopReason.ERROR if error else StopReason.MAX_TOKENS if failure else None
        if reason or messages is not None:
            session.finish(reason or session.trajectory().stop_reason, messages, error)
        return (await self._store(conversation, reward, "finished", outage)).exported()

    def archive_soon(self, keys: list[str]) -> None:
        """Archiving waits for the disk, so it is done for many at once. They are in the store's log meanwhile."""
        self._to_archive += keys

    async def keep_tidy(self) -> None:
        while True:
            await asyncio.sleep(TIDY_SECONDS)
            try:
                await self.tidy()
            except AgentRLError as error:  # a full disk, most likely; nothing is lost, and the next round tries again
                logger.warning("%s", error)

    async def tidy(self) -> None:
        limits = self.dispatcher.limits
        for conversation in list(self.directory.open.values()):
            if conversation.idle_seconds > limits.session_timeout and not conversation.closed:
                error = f"the session expired after {limits.session_timeout:g} idle seconds"
                conversation.session.finish(StopReason.TIMEOUT, error=error)
                await self._store(conversation, None, "expired")
        if self.feed:
            self.feed.close_idle_groups(limits.group_timeout, {each.group for each in self._purposes.values()})
            self._to_archive += self.feed.passed_over
            self.feed.passed_over.clear()
        if keys := self._to_archive[:]:
            await self._episodes.archive(keys)
            del self._to_archive[: len(keys)]

    def close(self) -> None:
        for conversation in self.directory.open.values():
            conversation.close()

    async def _store(
        self, conversation: Conversation, reward: float | None, fate: str, outage: bool = False
    ) -> Episode:
        key, purpose = conversation.id, self._purposes[conversation.id]
        conversation.close()
        trajectory = conversation.session.trajectory()
        if reward is not None:
            trajectory.reward = reward
        outage = outage or conversation.session.engine_watch.error is not None
        summary = session_summary(conversation.session, trajectory, purpose.group or key, "sessions", outage=outage)
        if conversation.trained or trajectory.reward is not None:
            # The feed applies the rule again once it has the whole group.
            trajectory.reward = (
                Group(episodes={key: summary | {"reward": trajectory.reward}}).counted().rewards.get(key)
            )
        summary |= {"reward": trajectory.reward, "to_train": conversation.trained, "ended": time.time()}
        self.directory.remove(key, fate)
        try:
            await self._episodes.put(key, trajectory, purpose.task, summary)
        except BaseException:
            self.directory.add(conversation)  # so that it can be finished again, once the disk has room
            raise
        del self._purposes[key]
        self.dispatcher.metrics.sessions.labels(trajectory.stop_reason.value).inc()
        if self.feed and conversation.trained:
            self.feed.add(key, summary)
        else:
            self.archive_soon([key])
        return Episode(key=key, task=purpose.task, trajectory=trajectory, tags=dict(summary))
