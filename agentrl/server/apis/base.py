"""What the three APIs' requests share: which fields are carried out, ignored or refused."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from agentrl.server.conversation import Call, Conversation
from agentrl.server.errors import ApiError

Json = dict[str, Any]
StopString = Annotated[str, Field(max_length=1000)]

ANY_OBJECT = {"type": "object"}


class Shape(BaseModel):
    """A field that is not declared is refused, unless it is null, in `HINTS`, or has one of its `NEUTRAL` values."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    HINTS: ClassVar[tuple[str, ...]] = ()
    """A local model has no use for these, and ignoring them misleads no client."""
    NEUTRAL: ClassVar[dict[str, list[Any]]] = {}

    @model_validator(mode="after")
    def _refuse_the_rest(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value is not None and name not in self.HINTS and value not in (neutral := self.NEUTRAL.get(name, [])):
                instead = f", or send {json.dumps(neutral[0])}" if neutral else ""
                raise ApiError.unsupported(name, f"leave it out{instead}")
        return self

    def hints(self) -> Iterator[str]:
        """The names of the ignored fields that were given, here and in the shapes inside."""
        yield from (name for name, value in (self.model_extra or {}).items() if value and name in self.HINTS)
        for name, value in vars(self).items():
            for inner in value if isinstance(value, list) else [value]:
                if isinstance(inner, Shape):
                    yield from (f"{name}.{hint}" for hint in inner.hints())


class Thinking(Shape):
    """Anthropic's switch. Other providers take it in Chat Completions too."""

    HINTS = ("budget_tokens", "display", "block_binding", "clear_thinking")
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]

    @property
    def is_on(self) -> bool | None:
        return {"enabled": True, "disabled": False}.get(self.type)


class Reasoning(Shape):
    HINTS = ("summary", "generate_summary", "context", "mode", "experimental", "max_tokens")
    effort: str | None = None
    enabled: bool | None = None

    @property
    def is_on(self) -> bool | None:
        return self.enabled if self.effort is None else self.effort not in ("none", "minimal", "disable")


class ModelRequest(Shape, ABC):
    model: str | None = Field(None, description="Any name. There is one model.")
    stream: bool | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    seed: int | None = None

    def sampling(self, max_new_tokens: int | None, json_schema: Json | None, parallel_calls: bool | None) -> Json:
        """The fields of `Sampling` that the request asks for."""
        return {
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k and max(self.top_k, 0),  # vLLM's clients say -1 for every token.
            "seed": self.seed,
            "max_new_tokens": max_new_tokens,
            "json_schema": json_schema,
            "parallel_tool_calls": parallel_calls,
        }

    @abstractmethod
    def call(self, conversation: Conversation) -> Call: ...


class OpenAIRequest(ModelRequest):
    """What OpenAI's two APIs have in common."""

    HINTS: ClassVar[tuple[str, ...]] = (
        *("metadata", "client_metadata", "user", "safety_identifier", "service_tier"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_control"),
    )
    parallel_tool_calls: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    reasoning: Reasoning | None = None


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)
