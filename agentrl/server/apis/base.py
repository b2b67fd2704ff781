"""What the three APIs share: how a request becomes a `Call`, and how replies become JSON or events."""

import json
import logging
import secrets
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from agentrl.messages import ToolSchema
from agentrl.rollouts.base_session import Reply
from agentrl.rollouts.session import Session
from agentrl.server.conversation import Call, Conversation
from agentrl.server.errors import ApiError

logger = logging.getLogger(__name__)

Json = dict[str, Any]
StopString = Annotated[str, Field(max_length=1000)]


class Shape(BaseModel):
    """A field that is not declared is refused, unless it is null, in `HINTS`, or has one of its `NEUTRAL` values."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    HINTS: ClassVar[tuple[str, ...]] = ()
    """These cannot change a reply."""
    NEUTRAL: ClassVar[dict[str, list[Any]]] = {}

    @model_validator(mode="after")
    def _refuse_the_rest(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value is not None and name not in self.HINTS and value not in (neutral := self.NEUTRAL.get(name, [])):
                instead = f", or send {json.dumps(neutral[0])}" if neutral else ""
                raise ApiError.unsupported(name, f"leave it out{instead}")
        return self


class Function(Shape):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = Field(None, description="Accepted, since frameworks send it by default, but not enforced.")

    def shown(self) -> ToolSchema:
        """The schema for the prompt. It is spelled alike for all APIs, so that they give the same tokens."""
        if self.strict:
            _warn_of_strict()
        given = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": {name: value for name, value in given.items() if value is not None}}


@cache
def _warn_of_strict() -> None:
    logger.warning("a tool is marked strict, but decoding is not constrained: its arguments may not fit its schema")


class ModelRequest(Shape, ABC):
    model: str | None = Field(None, description="Any name. There is one model.")
    tools: list[Any] | None = None
    stream: bool | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=0)
    seed: int | None = None

    def sampling(self, max_new_tokens: int | None) -> Json:
        return self.model_dump(include={"temperature", "top_p", "top_k", "seed"}) | {"max_new_tokens": max_new_tokens}

    def check_parallel(self, allowed: bool | None, param: str) -> None:
        if self.tools and allowed is False:
            raise ApiError.unsupported(param, "the model cannot be held to one call, so leave it out")

    @abstractmethod
    def call(self, conversation: Conversation) -> Call: ...


class OpenAIRequest(ModelRequest):
    """What OpenAI's two APIs have in common."""

    HINTS: ClassVar[tuple[str, ...]] = (
        *("metadata", "user", "safety_identifier", "service_tier"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    )
    parallel_tool_calls: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)


def check_detail(image: object) -> None:
    if isinstance(image, dict) and image.get("detail") not in (None, "auto"):
        raise ApiError.unsupported("detail", 'the model\'s processor sets the resolution, so send "auto"')


@dataclass
class Writer(ABC):
    """Writes the answer to one call: with `whole`, or as events with `begin`, `delta`, and `end` or `fail`."""

    request: Any
    call: Call
    conversation: Conversation
    model: str
    created: int = field(default_factory=lambda: int(time.time()))
    _events: list[str] = field(default_factory=list)

    @abstractmethod
    def whole(self, replies: list[Reply]) -> Json: ...

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def delta(self, choice: int, kind: str, text: str) -> None: ...

    @abstractmethod
    def end(self, replies: list[Reply]) -> object: ...

    @abstractmethod
    def fail(self, error: ApiError) -> None: ...

    def emit(self, data: Json | str) -> None:
        """Add a server-sent event, named after its type if it has one."""
        if self.request.stream:
            name = f"event: {data['type']}\n" if isinstance(data, dict) and "type" in data else ""
            self._events.append(f"{name}data: {data if isinstance(data, str) else json.dumps(data)}\n\n")

    def flush(self) -> str:
        text = "".join(self._events)
        self._events.clear()
        return text

    def logprobs(self, reply: Reply) -> list[Json]:
        """One for each sampled token, the stop token included. An endpoint gives no tokens."""
        session = self.conversation.session
        if not isinstance(session, Session):
            return []

        def entry(token_id: int, logprob: float) -> Json:
            text = session.chat_format.codec.decode([token_id])
            encoded = [] if "\ufffd" in text else list(text.encode())  # The bytes of half a character are not known.
            return {"token": text, "bytes": encoded, "logprob": max(logprob, -9999.0)}

        return [
            entry(token.id, token.logprob) | {"top_logprobs": [entry(*other) for other in token.alternatives]}
            for token in reply.tokens
        ]


@dataclass
class BlockWriter(Writer):
    """For the APIs whose reply is a list of blocks. A whole reply is the last state of a stream that is not sent."""

    blocks: list[Json] = field(default_factory=list)
    """Those that are complete."""
    _kind: str | None = None
    _texts: list[str] = field(default_factory=list)

    def whole(self, replies: list[Reply]) -> Json:
        for kind, key in (("reasoning", "reasoning_content"), ("content", "content")):
            if text := replies[0].message.get(key):
                self.delta(0, kind, text)
        return self.end(replies)

    def delta(self, choice: int, kind: str, text: str) -> None:
        if kind != self._kind:
            self._close(None)
            self._kind = kind
            self._texts = []
            self.open_text(kind)
        self._texts.append(text)
        self.add_text(kind, text)

    def end(self, replies: list[Reply]) -> Json:
        [reply] = replies
        calls = reply.message.get("tool_calls", [])
        if not calls and not reply.message["content"]:
            self.delta(0, "content", "")  # so that the turn is in the history that the client sends next
        self._close(reply)
        for call in calls:
            self.blocks.append(self.tool_call(call))
        return self.conclude(reply)

    def _close(self, reply: Reply | None) -> None:
        if self._kind:
            self.blocks.append(self.close_text(self._kind, "".join(self._texts), reply))

    @abstractmethod
    def open_text(self, kind: str) -> None: ...

    @abstractmethod
    def add_text(self, kind: str, text: str) -> None: ...

    @abstractmethod
    def close_text(self, kind: str, text: str, reply: Reply | None) -> Json:
        """`reply` is given with its last text."""

    @abstractmethod
    def tool_call(self, call: Json) -> Json: ...

    @abstractmethod
    def conclude(self, reply: Reply) -> Json: ...
