"""OpenAI's Chat Completions."""

from typing import Annotated, Any, Literal, Required

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, with_config
from typing_extensions import TypedDict

from agentrl.messages import Message
from agentrl.server.apis.base import (
    ANY_OBJECT,
    Json,
    OpenAIRequest,
    Reasoning,
    Shape,
    StopString,
    Thinking,
    new_id,
)
from agentrl.server.apis.tools import BuiltInTool, Custom, Function, hosted_kinds, type_of
from agentrl.server.conversation import Call, Conversation
from agentrl.server.errors import ApiError
from agentrl.server.limits import MAX_CHOICES
from agentrl.server.toolset import Toolset


@with_config(ConfigDict(extra="allow"))
class ChatMessage(TypedDict, total=False):
    role: Required[Literal["system", "developer", "user", "assistant", "tool"]]
    content: str | list[Json] | None
    tool_calls: list[Json] | None
    tool_call_id: str | None
    function_call: None
    audio: None


class ChatFunction(Shape):
    HINTS = ("cache_control",)
    type: Literal["function"] = "function"
    spec: Function = Field(alias="function")


class ChatCustom(Shape):
    type: Literal["custom"]
    spec: Custom = Field(alias="custom")


ChatTool = Annotated[
    Annotated[ChatFunction, Tag("function")]
    | Annotated[ChatCustom, Tag("custom")]
    | Annotated[BuiltInTool, Tag("built-in")],
    Discriminator(lambda tool: type_of(tool, ("function", "custom"), "function")),
]


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"]
    tools: list[ChatFunction | ChatCustom]


class AllowedChoice(BaseModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class NamedSchema(BaseModel):
    schema_: Json = Field(ANY_OBJECT, alias="schema")


class ResponseFormat(Shape):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @property
    def answer_schema(self) -> Json | None:
        if self.type != "json_schema":
            return ANY_OBJECT if self.type == "json_object" else None
        if self.json_schema is None:
            raise ApiError(400, "response_format.json_schema is missing", param="response_format.json_schema")
        return self.json_schema.schema_


class TemplateSwitches(Shape):
    """How vLLM's and SGLang's clients turn thinking on or off."""

    enable_thinking: bool | None = None
    thinking: bool | None = None


class StreamOptions(Shape):
    HINTS = ("include_obfuscation",)
    include_usage: bool | None = None


class ChatRequest(OpenAIRequest):
    HINTS = (*OpenAIRequest.HINTS, "store", "prediction", "verbosity")
    NEUTRAL = {  # noqa: RUF012 (a ClassVar of Shape)
        "frequency_penalty": [0],
        "presence_penalty": [0],
        "repetition_penalty": [1],
        "min_p": [0],
        "logit_bias": [{}],
        "modalities": [["text"]],
    }
    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[ChatTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ChatFunction | ChatCustom | AllowedChoice | None = None
    web_search_options: Json | None = None
    response_format: ResponseFormat | None = None
    reasoning_effort: str | None = None
    thinking: Thinking | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: TemplateSwitches | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int | None = Field(None, ge=1, le=MAX_CHOICES)
    stop: StopString | Annotated[list[StopString], Field(max_length=16)] | None = None
    logprobs: bool | None = None
    stream_options: StreamOptions | None = None

    def call(self, conversation: Conversation) -> Call:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs=true", param="top_logprobs")
        tools = self.tools or []
        toolset = Toolset(tool.spec.client_tool() for tool in tools if not isinstance(tool, BuiltInTool))
        choice: Any = self.tool_choice or "auto"
        if isinstance(choice, AllowedChoice):
            toolset = toolset.only(tool.spec.name for tool in choice.allowed_tools.tools)
            choice = choice.allowed_tools.mode
        schema = self.response_format.answer_schema if self.response_format else None
        return Call(
            id=new_id("chatcmpl-"),
            messages=with_function_calls(self.messages),
            toolset=toolset,
            hosted_tools=hosted_kinds(tools) + ([] if self.web_search_options is None else ["web_search"]),
            tool_choice=choice if isinstance(choice, str) else {"name": choice.spec.name},
            sampling=self.sampling(self.max_completion_tokens or self.max_tokens, schema, self.parallel_tool_calls),
            thinking=self._thinking(),
            stop=[self.stop] if isinstance(self.stop, str) else self.stop or (),
            n=self.n or 1,
            top_logprobs=self.top_logprobs or 0,
        )

    def _thinking(self) -> bool | None:
        """Providers spell it in several ways. The most direct one that is given holds."""
        switches = self.chat_template_kwargs or TemplateSwitches()
        shapes = (self.thinking, self.reasoning, Reasoning(effort=self.reasoning_effort))
        wishes = [switches.enable_thinking, switches.thinking, self.enable_thinking]
        wishes += [shape.is_on for shape in shapes if shape]
        return next((wish for wish in wishes if wish is not None), None)


def with_function_calls(messages: list[ChatMessage]) -> list[Message]:
    """The messages, with each call of a custom tool as the function call that the model knows."""

    def function_call(call: Json) -> Json:
        if not isinstance(custom := call.get("custom"), dict):
            return call
        return {"id": call.get("id"), "name": custom.get("name"), "arguments": {"input": custom.get("input")}}

    return [
        {**message, "tool_calls": list(map(function_call, message.get("tool_calls") or ()))} for message in messages
    ]
