"""Replies in the shape of OpenAI's Chat Completions."""

from agentrl.chat.reply import CallDelta
from agentrl.rollouts.base_session import Reply
from agentrl.server.apis.base import Json
from agentrl.server.apis.chat_completions import ChatRequest
from agentrl.server.apis.writers import Writer
from agentrl.server.conversation import Delta, TextDelta
from agentrl.server.errors import ApiError
from agentrl.server.toolset import text_argument


class ChatWriter(Writer):
    request: ChatRequest

    def whole(self, replies: list[Reply]) -> Json:
        choices = []
        for index, reply in enumerate(replies):
            message = dict(reply.message)
            if calls := message.get("tool_calls"):
                message["content"] = message["content"] or None
                message["tool_calls"] = [self._client_call(call["id"], **call["function"]) for call in calls]
            choices.append({"index": index, "message": message} | self._ending(reply))
        return self._envelope("chat.completion", choices) | _usage(replies)

    def begin(self) -> None:
        for index in range(self.call.n):
            self._chunk(index, {"role": "assistant", "content": ""})

    def text_delta(self, choice: int, delta: TextDelta) -> None:
        self._chunk(choice, {"content" if delta.kind == "content" else "reasoning_content": delta.text})

    def delta(self, choice: int, delta: Delta) -> None:
        """A custom tool's call waits for the end: this API could not tell a client that a part of its text is void."""
        if not (isinstance(delta, CallDelta) and self.call.toolset.called(delta.name).takes_text):
            super().delta(choice, delta)

    def call_delta(self, choice: int, delta: CallDelta, is_first: bool) -> None:
        piece: Json = {"function": {"arguments": delta.arguments}}
        if is_first:
            piece = self._client_call(delta.id, delta.name, delta.arguments)
        if is_first or delta.arguments:
            self._chunk(choice, {"tool_calls": [{"index": len(self._sent_calls[choice]), **piece}]})

    def end(self, replies: list[Reply]) -> None:
        for index, reply in enumerate(replies):
            for delta in self.remaining_calls(index, reply):
                super().delta(index, delta)
            self._chunk(index, {}, **self._ending(reply))
        if self.request.stream_options and self.request.stream_options.include_usage:
            self.emit(self._envelope("chat.completion.chunk", []) | _usage(replies))
        self.emit("[DONE]")

    def fail(self, error: ApiError) -> None:
        self.emit(error.for_openai())

    def _client_call(self, call_id: str, name: str, arguments: str) -> Json:
        if self.call.toolset.called(name).takes_text:
            return {"id": call_id, "type": "custom", "custom": {"name": name, "input": text_argument(arguments)}}
        return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}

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
