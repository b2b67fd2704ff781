"""Whether a vLLM server counts as lost, and when to try it again."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from agentrl.engines.protocol import EngineUnavailable
from agentrl.engines.vllm.client import Client
from agentrl.engines.vllm.hangs import HANG_SECONDS
from agentrl.errors import EngineError

OUTAGE_SECONDS = 10
"""Between attempts to reach a server that was given up. Requests meanwhile fail at once, and so can move."""


class ServerHealth:
    def __init__(self, client: Client, on_lost: Callable[[EngineError], None]) -> None:
        """`on_lost` is called at the start of each outage."""
        self._client = client
        self._on_lost = on_lost
        self._cause: EngineError | None = None
        self._retry_at = 0.0

    @property
    def is_lost(self) -> bool:
        return self._cause is not None

    def lose(self, error: EngineError) -> None:
        is_news = not self.is_lost
        self._cause = error
        self._retry_at = time.monotonic() + OUTAGE_SECONDS
        if is_news:
            self._on_lost(error)

    def recover(self) -> None:
        self._cause = None

    def check(self) -> None:
        """Raise if the server is lost, and it is too soon to try it again."""
        if self.is_lost and time.monotonic() < self._retry_at:
            raise EngineUnavailable(str(self._cause))

    async def vital(self, call: Awaitable[Any]) -> Any:
        """Await a call whose failure means the server is lost. If agentrl started it, it is restarted."""
        try:
            return await call
        except EngineUnavailable as error:
            self.lose(error)
            raise

    async def promptly(self, call: Awaitable[Any]) -> Any:
        """Await a call that takes at most one forward pass. If it takes longer, the server hangs."""
        seconds = HANG_SECONDS + self._client.pass_seconds
        try:
            return await asyncio.wait_for(call, seconds)
        except TimeoutError as error:
            hang = EngineUnavailable(f"vLLM at {self._client.url} hangs: it has answered nothing for {seconds:.0f} s")
            self.lose(hang)
            raise hang from error
