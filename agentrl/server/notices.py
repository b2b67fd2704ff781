"""Telling the user, once, what the server did not do as a client asked."""

import logging
from collections.abc import Iterable

from agentrl.rollouts.session import Session
from agentrl.server.apis.base import ModelRequest
from agentrl.server.conversation import Call, Conversation

logger = logging.getLogger(__name__)


class Notices:
    def __init__(self) -> None:
        self._said: set[str] = set()

    def review(self, request: ModelRequest, call: Call, conversation: Conversation) -> None:
        if names := self._new(request.hints()):
            logger.warning("these fields of a request are ignored, since a local model has no use for them: %s", names)
        if names := self._new(call.hosted_tools):
            logger.warning("these hosted tools are left out of the prompt, since nothing here can run them: %s", names)
        line = conversation.steadier.restless_line(call.messages)
        if line is not None and self._new(["a restless system prompt"]):
            logger.warning(
                "an agent's system prompt changes on every turn, so each turn is a new segment that is computed from "
                "the start. If the model needs this line, move it to the latest message: %.200r",
                line,
            )
        session = conversation.session
        if call.thinking is not None and isinstance(session, Session):
            chat = session.chat_format
            is_met = chat.can_think if call.thinking else chat.can_stop_thinking
            wish = "on" if call.thinking else "off"
            if not is_met and self._new([f"thinking {wish}"]):
                logger.warning("a request turns thinking %s, which this model's chat template cannot do", wish)

    def _new(self, names: Iterable[str]) -> str:
        """Those that have not been mentioned, as text. From now on they have been."""
        new = set(names) - self._said
        self._said |= new
        return ", ".join(sorted(new))
