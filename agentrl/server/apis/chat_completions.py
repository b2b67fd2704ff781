"""OpenAI's Chat Completions."""

from typing import Annotated, Literal, Required

from pydantic import ConfigDict, Field, with_config
from typing_extensions import TypedDict

from agentrl.rollouts.base_session import Reply
from agentrl.server.apis.base import Function, Json, OpenAIRequest, Shape, StopString, Writer, check_detail, new_id
from agentrl.server.conversation import Call, Conversation
from agentrl.server.errors import ApiError
from agentrl.server.limits import MAX_CHOICES


@with_config(ConfigDict(extra="allow"))
class ChatMessage(TypedDict, total=False):
    role: Required[Literal["system", "developer", "user", "assistant", "tool"]]
    content: str | list[Json] | None
    tool_calls: list[Json] | None
    tool_call_id: str | None
    function_call: None
    audio: None


class ChatTool(Shape):
    type: Literal["function"] = "function"
    function: Function


class ChatToolChoice(Shape):
    type: Literal["function"]
    function: Function


class StreamOptions(Shape):
    HINTS = ("include_obfuscation",)
    include_usage: bool | None = None


class ChatRequest(OpenAIRequest):
    HINTS = (*OpenAIRequest.HINTS, "store", "prediction")
    NEUTRAL = {  # noqa: RUF012 (a ClassVar of Shape)
        "frequency_penalty": [0],
        "presence_penalty": [0],
        "logit_bias": [{}],
        "modalities": [["text"]],
        "response_format": [{"type": "text"}],
    }
    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[ChatTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ChatToolChoice | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int | None = Field(None, ge=1, le=MAX_CHOICES)
    stop: StopString | Annotated[list[StopString], Field(max_length=16)] | None = None
    logprobs: bool | None = None
    stream_options: StreamOptions | None = None

    def call(self, conversation: Conversation) -> Call:
        self.check_parallel(self.parallel_tool_calls, "parallel_tool_calls")
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs=true", param="top_logprobs")
        for content in (message.get("content") for message in self.messages):
            for part in content if isinstance(content, list) else ():
                check_detail(part.get("image_url"))
        choice = self.tool_choice or "auto"
        return Call(
            id=new_id("chatcmpl-"),
            messages=self.messages,  # type: ignore[arg-type]
            tools=[tool.function.shown() for tool in self.tools or ()],
            tool_choice=choice if isinstance(choice, str) else {"name": choice.function.name},
            sampling=self.sampling(self.max_completion_tokens or self.max_tokens),
            stop=[self.stop] if isinstance(self.stop, str) else self.stop or (),
            n=self.n or 1,
            top_logprobs=self.top_logprobs or 0,
        )


class ChatWriter(Writer):
    request: ChatRequest

    def whole(self, replies: list[Reply]) -> Json:
        choices = []
        for index, reply in enumerate(replies):
            content = reply.message["content"] or (None if "tool_calls" in reply.message else "")
            choices.append({"index": index, "message": reply.message | {"content": content}} | self._ending(reply))
        return self._envelope("chat.completion", choices) | _usage(replies)

    def begin(self) -> None:
        for index in range(self.call.n):
            self._chunk(index, {"role": "assistant", "content": ""})

    def delta(self, choice: int, kind: str, text: str) -> None:
        self._chunk(choice, {"content" if kind == "content" else "reasoning_content": text})

    def end(self, replies: list[Reply]) -> None:
        for index, reply in enumerate(replies):
            for position, call in enumerate(reply.message.get("tool_calls", ())):
                self._chunk(index, {"tool_calls": [{"index": position, **call}]})
            self._chunk(index, {}, **self._ending(reply))
        if self.request.stream_options and self.request.stream_options.include_usage:
            self.emit(self._envelope("chat.completion.chunk", []) | _usage(replies))
        self.emit("[DONE]")

    def fail(self, error: ApiError) -> None:
        self.emit(error.for_openai())

    def _chunk(self, index: int, delta: Json, **ending: object) -> None:
        choice = {"index": index, "delta": delta, "finish_reason": None, **ending}
        self.emit(self._envelope("chat.completion.chunk", [choice]))

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {"id": self.call.id, "object": kind, "created": self.created, "model": self.model, "choices": choices}

    def _ending(self, reply: Reply) -> Json:
        called = reply.finish == "stop" and "tool_calls" in reply.message
        logprobs = {"content": self.logprobs(reply)} if self.request.logprobs else None
        return {"finish_reason": "tool_calls" if called else reply.finish, "logprobs": logprobs}


def _usage(replies: list[Reply]) -> Json:
    prompt = replies[0].prompt_tokens
    sampled = sum(len(reply.tokens) for reply in replies)
    return {"usage": {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}}
