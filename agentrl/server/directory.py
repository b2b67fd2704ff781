"""Finding a conversation by the id in its URL."""

from cachetools import FIFOCache

from agentrl.server.conversation import Conversation
from agentrl.server.errors import ApiError


class Directory:
    """The open conversations by id. The latest ids to end are known too, so that a repeated request gets an answer."""

    def __init__(self) -> None:
        self.open: dict[str, Conversation] = {}
        self._ended = FIFOCache[str, str](maxsize=100_000)

    def add(self, conversation: Conversation) -> None:
        self.open[conversation.id] = conversation

    def remove(self, name: str, fate: str = "ended") -> None:
        self.open.pop(name, None)
        self._ended[name] = fate

    def find(self, name: str) -> Conversation:
        if name in self.open:
            return self.open[name]
        if fate := self._ended.get(name):
            raise ApiError(409, f"this session has {fate}", code=f"session_{fate}")
        raise ApiError(404, "there is no such session", code="session_not_found")
