"""A `Session` that is reached over HTTP, and the call that every API's request becomes."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from agentrl.chat.reply import CallDelta
from agentrl.concurrency import gather_or_cancel
from agentrl.errors import EngineError
from agentrl.messages import Message
from agentrl.rollouts.base_session import BaseSession, Reply
from agentrl.rollouts.constraints import grammar_for
from agentrl.rollouts.context_limit import ContextFull, PromptTooLong
from agentrl.rollouts.session import Session
from agentrl.sampling import Sampling, derive_seed
from agentrl.server.errors import ApiError
from agentrl.server.limits import MAX_CALLS_PER_SESSION
from agentrl.server.memory import Memory, new_memory
from agentrl.server.noise import Steadier
from agentrl.server.toolset import ClientTool, Toolset

if TYPE_CHECKING:
    from agentrl.server.session_log import SessionLog


class TextDelta(NamedTuple):
    kind: str
    """Either "content" or "reasoning"."""
    text: str


Delta = TextDelta | CallDelta
OnChoiceDelta = Callable[[int, Delta], None]
"""Gets the choice's index too."""


@dataclass(eq=False)
class Play:
    """One run of a recipe's agent. It has a conversation for each of its roles."""

    has_ended: bool = False


PLAYING: ContextVar[Play] = ContextVar("play")


@dataclass(frozen=True, kw_only=True)
class Call:
    id: str
    messages: list[Message]
    toolset: Toolset
    lasting_tools: list[ClientTool] = field(default_factory=list)
    """Those that carry over to a request that names this one as the previous."""
    hosted_tools: Sequence[str] = ()
    """The kinds of tools that were left out, since only a provider could run them."""
    tool_choice: str | dict[str, Any] = "auto"
    sampling: dict[str, Any] = field(default_factory=dict)
    """Fields of `Sampling`. Where one is None, the session's own holds."""
    thinking: bool | None = None
    stop: Sequence[str] = ()
    n: int = 1
    top_logprobs: int = 0


@dataclass(eq=False)
class Conversation:
    """A session, and the calls that clients make to it."""

    session: BaseSession
    trained: bool = False
    memory: Memory = field(default_factory=new_memory)
    ready: Callable[[], Awaitable[object]] | None = None
    """Each call waits for this."""
    play: Play = field(default_factory=Play)
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    log: "SessionLog | None" = None
    """Lets the session of an outside agent survive a restart."""

    def __post_init__(self) -> None:
        self.turns: dict[str, int] = {}
        """The index of each reply for `Session.reward_turn`, by the id that its client got."""
        self.failure: Exception | None = None
        """What ended the latest call, if that would have ended an episode in process."""
        self.unconfirmed: str | None = None
        """After a restart, the last call that was answered. Its client may not have got the answer."""
        self.closed = False
        self.steadier = Steadier()
        self.last_used = time.monotonic()
        self._running: set[asyncio.Task[list[Reply]]] = set()
        self._started_replies = 0
        self._choices: defaultdict[str, list[Reply]] = defaultdict(list)
        """The replies that each call has sampled, by its id."""

    def base_url(self, server: str) -> str:
        return f"{server}/sessions/{self.id}/v1"

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self._running else time.monotonic() - self.last_used

    def start(self, call: Call, on_delta: OnChoiceDelta | None) -> "asyncio.Task[list[Reply]]":
        if self.closed:
            raise session_ended()
        if self._started_replies + call.n > MAX_CALLS_PER_SESSION:
            raise ApiError(400, f"a session takes at most {MAX_CALLS_PER_SESSION} calls; finish it")
        task = asyncio.create_task(self._complete(call, self._sampling(call), on_delta))
        self._started_replies += call.n
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    def withdraw(self, call_id: str) -> None:
        """Do not train on a call's replies, since its client did not get them whole."""
        if self.log and call_id in self._choices:
            self.log.note("withdrawn", call=call_id)
        for reply in self._choices.pop(call_id, ()):
            self.session.withdraw(reply.turn)
        self.turns.pop(call_id, None)

    def add_reply(self, call_id: str, reply: Reply, dropped: list[str]) -> None:
        """`dropped` has the ids of its tool calls that began to stream, and turned out to be broken."""
        self._choices[call_id].append(reply)
        self.steadier.remember(reply.message, dropped)

    async def save(self, call: Call) -> None:
        """Log a call that was answered. Its client must not get the answer before this returns."""
        if not self.log or self.closed:
            return
        if call.id in self.memory:
            self.log.note_response(call, self._choices[call.id][0], self.memory[call.id])
        try:
            await self.log.save()
        except asyncio.CancelledError:
            self.withdraw(call.id)
            raise

    def close(self) -> None:
        """Cancel running calls and refuse new ones, so that the record no longer changes."""
        self.closed = True
        for task in self._running:
            task.cancel()

    async def _complete(self, call: Call, sampling: Sampling, on_delta: OnChoiceDelta | None) -> list[Reply]:
        messages = self.steadier.messages(call.messages, call.toolset)
        tools = self.steadier.tools(call.toolset.schemas)

        async def complete(index: int) -> Reply:
            dropped: list[str] = []

            def on_text(kind: str, text: str) -> None:
                assert on_delta
                on_delta(index, TextDelta(kind, text))

            def on_call(delta: CallDelta) -> None:
                assert on_delta
                if delta.state == "dropped":
                    dropped.append(delta.id)
                on_delta(index, delta)

            reply = await self.session.complete(
                messages,
                tools,
                sampling=sampling,
                stop=call.stop,
                tool_choice=call.tool_choice,
                thinking=call.thinking,
                top_logprobs=call.top_logprobs,
                on_delta=on_text if on_delta else None,
                on_call=on_call if on_delta else None,
            )
            self.add_reply(call.id, reply, dropped)
            if self.log:
                self.log.note_reply(call, sampling, reply, dropped)
            return reply

        try:
            self.session.context_limit.check_characters(call.messages, tools)
            if self.ready:
                if not self.turns and isinstance(self.session, Session):  # A bad schema is refused before the wait.
                    chat = self.session.chat_format.with_thinking(call.thinking)
                    await grammar_for(chat, sampling, [] if call.tool_choice == "none" else tools, call.tool_choice, "")
                await self.ready()
            # A session takes the last reply to start for the answer, and a client most likely took the first choice.
            choices = [complete(index) for index in reversed(range(call.n))]
            replies = [await choices[0]] if call.n == 1 else (await gather_or_cancel(choices))[::-1]
        except (ContextFull, PromptTooLong, EngineError) as error:
            self.failure = error
            if self.log:
                self.log.note_failure(error)
                await self.log.save()
            raise
        finally:
            self.last_used = time.monotonic()
        self.failure = None
        self._withdraw_if_repeated(replies[0])
        self.turns[call.id] = replies[0].turn
        if self.log:
            self.log.note("answered", call=call.id, turn=replies[0].turn)
        return replies

    def _withdraw_if_repeated(self, reply: Reply) -> None:
        """A client that asks the same again after a restart has not seen the first answer."""
        earlier = self._choices.get(self.unconfirmed or "")
        if self.unconfirmed and earlier and earlier[0].record.reply.parent is reply.record.reply.parent:
            self.withdraw(self.unconfirmed)
            self.unconfirmed = None

    def _sampling(self, call: Call) -> Sampling:
        own = self.session.sampling
        asked = vars(own) | {name: value for name, value in call.sampling.items() if value is not None}
        # Anything smaller picks the likeliest token too, and would round to 0 in the sampler.
        temperature = asked["temperature"] if asked["temperature"] >= 1e-5 else 0.0
        asked.update(temperature=temperature, top_p=max(asked["top_p"], 1e-9))
        sampling = Sampling(**asked)
        if not self.trained:
            return sampling
        sampling = sampling.for_training(own)
        # One fixed seed would make a group's episodes equal, which leaves nothing to learn.
        return sampling if sampling.seed == own.seed else replace(sampling, seed=derive_seed(own.seed, sampling.seed))


def session_ended() -> ApiError:
    return ApiError(409, "this session has ended", code="session_ended")
