"""An episode as a tree of turns, each with its messages and its advantage."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from agentrl.messages import Exchange, Message, is_result, text_of

if TYPE_CHECKING:
    from agentrl.trajectory import Trajectory, Turn

_COMMAND_FAILURE = re.compile(r"\[(the shell was killed[^\]]*|exit code -?\d+)\]$", re.MULTILINE)
_GIST_CHARACTERS = 80


@dataclass(kw_only=True)
class ShownTurn:
    number: int
    """Counted from 1."""
    record: Turn
    exchange: Exchange
    advantages: Sequence[float] = ()
    """Of its tokens. Empty if none are stored, or if the episode that this one branched from trains it."""
    depth: int = 0
    """How many side branches deep it lies."""
    parent: ShownTurn | None = field(default=None, repr=False)

    @property
    def advantage(self) -> float | None:
        return sum(self.advantages) / len(self.advantages) if self.advantages else None

    @property
    def reply_at(self) -> int:
        """The place of the reply among its messages. -1 if they were not recorded."""
        messages = self.exchange["messages"]
        return max((at for at, message in enumerate(messages) if message["role"] == "assistant"), default=-1)

    @property
    def failure(self) -> str | None:
        """How one of its calls failed, if any did."""
        return next(filter(None, map(failure_of, self.exchange["messages"][self.reply_at + 1 :])), None)

    @property
    def gist(self) -> str:
        """The start of what the model did."""
        if self.reply_at < 0:
            return ""
        reply = self.exchange["messages"][self.reply_at]
        calls = [call["function"] for call in reply.get("tool_calls") or ()]
        words = [word for call in calls for word in (call["name"], *arguments_by_name(call["arguments"]).values())]
        return " ".join(str(word) for word in words or [text_of(reply)])[:_GIST_CHARACTERS]


def turns_of(trajectory: Trajectory, advantages: Sequence[float] = ()) -> list[ShownTurn]:
    """`advantages` has a value for each sampled token, segment after segment."""
    exchanges = trajectory.transcript or _exchanges(trajectory.messages, len(trajectory.turns))
    turns = [
        ShownTurn(number=at + 1, record=record, exchange=exchange)
        for at, (record, exchange) in enumerate(zip(trajectory.turns, exchanges, strict=False))
    ]
    start = 0
    for turn in sorted(turns, key=lambda turn: (turn.record.segment, turn.record.start)):
        end = start + turn.record.end - turn.record.start
        turn.advantages = () if turn.record.shared else advantages[start:end]
        start = end
    last_child = {turn.exchange["after"]: turn for turn in turns}
    for turn in turns:
        if (after := turn.exchange["after"]) is not None:
            turn.parent = turns[after]
            turn.depth = turn.parent.depth + (last_child[after] is not turn)
    return turns


def _exchanges(messages: list[Message], count: int) -> list[Exchange]:
    """Cut a conversation after each of its last `count` replies and their results.

    Release 0.1.0 kept no transcript, so there the turns before a compaction have no messages."""
    replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"][-count:]
    cuts = [
        next(at for at in range(reply + 1, later + 1) if not is_result(messages[at]))
        for reply, later in pairwise(replies)
    ]
    parts = [messages[start:end] for start, end in pairwise([0, *cuts, len(messages)])]
    parts = [[] for _ in range(count - len(parts))] + parts
    return [
        Exchange(after=at - 1 if at else None, rewritten=False, repeated=0, messages=part)
        for at, part in enumerate(parts)
    ]


def failure_of(message: Message) -> str | None:
    """How the call that this message answers failed, in the words that tools and workspaces use."""
    if not is_result(message):
        return None
    text = text_of(message)
    if found := _COMMAND_FAILURE.search(text[-100:]):
        return found[1]
    return "failed call" if text.startswith("Error") else None


def arguments_by_name(arguments: Any) -> dict[str, str]:
    """A call's arguments as they read without JSON's escapes. What is no JSON object comes under an empty name."""
    try:
        values = json.loads(arguments).items()
        return {name: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for name, v in values}
    except (ValueError, TypeError, AttributeError, RecursionError):
        return {"": str(arguments)}
