"""What every session does, whatever answers it: follow the conversation, and keep its turns and their rewards."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, Literal

from agentrl.chat.history import History, Node, snapshot
from agentrl.chat.normalise import off_loop_if_images, plain_message, plain_messages, tool_schemas
from agentrl.chat.record import TurnRecord, segment_indices
from agentrl.chat.reply import OnDelta
from agentrl.errors import ConfigError, TaskError
from agentrl.messages import Message, ToolSchema
from agentrl.rollouts.context_limit import ContextLimit
from agentrl.rollouts.engine_watch import EngineWatch
from agentrl.rollouts.episode_log import EpisodeLog
from agentrl.rollouts.outcomes import FAILURES
from agentrl.rollouts.roles import checked_role
from agentrl.rollouts.transcript import transcript_of
from agentrl.sampling import Sampling, derive_seed
from agentrl.trajectory import Segment, StopReason, Token, Trajectory, Turn


@dataclass(frozen=True, kw_only=True)
class TurnRequest:
    """The arguments of one call to `complete`, normalised."""

    number: int
    path: list[Node]
    tools: list[ToolSchema]
    sampling: Sampling
    stop: list[str]
    tool_choice: str | dict[str, Any]
    top_logprobs: int
    on_delta: OnDelta | None
    on_call: Callable[[Any], None] | None
    thinking: bool | None
    keep: bool

    @property
    def manner(self) -> str:
        """All that decides the reply, besides the prompt and the seed."""
        return repr((replace(self.sampling, seed=None), self.stop, self.tool_choice, self.top_logprobs))


@dataclass(frozen=True, kw_only=True)
class Reply:
    message: Message
    finish: Literal["stop", "length"]
    prompt_tokens: int
    turn: int
    """This reply's index for `reward_turn`."""
    record: TurnRecord = field(repr=False, compare=False)
    tokens: list[Token] = field(default_factory=list)
    stop_string: str | None = None
    malformed: list[str] = field(default_factory=list)
    """One sentence for each call that could not be read. Its text stays in the message's content."""


@dataclass(kw_only=True)
class _Ending:
    stop_reason: StopReason | None = None
    messages: list[Message] | None = None
    error: str | None = None


class BaseSession(ABC):
    """Takes the whole history on every call, as OpenAI's API does. Calls may overlap, repeat or rewrite history."""

    def __init__(self, *, sampling: Sampling, max_tokens: int | None, group_seed: int) -> None:
        self.sampling = sampling
        self.max_tokens = max_tokens
        self.group_seed = group_seed
        self.role_name: str | None = None
        """None for the session that an agent is given."""
        self.seats: dict[str, BaseSession] = {}
        """The episode's named seats, in the order that they were taken. All of its sessions share this dict."""
        self.in_training = False
        """Whether the episode is played for training, and not for a rollout or an evaluation."""
        self.trained = True
        """False for a seat that was taken with `train=False`."""
        self.publish: Callable[[BaseSession], str] | None = None
        """Set by whatever can serve this episode over HTTP. It serves one of its seats, and returns the URL."""
        self.engine_watch = EngineWatch()
        self.log = EpisodeLog()
        self._counters: Counter[str] = Counter()
        self._history = History()
        self._turns: dict[Node, TurnRecord] = {}
        self._call_numbers = count()
        self._latest_prompt: list[Node] = []
        self._ending = _Ending()

    @property
    @abstractmethod
    def model_name(self) -> str: ...

    @abstractmethod
    async def _answer(self, request: TurnRequest) -> Reply:
        """Get the model's reply, and record it with `_add_turn`."""

    @abstractmethod
    def _sibling(self, sampling: Sampling) -> "BaseSession":
        """Make an empty session on the same model."""

    @abstractmethod
    def trajectory(self) -> Trajectory:
        """The record so far. It shares nothing that the session will change."""

    def role(self, name: str | int, train: bool = True) -> "BaseSession":
        """Get the session of one seat of this episode, which has its own conversation, reward and `base_url`.

        The same name gives the same seat. With `train=False`, the model still answers, but learns nothing from it.
        """
        name = checked_role(name)
        if name not in self.seats:
            seed = self.sampling.seed
            seat = self._sibling(replace(self.sampling, seed=None if seed is None else derive_seed(seed, "role", name)))
            seat.role_name = name
            seat.in_training = self.in_training
            seat.trained = bool(train)
            seat.seats = self.seats
            seat.publish = self.publish
            seat.engine_watch = self.engine_watch
            seat.log = self.log
            self.seats.setdefault(name, seat)  # another of the agent's threads may have come first
        if self.seats[name].trained != bool(train):
            raise ConfigError(f"the role {name!r} was taken with train={not train}; give the same `train` each time")
        return self.seats[name]

    async def chat(self, messages: Iterable[Any], tools: Iterable[Any] | None = None) -> Message:
        """Get the model's next message. It is trained on: the agent has seen it, so it had a part in the outcome."""
        return (await self.complete(messages, tools)).message

    async def complete(
        self,
        messages: Iterable[Any],
        tools: Iterable[Any] | None = None,
        *,
        sampling: Sampling | None = None,
        json_schema: dict[str, Any] | None = None,
        stop: Sequence[str] = (),
        tool_choice: str | dict[str, Any] = "auto",
        top_logprobs: int = 0,
        on_delta: OnDelta | None = None,
        on_call: Callable[[Any], None] | None = None,
        thinking: bool | None = None,
        keep: bool = True,
    ) -> Reply:
        """Like `chat`, with OpenAI's other options. `on_delta(kind, text)` gets content and reasoning as they come.

        `sampling` replaces all of the session's sampling settings, where `json_schema` only adds a schema to them.
        `on_call` gets each tool call as it comes. `thinking` overrides what the recipe's `template_kwargs` say.
        With `keep=False`, the reply is trained on only if a later call or `finish` quotes it, or it is rewarded.
        """
        sampling = sampling or self.sampling
        if json_schema is not None:
            sampling = replace(sampling, json_schema=json_schema)
        number = next(self._call_numbers)
        if self.in_training and self.trained:
            sampling = sampling.for_training(self.sampling)
        seed = self.sampling.seed if sampling.seed is None else sampling.seed
        stops = [stop] if isinstance(stop, str) else stop or ()
        request = TurnRequest(
            number=number,
            tools=[] if tool_choice == "none" else tool_schemas(tools),
            path=await self._follow(list(messages)),
            sampling=sampling if seed is None else replace(sampling, seed=derive_seed(seed, number)),
            stop=[text for text in stops if text],
            tool_choice=tool_choice,
            top_logprobs=top_logprobs,
            on_delta=on_delta,
            on_call=on_call,
            thinking=thinking,
            keep=keep,
        )
        return await self._answer(request)

    async def once(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function, sync or async, and record its result, which must be plain data.

        A resumed episode gets the record, and the function does not run again. A call that raised is not recorded.
        """
        return await self.log.call_once(function, args)

    def number_calls_from(self, number: int) -> None:
        """For rebuilding a session. A call's number decides its seed, and the ids of its tool calls."""
        self._call_numbers = count(number)

    def reward_turn(self, value: float, turn: int = -1) -> None:
        """Add to the reward of one reply, counted in the order that they returned. A rewarded reply is always kept."""
        turns = list(self._turns.values())
        if not -len(turns) <= turn < len(turns):
            raise ConfigError(f"cannot reward turn {turn}: the model has replied {len(turns)} times")
        turns[turn].reward = (turns[turn].reward or 0.0) + float(value)

    def withdraw(self, turn: int) -> None:
        """Leave out a reply that never reached the agent, as when a client has gone."""
        list(self._turns.values())[turn].keep = False

    def finish(self, stop_reason: StopReason, messages: Iterable[Any] | None = None, error: str | None = None) -> None:
        """Record how the episode ended. `messages` is the final history, with whatever followed the last reply.

        On the session that the agent was given, a failure is also that of every seat.
        """
        if self.role_name is None and stop_reason in FAILURES:
            for seat in list(self.seats.values()):
                seat.finish(stop_reason, error=error)
        self._ending.stop_reason = StopReason(stop_reason)
        self._ending.error = error
        if messages is not None:
            messages = list(messages)
            path = self._history.known_prefix(messages)
            plain = []
            with suppress(TaskError):  # An unusable message may be why the episode ended. Keep those before it.
                for message in messages[len(path) :]:
                    plain.append(plain_message(message))
            path = self._history.follow(path, messages[: len(path) + len(plain)], plain)
            self._ending.messages = [node.message for node in path]

    @property
    def base_url(self) -> str:
        """Where an OpenAI client reaches this session. Never None, for which a client would call OpenAI itself."""
        if self.publish is None:
            raise ConfigError("this session is not served over HTTP; run the agent through a recipe")
        return self.publish(self)

    @property
    def counters(self) -> Counter[str]:
        """Add to it freely; it goes into the trajectory. The session keeps `forks` and `discarded_replies`."""
        kept = self._kept_turns()
        own = {"forks": max(segment_indices(kept), default=0), "discarded_replies": len(self._turns) - len(kept)}
        for name, value in own.items():
            del self._counters[name]
            if value:
                self._counters[name] = value
        return self._counters

    @property
    def context_limit(self) -> ContextLimit:
        return ContextLimit(self.max_tokens, has_turns=bool(self._turns))

    @property
    def offered_tools(self) -> bool:
        return any(turn.tools for turn in self._turns.values())

    @property
    def called_tools(self) -> bool:
        return any(reply.message.get("tool_calls") for reply in self._turns)

    @property
    def fullest_reply(self) -> float:
        """The largest share of its own token limit that any reply used; 0 where tokens are not known."""
        return 0.0

    def count_tokens(self, text: str) -> int:
        """The length of `text` in tokens; 0 where tokens are not known."""
        return 0

    async def _follow(self, messages: list[Any]) -> list[Node]:
        """Find a conversation in the history, and add what is new."""
        if not messages:
            raise TaskError("a conversation needs at least one message")
        path = self._history.known_prefix(messages)
        new = messages[len(path) :]
        plain = await off_loop_if_images(new, lambda: plain_messages(new))
        self.context_limit.check_new_text(plain, self.count_tokens)
        self._latest_prompt = self._history.follow(path, messages, plain)
        self._ending = _Ending()
        return self._latest_prompt

    def _latest_turn(self, path: list[Node]) -> TurnRecord | None:
        return next((self._turns[node] for node in reversed(path) if node in self._turns), None)

    def _add_turn(self, request: TurnRequest, message: Message, parent: TurnRecord | None, was_cut: bool) -> TurnRecord:
        reply = self._history.add_reply(request.path[-1], message)
        self._turns[reply] = TurnRecord(
            number=request.number, parent=parent, reply=reply, tools=request.tools, was_cut=was_cut, keep=request.keep
        )
        return self._turns[reply]

    def _kept_turns(self) -> list[TurnRecord]:
        """The turns to train on, in the order that they started: those whose reply the agent has seen."""
        kept = (turn for turn in self._turns.values() if turn.keep or turn.reward is not None or turn.reply.used)
        return sorted(kept, key=lambda turn: turn.number)

    def _trajectory_of(self, segments: list[Segment], turns: list[Turn]) -> Trajectory:
        kept = self._kept_turns()
        untrained = {name: seat for name, seat in list(self.seats.items()) if not seat.trained and seat is not self}
        rewards = [turn.reward for turn in turns if turn.reward is not None]
        was_cut = bool(kept) and kept[-1].was_cut
        messages = self._messages()
        return Trajectory(
            messages=messages,
            segments=segments,
            turns=turns,
            stop_reason=self._ending.stop_reason or (StopReason.MAX_NEW_TOKENS if was_cut else StopReason.DONE),
            reward=sum(rewards) if rewards and math.isfinite(sum(rewards)) else None,
            counters=dict(self.counters),
            error=self._ending.error,
            role=self.role_name,
            untrained={name: seat._messages() for name, seat in untrained.items()},
            transcript=transcript_of([turn.reply for turn in kept], messages),
        )

    def _messages(self) -> list[Message]:
        """A copy of the conversation as the agent last saw it."""
        if self._ending.messages is not None:
            return snapshot(self._ending.messages)
        kept = self._kept_turns()
        return snapshot([node.message for node in (kept[-1].reply.path() if kept else self._latest_prompt)])
