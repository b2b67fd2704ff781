"""One episode's conversation with the model: messages in, a message out, and an exact record of the tokens."""

import asyncio
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from agentrl.chat import ChatFormat, plain_messages, record
from agentrl.chat.capabilities import short_id
from agentrl.chat.continuation import Sampled
from agentrl.chat.history import History, Node, snapshot
from agentrl.chat.normalise import chosen_tool, plain_message, tool_schemas
from agentrl.chat.parsing import Parsed
from agentrl.chat.record import Context, Step
from agentrl.chat.streaming import OnDelta, ReplyStream, StopStringFound
from agentrl.engines.protocol import Engine, Generation, Request, RequestTooLong
from agentrl.errors import AgentRLError, ConfigError, TaskError
from agentrl.messages import Message, ToolSchema, text_of
from agentrl.rollouts.engine_watch import EngineWatch
from agentrl.sampling import Sampling, derive_seed
from agentrl.trajectory import StopReason, Token, Trajectory

T = TypeVar("T")

SUSPECT_CHARACTERS_PER_TOKEN = 8
"""Text that is longer than this, for each token of the context, is measured before it is encoded."""
MEASURED_AT_ONCE = 2**15


class PromptTooLong(TaskError):
    """The first prompt leaves no room for a reply."""


class ContextFull(AgentRLError):
    """A later prompt leaves no room for a reply. The turns so far stand, and nothing of this one is recorded."""


@dataclass(frozen=True, kw_only=True)
class Reply:
    message: Message
    tokens: list[Token]
    finish: Literal["stop", "length"]
    prompt_tokens: int
    stop_string: str | None
    malformed: list[str]
    """One sentence for each call that could not be read. Its text stays in the message's content."""
    turn: int
    """This reply's index for `Session.reward_turn`."""


@dataclass(kw_only=True)
class _Ending:
    stop_reason: StopReason | None = None
    messages: list[Message] | None = None
    error: str | None = None


class Session:
    """Takes the whole history on every call, as OpenAI's API does, and encodes only what is new.

    Calls may overlap, repeat or rewrite history. Where the model's own reply is recognised, its sampled ids are used.
    """

    def __init__(
        self,
        engine: Engine,
        chat_format: ChatFormat,
        *,
        sampling: Sampling = Sampling(),  # noqa: B008 (frozen)
        max_tokens: int | None = None,
        group_seed: int = 0,
    ) -> None:
        self.engine = engine
        self.chat_format = chat_format
        self.sampling = sampling
        self.max_tokens = max_tokens
        self.group_seed = group_seed
        self.publish: Callable[[], str] | None = None
        """Set by whatever can serve this session over HTTP. It does so, and returns the URL."""
        self.engine_watch = EngineWatch()
        self._counters: Counter[str] = Counter()
        self._history = History()
        self._steps: dict[Node, Step] = {}
        self._calls_started = 0
        self._latest_prompt: list[Node] = []
        self._ending = _Ending()

    @property
    def base_url(self) -> str:
        """Where an OpenAI client reaches this session. Never None, for which a client would call OpenAI itself."""
        if self.publish is None:
            raise ConfigError("this session is not served over HTTP; run the agent through a recipe")
        return self.publish()

    @property
    def model_name(self) -> str:
        return self.chat_format.tokenizer.name_or_path or "policy"

    @property
    def reasons(self) -> bool:
        """Whether the model's replies have a part for reasoning."""
        return bool(self.chat_format.parser(with_calls=False).reasoning)

    def count_tokens(self, text: str) -> int:
        return len(self.chat_format.codec.encode(text))

    @property
    def counters(self) -> Counter[str]:
        """Add to it freely; it goes into the trajectory. The session keeps `forks` and `discarded_replies`."""
        kept = record.kept(self._steps.values())
        counts = {"forks": record.count_segments(kept) - 1, "discarded_replies": len(self._steps) - len(kept)}
        for name, count in counts.items():
            self._counters.pop(name, None)
            self._counters.update({name: count} if count > 0 else {})
        return self._counters

    @property
    def fullest_reply(self) -> float:
        """The largest share of its own token limit that any reply used."""
        return max((len(step.ids) / step.limit for step in record.kept(self._steps.values())), default=0.0)

    @property
    def offered_tools(self) -> bool:
        return any(step.tools for step in self._steps.values())

    @property
    def called_tools(self) -> bool:
        return any(reply.message.get("tool_calls") for reply in self._steps)

    async def chat(self, messages: Iterable[Any], tools: Iterable[Any] | None = None) -> Message:
        """Every reply that this returns is trained on: the agent has seen it, so it had a part in the outcome."""
        return (await self.complete(messages, tools)).message

    async def complete(
        self,
        messages: Iterable[Any],
        tools: Iterable[Any] | None = None,
        *,
        sampling: Sampling | None = None,
        stop: Sequence[str] = (),
        tool_choice: str | dict[str, Any] = "auto",
        top_logprobs: int = 0,
        on_delta: OnDelta | None = None,
        keep: bool = True,
    ) -> Reply:
        """Like `chat`, with OpenAI's other options. `on_delta(kind, text)` gets content and reasoning as they come.

        With `keep=False`, the reply is trained on only if a later call or `finish` quotes it, or it is rewarded.
        """
        number, chat, stop = self._number_call(), self.chat_format, [stop] if isinstance(stop, str) else stop
        schemas = [] if tool_choice == "none" else tool_schemas(tools)
        parser = chat.parser(with_calls=bool(schemas))
        prefill = self._prefill(tool_choice, schemas)
        path = await self._follow(list(messages))
        context = await self._context(path, schemas, prefill)
        prompt, images = context.flatten()
        sampling = self._fitted(sampling or self.sampling, len(prompt), number)
        request = Request(
            prompt=prompt,
            sampling=sampling,
            stop_ids=chat.stop_ids,
            images=images,
            top_logprobs=top_logprobs,
            streamed=bool(stop or on_delta),
        )

        opening = parser.opened_by(context.added.ending) + prefill
        stream = ReplyStream(chat, parser, opening=opening, stop=[*filter(None, stop)], on_delta=on_delta)
        generation = await self._generate(request, stream, path[-1])
        ids = [token.id for token in generation.tokens]
        text, stop_token = chat.decode_reply(ids, stopped=generation.finish == "stop" and not stream.stop_string)
        said = stream.text if stream.stop_string else text
        if generation.finish == "length":
            said = said.rstrip("\ufffd")  # Half of a character.
        parsed = parser.parse(opening + said, schemas, stop_token)
        stream.close(parsed)

        node = self._history.add_reply(path[-1], _message(parsed, id_seed=(len(path), number)))
        self._steps[node] = Step(
            number=number,
            asked=path[-1],
            reply=node,
            tools=schemas,
            context=context,
            tokens=generation.tokens,
            ids=ids,
            sampled=Sampled(prefill + text, stop_token),
            temperature=sampling.logprob_temperature,
            limit=sampling.max_new_tokens,
            was_cut=generation.finish == "length",
            keep=keep,
        )
        return Reply(
            message=node.handed_out or {},
            tokens=list(generation.tokens),
            finish=generation.finish,
            prompt_tokens=len(prompt),
            stop_string=stream.stop_string,
            malformed=parsed.malformed,
            turn=len(self._steps) - 1,
        )

    def reward_turn(self, value: float, turn: int = -1) -> None:
        """Add to the reward of one reply, counted in the order that they returned. A rewarded reply is always kept."""
        steps = list(self._steps.values())
        if not -len(steps) <= turn < len(steps):
            raise ConfigError(f"cannot reward turn {turn}: the model has replied {len(steps)} times")
        steps[turn].reward = (steps[turn].reward or 0.0) + float(value)

    def withdraw(self, turn: int) -> None:
        """Leave out a reply that never reached the agent, as when a client has gone."""
        list(self._steps.values())[turn].keep = False

    def finish(self, stop_reason: StopReason, messages: Iterable[Any] | None = None, error: str | None = None) -> None:
        """Record how the episode ended. `messages` is the final history, with whatever followed the last reply."""
        self._ending.stop_reason, self._ending.error = StopReason(stop_reason), error
        if messages is not None:
            messages = list(messages)
            path = self._history.known_prefix(messages)
            plain = []
            with suppress(TaskError):  # An unusable message may be why the episode ended. Keep those before it.
                for message in messages[len(path) :]:
                    plain.append(plain_message(message))
            path = self._history.follow(path, messages[: len(path) + len(plain)], plain)
            self._ending.messages = [node.message for node in path]

    def trajectory(self) -> Trajectory:
        """The record so far. It shares nothing that the session will change."""
        steps = record.kept(self._steps.values())
        segments, turns = record.lay_out(steps)
        messages = self._ending.messages
        if messages is None:
            messages = [node.message for node in (steps[-1].reply.path() if steps else self._latest_prompt)]
        rewards = [turn.reward for turn in turns if turn.reward is not None]
        was_cut = bool(steps) and steps[-1].was_cut
        trajectory = Trajectory(
            messages=snapshot(messages),
            segments=segments,
            turns=turns,
            stop_reason=self._ending.stop_reason or (StopReason.MAX_NEW_TOKENS if was_cut else StopReason.DONE),
            reward=sum(rewards) if rewards and math.isfinite(sum(rewards)) else None,
            counters=dict(self.counters),
            error=self._ending.error,
        )
        return trajectory.read_by(self.chat_format and self.chat_format.tokenizer)

    async def _generate(self, request: Request, stream: ReplyStream, asked: Node) -> Generation:
        def on_token(token: Token) -> None:
            heard()
            if request.streamed:
                stream.on_token(token)

        with self.engine_watch.request(asked) as heard:
            try:
                return await self.engine.generate(request, on_token)
            except StopStringFound:
                return Generation(tokens=stream.tokens, finish="stop")
            except RequestTooLong as error:
                raise self._no_room(str(error)) from None

    def _no_room(self, why: str) -> AgentRLError:
        return ContextFull(why) if self._steps else PromptTooLong(why)

    def _refuse_huge(self, messages: list[Message]) -> None:
        """Encoding megabytes at once takes gigabytes. So long text is counted in pieces, until it is too much."""
        texts = [text_of(message) for message in messages]
        size = sum(map(len, texts))
        if self.max_tokens is None or size <= SUSPECT_CHARACTERS_PER_TOKEN * self.max_tokens:
            return
        tokens = 0
        for text in texts:
            for start in range(0, len(text), MEASURED_AT_ONCE):
                tokens += self.count_tokens(text[start : start + MEASURED_AT_ONCE])
                if tokens > self.max_tokens:
                    raise self._no_room(f"{size} new characters leave no room for a reply within {self.max_tokens}")

    def _number_call(self) -> int:
        self._calls_started += 1
        return self._calls_started - 1

    async def _follow(self, messages: list[Any]) -> list[Node]:
        if not messages:
            raise TaskError("a conversation needs at least one message")
        path = self._history.known_prefix(messages)
        new = messages[len(path) :]
        plain = await _aside_if_pictured(new, lambda: plain_messages(new))
        self._refuse_huge(plain)
        path = self._history.follow(path, messages, plain)
        self._latest_prompt, self._ending = path, _Ending()
        return path

    def _last_step(self, path: list[Node]) -> tuple[int, Step | None]:
        """The model's latest reply in a conversation, and where it stands."""
        found = ((at, self._steps[path[at]]) for at in reversed(range(len(path))) if path[at] in self._steps)
        return next(found, (0, None))

    async def _context(self, path: list[Node], tools: list[ToolSchema], prefill: str) -> Context:
        chat, messages = self.chat_format, [node.message for node in path]
        at, step = self._last_step(path)
        parent, added = None, None
        if step and step.tools == tools:
            added = await _aside_if_pictured(messages[at:], lambda: chat.encode_tail(messages, at, step.sampled, tools))
            parent = step if added else None
        if added is None:
            added = await _aside_if_pictured(messages, lambda: chat.encode(messages, tools))
        if prefill:
            added = replace(added, ids=added.ids + chat.codec.encode(prefill, "\n"))
        return Context(parent=parent, added=added)

    def _prefill(self, tool_choice: str | dict[str, Any], tools: list[ToolSchema]) -> str:
        if tool_choice in ("auto", "none"):
            return ""
        names = [tool["function"]["name"] for tool in tools]
        if tool_choice == "required" and names:
            return self.chat_format.call_opening(names[0] if len(names) == 1 else None)
        name = chosen_tool(tool_choice)
        if name not in names:
            raise ConfigError(f"tool_choice asks for {name!r:.80}, but the tools are {names}")
        return self.chat_format.call_opening(name)

    def _fitted(self, sampling: Sampling, prompt_tokens: int, number: int) -> Sampling:
        room = sampling.max_new_tokens if self.max_tokens is None else self.max_tokens - prompt_tokens
        if room < 1:
            raise self._no_room(
                f"a prompt of {prompt_tokens} tokens leaves no room for a reply within {self.max_tokens}"
            )
        seed = self.sampling.seed if sampling.seed is None else sampling.seed
        seed = None if seed is None else derive_seed(seed, number)
        return replace(sampling, max_new_tokens=min(room, sampling.max_new_tokens), seed=seed)


async def _aside_if_pictured(messages: Sequence[Any], work: Callable[[], T]) -> T:
    """Pictures take long enough to stall other episodes, so that work goes to a thread. Text is quicker in place."""
    contents = (message.get("content") for message in messages if isinstance(message, dict))
    return work() if all(isinstance(content, str | None) for content in contents) else await asyncio.to_thread(work)


def _message(parsed: Parsed, id_seed: object) -> Message:
    calls: dict[str, dict[str, Any]] = {}
    for call in parsed.calls:
        # Where the model writes its own ids, the results must quote them.
        own = isinstance(call["id"], str) and re.fullmatch(r"[\w:.-]{1,64}", call["id"]) and call["id"] not in calls
        call_id = call["id"] if own else short_id(id_seed, len(calls))
        calls[call_id] = {"id": call_id, "function": call}
    reply = {"content": parsed.content, "reasoning_content": parsed.reasoning, "tool_calls": list(calls.values())}
    return plain_message({"role": "assistant", **reply})
