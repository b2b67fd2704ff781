"""An episode turn by turn, as messages and as tokens, and a group as a tree with its episodes side by side."""

from __future__ import annotations

import math
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from agentrl.messages import Message, Task, abridged
from agentrl.render.markup import macros
from agentrl.render.tokens import pieces_by_turn, token_texts
from agentrl.render.turns import ShownTurn, arguments_by_name, failure_of, turns_of

if TYPE_CHECKING:
    from agentrl.trajectory import Trajectory

_RASTER = re.compile(r"data:image/(png|jpeg|gif|webp|bmp);base64,[A-Za-z0-9+/=\s]+")
TURNS_AT_EACH_END = 2
"""Of a long episode in a group. The others are a link away."""


@dataclass(frozen=True, kw_only=True)
class GroupMember:
    name: str
    link: str
    trajectory: Trajectory
    advantages: Sequence[float] = ()
    verdict: str = ""
    """How it was counted, if it did not simply finish."""
    parent: str | None = None
    """The name of the member that it branched from."""


def episode_html(
    trajectory: Trajectory,
    *,
    tokenizer: Any = None,
    task: Task | None = None,
    advantages: Iterable[float] | None = None,
    colour: str = "mask",
    first_turn: int | None = None,
    turn_link: Callable[[int], str] | None = None,
    searched: re.Pattern[str] | None = None,
    verdict: str = "",
) -> Markup:
    """`advantages` has one value for each sampled token. Without a tokenizer, tokens show as their ids.

    With `first_turn`, only some turns from there show their tokens. The others show a `turn_link`.
    """
    values = [] if advantages is None else [float(value) for value in advantages]
    largest = _largest(values)
    turns = turns_of(trajectory, values)
    # The conversation has the prompt already, unless the episode failed before that.
    hidden = ("prompt", "messages") if trajectory.messages else ()
    return macros("episode.html").episode(
        trajectory=trajectory,
        facts=_facts(trajectory, turns),
        verdict=verdict or f"{trajectory.error or ''}",
        turns=[(turn, _turn_messages(turn, trajectory, tokenizer)) for turn in turns],
        unanswered=[] if turns else _messages(trajectory.messages),
        untrained={str(role): _messages(said) for role, said in trajectory.untrained.items()},
        task={str(name): abridged(value) for name, value in (task or {}).items() if name not in hidden},
        pieces=pieces_by_turn(turns, trajectory.segments, tokenizer, largest, first_turn),
        colour=colour if colour == "logprob" or (colour == "advantage" and values) else "mask",
        largest=largest if values else None,
        turn_link=turn_link,
        searched=searched,
        id="" if turn_link else secrets.token_hex(4),  # a notebook holds many episodes, which must not share names
    )


def group_html(members: Sequence[GroupMember], tokenizer: Any = None) -> Markup:
    """In the order given, but with each branch after its parent. The opening that all share is shown once."""
    turns = {member.name: turns_of(member.trajectory, member.advantages) for member in members}
    openings = [turns[each.name][0].exchange["messages"] for each in members if turns[each.name]]
    shared = _shared_opening(openings)
    columns = []
    for member in _as_tree(members, turns):
        every = turns[member.name]
        own = [turn for turn in every if not turn.record.shared]
        is_long = len(own) > 2 * TURNS_AT_EACH_END + 1
        left_out = own[TURNS_AT_EACH_END:-TURNS_AT_EACH_END] if is_long else []
        shown = own[:TURNS_AT_EACH_END] + own[-TURNS_AT_EACH_END:] if is_long else own
        said = [
            (turn, _turn_messages(turn, member.trajectory, tokenizer)[shared if turn.number == 1 else 0 :])
            for turn in shown
        ]
        column = {"member": member, "facts": _facts(member.trajectory, every), "turns": every}
        columns.append(column | {"shared": _fork_of(every), "said": said, "gap": left_out})
    largest = _largest(turn.advantage or 0.0 for each in turns.values() for turn in each)
    return macros("group.html").group(_messages(openings[0][:shared]) if shared else [], columns, largest)


def _fork_of(turns: Sequence[ShownTurn]) -> int:
    """How many turns come before the first of its own. With calls in parallel, later ones may be shared too."""
    return next((at for at, turn in enumerate(turns) if not turn.record.shared), len(turns))


def _as_tree(members: Sequence[GroupMember], turns: Mapping[str, list[ShownTurn]]) -> list[GroupMember]:
    """Each parent, then its branches. Those that leave last come first, so that no lines cross."""
    latest_first = sorted(members, key=lambda member: -_fork_of(turns[member.name]))
    ordered = []
    for member in members:
        if member.parent not in turns:
            ordered += [member, *(branch for branch in latest_first if branch.parent == member.name)]
    return ordered


def _shared_opening(conversations: list[list[Message]]) -> int:
    """How many messages they share. What follows the last shared request is each episode's own, even if equal."""
    shared = 0
    for position, (first, *others) in enumerate(zip(*conversations, strict=False)):
        if any(other != first for other in others):
            break
        if first["role"] == "user":
            shared = position + 1
    return shared


def _largest(values: Iterable[float]) -> float:
    return max((abs(value) for value in values if math.isfinite(value)), default=0.0)


def _facts(trajectory: Trajectory, turns: Sequence[ShownTurn]) -> dict[str, Any]:
    facts: dict[str, Any] = {"role": str(trajectory.role)} if trajectory.role else {}
    facts |= {"reward": trajectory.reward, "stop": trajectory.stop_reason.value}
    if advantages := [value for turn in turns for value in turn.advantages]:
        facts["advantage" if len(set(advantages)) == 1 else "mean advantage"] = sum(advantages) / len(advantages)
    if turns:
        facts["turns"] = len(turns)
    if segments := trajectory.segments:
        facts["tokens" if len(segments) == 1 else "longest context"] = max(segment.length for segment in segments)
        facts["sampled"] = sum(turn.end - turn.start for turn in trajectory.turns if not turn.shared)
        if shared := sum(turn.end - turn.start for turn in trajectory.turns if turn.shared):
            facts["shared"] = shared
    return facts | {str(name).replace("_", " "): count for name, count in trajectory.counters.items() if count}


def _turn_messages(turn: ShownTurn, trajectory: Trajectory, tokenizer: Any) -> list[dict[str, Any]]:
    """If the turn's messages were not recorded, its reply is read from its tokens."""
    if turn.exchange["messages"] or not trajectory.segments:
        return _messages(turn.exchange["messages"], turn.reply_at)
    record = turn.record
    ids = trajectory.segments[record.segment].peek("ids", record.start)[: record.end - record.start]
    return _messages(
        [{"role": "assistant", "name": "from its tokens", "content": "".join(token_texts(ids, tokenizer))}]
    )


def _messages(messages: Sequence[Message], reply_at: float = math.inf) -> list[dict[str, Any]]:
    return [_message(each) | {"failure": at > reply_at and failure_of(each)} for at, each in enumerate(messages)]


def _message(message: Message) -> dict[str, Any]:
    """A message for the template. Every text goes through `str`, as a tool may return Markup, which is trusted."""
    content = message.get("content") or []
    parts = [{"text": content}] if isinstance(content, str) else content
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    return {
        "role": str(message["role"]),
        "name": str(message.get("name") or ""),
        "reasoning": str(message.get("reasoning_content") or ""),
        "parts": [("text", str(part["text"])) if "text" in part else ("image", _raster(part)) for part in parts],
        "calls": [(str(call["name"]), arguments_by_name(call["arguments"])) for call in calls],
    }


def _raster(part: Mapping[str, Any]) -> str | None:
    """The part's URL if it is a raster image's data. An SVG can hold a script, and other URLs would be fetched."""
    url = part.get("image_url", {}).get("url")
    return url if isinstance(url, str) and _RASTER.fullmatch(url) else None
