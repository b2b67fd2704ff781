"""What a later request to the Responses API can name instead of sending it again."""

import json
from dataclasses import dataclass, field
from typing import Any

from cachetools import FIFOCache

from agentrl.messages import Message
from agentrl.server.limits import REMEMBERED_BYTES
from agentrl.server.toolset import ClientTool


@dataclass(frozen=True, kw_only=True)
class Remembered:
    """One response."""

    messages: list[Message] = field(default_factory=list)
    """The history that ends with it."""
    tools: list[ClientTool] = field(default_factory=list)
    """Those that were declared within that history."""
    output: list[dict[str, Any]] = field(default_factory=list)

    @property
    def size(self) -> int:
        return 1024 + len(json.dumps([self.messages, self.output, [tool.schema for tool in self.tools]]))


Memory = FIFOCache[str, Remembered]


def new_memory() -> Memory:
    """Holds responses by id. The oldest go first."""
    return FIFOCache(REMEMBERED_BYTES, lambda response: response.size)


def item_id(prefix: str, response_id: str, index: int) -> str:
    """An id for an output item, which says what response it is in."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def response_of(item: str) -> str:
    return "resp_" + item.partition("_")[2].rpartition("_")[0]
