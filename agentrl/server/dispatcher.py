"""The one path of a model call: admit it, sample, and pass what comes to an API's writer."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from starlette.responses import Response

from agentrl.chat import plain_messages
from agentrl.errors import AgentRLError
from agentrl.messages import Message
from agentrl.rollouts.base_session import Reply
from agentrl.rollouts.session import Session
from agentrl.server.apis.base import ModelRequest
from agentrl.server.apis.writers import Writer
from agentrl.server.conversation import Call, Conversation, Delta, OnChoiceDelta, session_ended
from agentrl.server.errors import ApiError
from agentrl.server.http_responses import Stream, json_response
from agentrl.server.limits import Limits
from agentrl.server.metrics import Metrics
from agentrl.server.noise import without_headers
from agentrl.server.notices import Notices


class Dispatcher:
    """Answers the model calls of one server, within its limits."""

    def __init__(self, *, model: str, limits: Limits) -> None:
        self.model = model
        self.limits = limits
        self.metrics = Metrics()
        self.queued = 0
        self._notices = Notices()
        self.metrics.queue.set_function(lambda: self.queued)

    async def answer(self, conversation: Conversation, request: ModelRequest, writer_class: type[Writer]) -> Response:
        call = await self._call(conversation, request)
        self._notices.review(request, call, conversation)
        writer = writer_class(request, call, conversation, self.model)
        if request.stream:
            return Stream(self._events(conversation, call, writer), "text/event-stream")
        whole = writer.whole(await self._replies(conversation, call, None))
        await conversation.save(call)
        return json_response(whole)

    async def count_tokens(self, conversation: Conversation, request: ModelRequest) -> int:
        """The length of a request's prompt. Nothing is sampled or recorded."""
        session = conversation.session
        if not isinstance(session, Session):
            raise ApiError.unsupported("counting tokens", "an endpoint's tokenizer is not known")
        call = await self._call(conversation, request)
        tools = [] if call.tool_choice == "none" else call.toolset.schemas
        session.context_limit.check_characters(call.messages, tools)
        conversation.last_used = time.monotonic()
        return await asyncio.to_thread(
            session.chat_format.with_thinking(call.thinking).prompt_length, call.messages, tools
        )

    async def plain(self, messages: list[Any]) -> list[Message]:
        """Turn a client's images into data URLs, so that no later code reads a path or a URL for it."""
        paths = self.limits.allow_image_paths
        urls = self.limits.allow_image_urls
        normalise = partial(plain_messages, without_headers(messages), allow_paths=paths, allow_urls=urls)
        return await asyncio.to_thread(normalise) if paths or urls else normalise()

    @contextmanager
    def admit(self, count: int) -> Iterator[None]:
        if self.queued + count > self.limits.max_queue:
            raise ApiError(429, f"the queue holds at most {self.limits.max_queue} replies", code="queue_full")
        self.queued += count
        try:
            yield
        finally:
            self.queued -= count

    async def _call(self, conversation: Conversation, request: ModelRequest) -> Call:
        call = request.call(conversation)
        return replace(call, messages=await self.plain(call.messages))

    async def _replies(self, conversation: Conversation, call: Call, on_delta: OnChoiceDelta | None) -> list[Reply]:
        with self.admit(call.n), self.metrics.seconds.time():
            task = conversation.start(call, on_delta)
            try:
                await asyncio.wait([task])
                if task.cancelled():
                    raise session_ended()
                replies = task.result()
            except BaseException:
                task.cancel()
                conversation.withdraw(call.id)
                raise
        self.metrics.calls.inc()
        self.metrics.tokens.labels("prompt").inc(replies[0].prompt_tokens)
        self.metrics.tokens.labels("sampled").inc(sum(len(reply.tokens) for reply in replies))
        return replies

    async def _events(self, conversation: Conversation, call: Call, writer: Writer) -> AsyncGenerator[str, None]:
        """Nothing is sent before the first delta, so a call that cannot start fails with a status of its own."""
        deltas: asyncio.Queue[tuple[int, Delta] | None] = asyncio.Queue()
        task = asyncio.create_task(self._replies(conversation, call, lambda *delta: deltas.put_nowait(delta)))
        task.add_done_callback(lambda _: deltas.put_nowait(None))
        try:
            if not (delta := await deltas.get()):
                task.result()
            writer.begin()
            while delta:
                writer.delta(*delta)
                if deltas.empty():
                    yield writer.flush()
                delta = await deltas.get()
            try:
                writer.end(task.result())
                await conversation.save(call)
            except AgentRLError as cause:
                error = ApiError.of(cause)
                self.metrics.errors.labels(error.status).inc()
                writer.fail(error)
        except BaseException:
            task.cancel()
            conversation.withdraw(call.id)
            raise
        yield writer.flush()
