"""The sessions that outside programs create, from their start to the store."""

import asyncio
import logging
import secrets
import time
from dataclasses import replace
from functools import partial
from typing import Annotated
from weakref import WeakValueDictionary

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from agentrl.errors import AgentRLError, EngineError
from agentrl.messages import Message
from agentrl.rollouts.attempt import NEVER_CALLED
from agentrl.rollouts.base_session import BaseSession
from agentrl.rollouts.context_limit import ContextFull
from agentrl.rollouts.episode_log import digest_of
from agentrl.rollouts.group import Group
from agentrl.rollouts.summary import session_summary, stored_summaries, summary_of
from agentrl.rollouts.worker import AgentLoopWorker
from agentrl.server.apis.base import Json
from agentrl.server.apis.chat_completions import ChatMessage
from agentrl.server.conversation import Conversation
from agentrl.server.directory import Directory
from agentrl.server.dispatcher import Dispatcher
from agentrl.server.errors import ApiError
from agentrl.server.feed import SessionFeed
from agentrl.server.gate import GroupName
from agentrl.server.memory import new_memory
from agentrl.server.receipts import Receipts
from agentrl.server.session_log import SessionLog
from agentrl.store import Episode
from agentrl.trajectory import StopReason

logger = logging.getLogger(__name__)

TIDY_SECONDS = 1.0
SOURCE = "sessions"
"""The source that metrics name for the episodes of clients."""
ROLLOUT = "rollout-"
"""How the keys of episodes from POST /rollouts begin."""
TOO_STALE = "too_stale"
"""A counter, in the episode of a session that a step went on without."""
Reward = Annotated[float, Field(ge=-1e12, le=1e12, strict=True)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class SessionStart(Body):
    group: str | None = Field(
        default=None, min_length=1, max_length=256, validation_alias=AliasChoices("group", "group_id")
    )
    role: str | None = Field(default=None, description="Its seat. It is compared with the same seat in its group.")
    task: Json = Field(default_factory=dict, description="Kept with the episode.")


class TurnReward(Body):
    reward: Reward
    turn: int | str = Field(default=-1, description="The id of a reply, or its index.")


class Finish(Body):
    reward: Reward | None = Field(default=None, description="By default, the sum of the turns' rewards.")
    messages: list[ChatMessage] | None = Field(default=None, description="The final history.")
    error: str | None = Field(
        default=None, max_length=10_000, description="Why the agent failed. It counts against the policy."
    )
    outage: bool = Field(default=False, description="The policy was not at fault. The session is then left out.")


class Sessions:
    def __init__(self, dispatcher: Dispatcher, worker: AgentLoopWorker, feed: SessionFeed | None) -> None:
        self.dispatcher = dispatcher
        self.directory = Directory()
        self.feed = feed
        self._worker = worker
        self._starts: dict[str, SessionStart] = {}
        self._receipts = Receipts(worker.episodes)
        self._finishing: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._shared_memory = new_memory()
        self._to_archive: list[str] = []
        self._has_warned_of_no_group = False
        dispatcher.metrics.open_sessions.set_function(lambda: len(self.directory.open))

    @property
    def training(self) -> bool:
        return self.feed is not None and not self.feed.closed

    async def restore(self) -> None:
        """Take over what an earlier server left. Rows that a step took, or an evaluation made, are the trainer's."""
        stored = await stored_summaries(self._worker.episodes)
        self.archive_soon([key for key in stored if stored[key].get("to_train") is False or key.startswith(ROLLOUT)])
        journals = self._worker.episodes.journals
        await journals.delete_under(ROLLOUT)
        for key, tags in (await journals.tags()).items():
            if "finished" in tags:
                self._receipts.by_session[key] = tags
                self.directory.remove(key, "finished")
            elif "group" in tags:  # the journal of an evaluation's episode
                continue
            elif key in stored:  # the server stopped between storing the episode and its receipt
                await self._receipts.issue(key, None)
                self.directory.remove(key, "finished")
            else:
                await self._reopen(key)
        # Last, since a step begins as soon as it has its groups, and must know which open sessions to wait for.
        pending = [key for key, summary in stored.items() if summary.get("to_train") and not summary.get("taken")]
        if self.feed:
            for key in sorted(pending, key=lambda key: stored[key]["ended"]):
                self.feed.add(key, stored[key])

    def unrecorded(self) -> Conversation:
        return Conversation(self._new_session(seed=None), memory=self._shared_memory)

    async def create(self, start: SessionStart) -> Conversation:
        if len(self.directory.open) >= (limit := self.dispatcher.limits.max_sessions):
            raise ApiError(429, f"{limit} sessions are open already; finish some", code="too_many_sessions")
        feed = self.feed if self.training else None
        if feed and feed.compares and start.group is None:
            if not self._has_warned_of_no_group:
                logger.warning('sessions without a "group" have none to be compared with, so they are not trained on')
            self._has_warned_of_no_group = True
            feed = None
        seed = secrets.randbits(63)
        conversation = self._open(secrets.token_hex(16), start, seed, trained=feed is not None)
        conversation.log = SessionLog(self._worker.episodes.journals.new(conversation.id), conversation.session)
        conversation.log.note("start", start=start.model_dump(), seed=seed, trained=conversation.trained)
        self.directory.add(conversation)
        self._starts[conversation.id] = start
        await conversation.log.save()
        return conversation

    async def reward(self, name: str, reward: float, turn: int | str) -> None:
        conversation = self.directory.find(name)
        if isinstance(turn, str) and turn not in conversation.turns:
            raise ApiError(400, f"this session has no reply with the id {turn!r:.80}", param="turn")
        turn = conversation.turns[turn] if isinstance(turn, str) else turn
        conversation.session.reward_turn(reward, turn)
        conversation.last_used = time.monotonic()
        assert conversation.log
        conversation.log.note("reward", reward=reward, turn=turn)
        await conversation.log.save()

    async def finish(self, name: str, body: Finish, messages: list[Message] | None) -> Episode:
        """End a session and store it. `messages` are the body's, normalised. The same request may come again."""
        request = digest_of([body.reward, body.error, body.outage, messages])
        async with self._finishing.setdefault(name, asyncio.Lock()):
            if episode := await self._receipts.answer(name, request):
                return episode
            episode = await self._finish(name, body, messages)
            await self._receipts.issue(name, request)
            return episode

    async def _finish(self, name: str, body: Finish, messages: list[Message] | None) -> Episode:
        conversation = self.directory.find(name)
        session = conversation.session
        error = body.error
        if conversation.failure and not isinstance(conversation.failure, ContextFull):
            error = error or str(conversation.failure)
        if not error and body.outage:
            error = "the client reported an outage"
        if not error and not conversation.turns:
            error = NEVER_CALLED
        if error or conversation.failure:
            session.finish(StopReason.ERROR if error else StopReason.MAX_TOKENS, messages, error)
        elif messages is not None:
            session.finish(session.trajectory().stop_reason, messages, error)
        return await self._store(conversation, body.reward, "finished", body.outage)

    def archive_soon(self, keys: list[str]) -> None:
        """Queue episodes for `tidy`. Archiving waits for the disk, so it is done for many at once."""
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
                await self._worker.episodes.journals.delete([conversation.id])
            elif conversation.log and not conversation.closed:
                await conversation.log.save()  # a reply that was withdrawn
        await self._receipts.expire(limits.session_timeout)
        if self.feed:
            self.feed.tidy({each: self._starts[key].group for key, each in self.directory.open.items()})
            self._to_archive += self.feed.passed_over
            self.feed.passed_over.clear()
        if keys := self._to_archive[:]:
            await self._worker.episodes.archive(keys)
            del self._to_archive[: len(keys)]

    def close(self) -> None:
        for conversation in self.directory.open.values():
            conversation.close()

    def _open(self, key: str, start: SessionStart, seed: int, trained: bool) -> Conversation:
        session = self._new_session(seed)
        if start.role is not None:
            session = session.role(start.role)
        conversation = Conversation(session, trained=trained and self.training, id=key)
        if self.feed and conversation.trained:
            conversation.ready = partial(self.feed.admit, conversation, GroupName(start.group, session.role_name))
        return conversation

    async def _reopen(self, key: str) -> None:
        """Rebuild a session that was open when an earlier server stopped."""
        journal = await self._worker.episodes.journals.open(key)
        if not journal.earlier:
            return
        first, *entries = journal.earlier
        start = SessionStart(**first["start"])
        conversation = self._open(key, start, first["seed"], first["trained"])
        log = SessionLog(journal, conversation.session)
        try:
            await log.replay(conversation, entries)
        except AgentRLError as error:
            logger.warning("the open session %s is lost: %s", key, error)
            await self._worker.episodes.journals.delete([key])
            return
        conversation.log = log
        self.directory.add(conversation)
        self._starts[key] = start
        session = conversation.session
        version = summary_of(session.trajectory(), key, SOURCE)["version"]
        if self.feed and conversation.trained and version is not None:
            self.feed.readmit(conversation, GroupName(start.group, session.role_name), version)

    def _new_session(self, seed: int | None) -> BaseSession:
        config = self._worker.config
        sampling = replace(config.episode_sampling(), seed=seed)
        return self._worker.new_session(sampling=sampling, max_tokens=config.max_tokens)

    async def _store(
        self, conversation: Conversation, reward: float | None, fate: str, outage: bool = False
    ) -> Episode:
        key = conversation.id
        start = self._starts[key]
        conversation.close()
        conversation.last_used = time.monotonic()  # so that a step waits while it is stored
        trajectory = conversation.session.trajectory()
        if reward is not None:
            trajectory.reward = reward
        is_late = self.feed is not None and key in self.feed.late
        if is_late:
            trajectory.counters[TOO_STALE] = 1
        outage = outage or conversation.session.engine_watch.error is not None
        outage = outage or isinstance(conversation.failure, EngineError)  # the watch forgets in a restart
        summary = session_summary(conversation.session, trajectory, start.group or key, SOURCE, outage=outage)
        if conversation.trained or trajectory.reward is not None:
            # The feed applies the rule again once it has the whole group.
            group = Group(episodes={key: summary | {"reward": trajectory.reward}})
            trajectory.reward = group.counted().rewards.get(key)
        summary |= {"reward": trajectory.reward, "to_train": conversation.trained and not is_late, "ended": time.time()}
        self.directory.remove(key, fate)
        try:
            await self._worker.episodes.put(key, trajectory, start.task, summary)
        except BaseException:
            self.directory.add(conversation)  # so that it can be finished again, once the disk has room
            raise
        del self._starts[key]
        self.dispatcher.metrics.sessions.labels(trajectory.stop_reason.value).inc()
        if self.feed and conversation.trained:
            self.feed.add(key, summary)
        else:
            self.archive_soon([key])
        return Episode(key=key, task=start.task, trajectory=trajectory, tags=dict(summary))
