"""Rendering only the recent messages of a long history, where a template is shown not to look further back."""

from collections.abc import Callable

from agentrl.messages import INSTRUCTING_ROLES, Message

SHORT_HISTORY = 8
"""Up to this many messages, the whole history is always rendered."""
_PADDINGS = {0: 0, 16: 64, 80: 192}
"""By the length of history from which a trial is needed: how many messages pad that trial's conversation."""


class RecencyTrials:
    """Remembers whether a template gave the same result for recent messages as for a whole conversation.

    One that shows only the last twenty messages, say, passes a short trial. So a long history also gets a long one.
    """

    def __init__(self) -> None:
        self._passed: dict[int, bool] = {}

    def pass_for(self, length: int, trial: Callable[[int], bool]) -> bool:
        """Whether it passes each trial that a history of this length needs. `trial` takes the padding."""
        paddings = [padding for needed_from, padding in _PADDINGS.items() if length >= needed_from]
        for padding in paddings:
            if padding not in self._passed:
                self._passed[padding] = trial(padding)
        return all(self._passed[padding] for padding in paddings)


def recent(history: list[Message], new: list[Message]) -> list[Message]:
    """The opening instructions, the last user turn, and as much after it as the new messages could change.

    A user turn can change every reply since the one before; a tool result is compared with the last exchange only.
    So no message is rendered more than a few times, however long the episode.
    """

    def last(role: str) -> int:
        return next((at for at in reversed(range(len(history))) if history[at]["role"] == role), 0)

    opening = next((at for at, message in enumerate(history) if message["role"] not in INSTRUCTING_ROLES), 0)
    user = max(last("user"), opening)
    reply = last("assistant")
    if reply > user and all(message["role"] == "tool" for message in new):
        return [*history[:opening], history[user], *history[reply:]]
    return history[:opening] + history[user:]
