"""An episode as a conversation and as tokens, and a group's episodes side by side."""

from __future__ import annotations

import json
import math
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from markupsafe import Markup

from agentrl.messages import Message, Task
from agentrl.render.markup import macros, number

if TYPE_CHECKING:
    from agentrl.trajectory import Segment, Trajectory

SHADES = 5
"""Colours are classes, since the viewer's pages may hold no inline style."""
_RASTER = re.compile(r"data:image/(png|jpeg|gif|webp|bmp);base64,[A-Za-z0-9+/=\s]+")
_TASK_CHARACTERS = 2000


class Piece(NamedTuple):
    """One token, or all those of one picture."""

    text: str
    classes: str
    about: str
    sampled: bool = False


def episode_html(
    trajectory: Trajectory,
    *,
    tokenizer: Any = None,
    task: Task | None = None,
    advantages: Iterable[float] | None = None,
    colour: str = "mask",
) -> Markup:
    """`advantages` has one value for each sampled token. Without a tokenizer, tokens show as their ids."""
    values = [] if advantages is None else [float(value) for value in advantages]
    largest = max((abs(value) for value in values if math.isfinite(value)), default=0.0)
    remaining = iter(values)
    segments = [list(_pieces(segment, tokenizer, remaining, largest)) for segment in trajectory.segments]
    given = {name: _shown(value) for name, value in (task or {}).items() if name not in ("prompt", "messages")}
    return macros("episode.html").episode(
        trajectory,
        _facts(trajectory, values),
        [_message(message) for message in trajectory.messages],
        given,
        segments,
        colour if colour == "logprob" or (colour == "advantage" and values) else "mask",
        largest if values else None,
        secrets.token_hex(4),  # a notebook holds many episodes, whose radio buttons must not share a name
    )


def group_html(members: Mapping[str, tuple[Trajectory, Sequence[float]]], links: Mapping[str, str]) -> Markup:
    """Trajectories and their advantages, by name. The opening that they share is shown once."""
    conversations = [trajectory.messages for trajectory, _ in members.values()]
    shared = 0
    for position, (first, *others) in enumerate(zip(*conversations, strict=False)):
        if any(other != first for other in others):
            break
        if first["role"] == "user":  # what follows the last shared request is each episode's own, even if equal
            shared = position + 1
    columns = [
        (name, links[name], trajectory, _facts(trajectory, values), [_message(m) for m in trajectory.messages[shared:]])
        for name, (trajectory, values) in members.items()
    ]
    return macros("episode.html").group([_message(message) for message in conversations[0][:shared]], columns)


def _facts(trajectory: Trajectory, advantages: Sequence[float]) -> dict[str, Any]:
    facts: dict[str, Any] = {"reward": trajectory.reward, "stop": trajectory.stop_reason.value}
    if advantages:
        facts["advantage" if len(set(advantages)) == 1 else "mean advantage"] = sum(advantages) / len(advantages)
    if trajectory.turns:
        facts["turns"] = trajectory.num_turns
    if segments := trajectory.segments:
        facts["tokens"] = sum(len(segment.ids) for segment in segments)
        facts["sampled"] = sum(sum(segment.mask) for segment in segments)
    return facts | {name.replace("_", " "): count for name, count in trajectory.counters.items() if count}


def _message(message: Message) -> dict[str, Any]:
    content = message.get("content") or []
    parts = [{"text": content}] if isinstance(content, str) else content
    return {
        "role": message["role"],
        "name": message.get("name"),
        "reasoning": message.get("reasoning_content"),
        "parts": [("text", part["text"]) if "text" in part else ("image", _raster(part)) for part in parts],
        "calls": [call["function"] for call in message.get("tool_calls") or ()],
    }


def _raster(part: Mapping[str, Any]) -> str | None:
    """An SVG can hold a script, and any other URL would be fetched."""
    url = part.get("image_url", {}).get("url")
    return url if isinstance(url, str) and _RASTER.fullmatch(url) else None


def _shown(value: Any) -> str:
    try:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    except (TypeError, ValueError):
        text = str(value)
    return text if len(text) <= _TASK_CHARACTERS else f"{text[:_TASK_CHARACTERS]}… ({len(text):,} characters)"


def _pieces(segment: Segment, tokenizer: Any, advantages: Iterator[float], largest: float) -> Iterator[Piece]:
    pictures = {placed.start: placed.end for placed in segment.images}
    hidden_until = 0
    for at, (token, text) in enumerate(zip(segment.ids, token_texts(segment.ids, tokenizer), strict=True)):
        if at in pictures:
            hidden_until = pictures[at]
            yield Piece(f"image, {hidden_until - at} tokens", "picture", f"#{at} to #{hidden_until - 1}")
        if at < hidden_until:
            continue
        about = f"#{at}, id {token}"
        if not segment.mask[at]:
            yield Piece(text, "", about)
            continue
        logprob, advantage = segment.logprobs[at], next(advantages, None)
        probability = math.exp(min(logprob, 0.0))
        classes = f"p{shade(1 - probability)}"
        about += f", logprob {number(logprob)} (p {probability:.3f})"
        if advantage is not None:
            classes += f" {'up' if advantage > 0 else 'down'} a{shade(abs(advantage) / (largest or 1))}"
            about += f", advantage {number(advantage)}"
        if at < len(segment.versions):
            about += f", policy version {segment.versions[at]}"
        yield Piece(text, classes, about, sampled=True)


def shade(fraction: float) -> int:
    return round(min(fraction, 1) * SHADES) if fraction > 0 else 0


def token_texts(ids: Sequence[int], tokenizer: Any) -> Iterator[str]:
    """What each token adds to the text. One that holds only the start of a character adds nothing."""
    if tokenizer is None:
        yield from (f"{token} " for token in ids)
        return
    from tokenizers.decoders import DecodeStream

    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    tokenizer = getattr(tokenizer, "backend_tokenizer", tokenizer)
    stream = DecodeStream(skip_special_tokens=False)
    for token in ids:
        try:
            yield stream.step(tokenizer, token) or ""
        except Exception:  # raised as a bare Exception, when a token changes the text before it
            stream = DecodeStream(skip_special_tokens=False)
            yield tokenizer.decode([token], skip_special_tokens=False)
