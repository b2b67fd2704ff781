"""What a tool may know about the episode that calls it."""

from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any

from agentrl.messages import Task


@dataclass(frozen=True, kw_only=True)
class ToolContext:
    """A parameter with this type hint is filled in by agentrl and hidden from the model."""

    task: Task = field(default_factory=dict)
    seed: int = 0
    """Equal in all episodes of a group."""
    state: dict[Any, Any] = field(default_factory=dict)
    """Starts empty in each episode, and is shared by its tools."""
    cleanup: AsyncExitStack = field(default_factory=AsyncExitStack)
    """Unwound when the episode ends, however it ends: `context.cleanup.callback(connection.close)`."""
