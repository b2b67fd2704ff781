"""What a tool may know about the episode that calls it."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any

from agentrl.calling import DeadlineExceeded, OwnThread, call, is_async
from agentrl.messages import Task

CLOSE_TIMEOUT = 30.0
_GRACE = 1.0


@dataclass(frozen=True, kw_only=True)
class ToolContext:
    """A parameter with this type hint is filled in by agentrl and hidden from the model."""

    task: Task = field(default_factory=dict)
    seed: int = 0
    """Equal in all episodes of a group."""
    state: dict[Any, Any] = field(default_factory=dict)
    """Starts empty in each episode, and is shared by its tools."""
    thread: OwnThread = field(default_factory=OwnThread)
    """Runs all the sync code that can reach the episode's state, as a sqlite connection or a browser needs."""
    _closers: AsyncExitStack = field(default_factory=AsyncExitStack, init=False)

    def on_close(self, function: Callable[[], Any]) -> None:
        """Call a function, sync or async, when the episode ends, however it ends. The last one added runs first."""
        self._closers.push_async_callback(self.close_with, function)

    async def aclose(self) -> None:
        await self._closers.aclose()

    async def close_with(self, function: Callable[[], Any]) -> None:
        """Call a closing function on the episode's thread, or on another if a cancelled call still blocks that."""
        thread: OwnThread | None = self.thread
        if not is_async(function):
            try:
                await call(lambda: None, timeout=_GRACE, thread=thread)
            except DeadlineExceeded:
                thread = None
        await call(function, timeout=CLOSE_TIMEOUT, thread=thread)
