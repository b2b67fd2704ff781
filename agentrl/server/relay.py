"""Requests arrive on a thread of their own and run on the agents' event loop.

An agent that waits for its server without yielding to that loop can never be served. From here it can be told so.
"""

import asyncio
import concurrent.futures
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from agentrl.errors import ConfigError
from agentrl.server.conversation import PLAYING, Conversation
from agentrl.server.directory import Directory
from agentrl.server.errors import ApiError
from agentrl.server.guard import refusal

OWN_BLOCK_SECONDS = 5.0
"""How long a request waits for a loop that its own agent holds."""
ANY_BLOCK_SECONDS = 120.0
BLOCKED = (
    "an async agent is blocking the event loop that must answer its call to session.base_url. Make the agent a plain "
    "`def`, which runs on a thread, or use an async client and asyncio.create_subprocess_exec"
)


@dataclass
class Relay:
    app: ASGIApp
    directory: Directory
    loop: asyncio.AbstractEventLoop
    thread: int
    """The thread that runs `loop`."""
    _waits: bool = True
    """Only the first blocked request waits: the other agents of a step would each hold the loop as long again."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        here = asyncio.get_running_loop()
        claim: concurrent.futures.Future[None] = concurrent.futures.Future()

        async def answer() -> None:
            if claim.set_running_or_notify_cancel():
                await self.app(scope, partial(_call_on, here, receive), partial(_call_on, here, send))

        work = _call_on(self.loop, answer)
        start = time.monotonic()
        conversation = self.directory.open.get(scope["path"].removeprefix("/sessions/").partition("/")[0])
        while conversation and not (claim.running() or work.done()):
            await asyncio.wait([work], timeout=0.1)
            if self._is_blocked(conversation, time.monotonic() - start) and claim.cancel():
                self._waits = False
                conversation.failure = ConfigError(BLOCKED)
                return await refusal(ApiError(400, BLOCKED, code="agent_blocks_server"), scope)(scope, receive, send)
        await work

    def _is_blocked(self, conversation: Conversation, waited: float) -> bool:
        """Whether to give up on the loop: it has long been held, or the agent that asks is what holds it."""
        if waited > ANY_BLOCK_SECONDS:
            return True
        if self._waits and waited < OWN_BLOCK_SECONDS:
            return False
        # Before Python 3.12, only the stack shows another thread's context. Under uvloop, not even that does.
        frames = traceback.walk_stack(sys._current_frames()[self.thread])
        handles = (frame.f_locals["self"] for frame, _ in frames if frame.f_code is asyncio.Handle._run.__code__)
        return any(handle._context.get(PLAYING) is conversation.play for handle in handles)


def _call_on(loop: asyncio.AbstractEventLoop, function: Callable[..., Any], *args: Any) -> "asyncio.Future[Any]":
    """Run an async function on another thread's event loop."""
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(function(*args), loop))
