"""An episode as a conversation and as tokens, and a group's episodes side by side."""

from __future__ import annotations

import json
import math
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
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
MANY_TOKENS = 20_000
"""In a longer episode only sampled tokens get an element each. Segments that repeat a context can hold millions."""


class Piece(NamedTuple):
    """One token, or all those of one image or one stretch of context."""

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
    long = sum(len(segment.ids) for segment in trajectory.segments) > MANY_TOKENS
    segments = [list(_pieces(segment, tokenizer, remaining, largest, long)) for segment in trajectory.segments]
    given = {str(name): _shown(value) for name, value in (task or {}).items() if name not in ("prompt", "messages")}
    return macros("episode.html").episode(
        trajectory,
        _facts(trajectory, values),
        [_message(message) for message in trajectory.messages],
        {str(role): [_message(message) for message in said] for role, said in trajectory.untrained.items()},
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
    facts: dict[str, Any] = {"role": str(trajectory.role)} if trajectory.role else {}
    facts |= {"reward": trajectory.reward, "stop": trajectory.stop_reason.value}
    if advantages:
        facts["advantage" if len(set(advantages)) == 1 else "mean advantage"] = sum(advantages) / len(advantages)
    if trajectory.turns:
        facts["turns"] = trajectory.num_turns
    if segments := trajectory.segments:
        facts["tokens"] = sum(len(segment.ids) for segment in segments)
        facts["sampled"] = sum(sum(segment.mask) for segment in segments)
    return facts | {str(name).replace("_", " "): count for name, count in trajectory.counters.items() if count}


def _message(message: Message) -> dict[str, Any]:
    """A message for the template. Every text goes through `str`, as a tool may return Markup, which is trusted."""
    content = message.get("content") or []
    parts = [{"text": content}] if isinstance(content, str) else content
    calls = message.get("tool_calls") or ()
    return {
        "role": str(message["role"]),
        "name": str(message.get("name") or ""),
        "reasoning": str(message.get("reasoning_content") or ""),
        "parts": [("text", str(part["text"])) if "text" in part else ("image", _raster(part)) for part in parts],
        "calls": [{name: str(text) for name, text in call["function"].items()} for call in calls],
    }


def _raster(part: Mapping[str, Any]) -> str | None:
    """The part's URL if it is a raster image's data. An SVG can hold a script, and other URLs would be fetched."""
    url = part.get("image_url", {}).get("url")
    return url if isinstance(url, str) and _RASTER.fullmatch(url) else None


def _shown(value: Any) -> str:
    try:
        text = str(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    except (TypeError, ValueError):
        text = str(value)
    return text if len(text) <= _TASK_CHARACTERS else f"{text[:_TASK_CHARACTERS]}… ({len(text):,} characters)"


def _pieces(
    segment: Segment, tokenizer: Any, advantages: Iterator[float], largest: float, join_context: bool
) -> Iterator[Piece]:
    texts = list(token_texts(segment.ids, tokenizer))
    image_starts = {at: placed.start for placed in segment.images for at in range(placed.start, placed.end)}
    for (image_start, sampled), run in groupby(range(len(texts)), lambda at: (image_starts.get(at), segment.mask[at])):
        positions = list(run)
        span = f"#{positions[0]} to #{positions[-1]}"
        if image_start is not None:
            yield Piece(f"image, {len(positions)} tokens", "image", span)
        elif sampled:
            yield from (_sampled(segment, at, texts[at], next(advantages, None), largest) for at in positions)
        elif join_context:
            yield Piece("".join(texts[at] for at in positions), "", span)
        else:
            yield from (Piece(texts[at], "", f"#{at}, id {segment.ids[at]}") for at in positions)


def _sampled(segment: Segment, at: int, text: str, advantage: float | None, largest: float) -> Piece:
    logprob = segment.logprobs[at]
    probability = math.exp(min(logprob, 0.0))
    classes = f"p{shade(1 - probability)}"
    about = f"#{at}, id {segment.ids[at]}, logprob {number(logprob)} (p {probability:.3f})"
    if advantage is not None:
        classes += f" {'up' if advantage > 0 else 'down'} a{shade(abs(advantage) / (largest or 1))}"
        about += f", advantage {number(advantage)}"
    if at < len(segment.versions):
        about += f", policy version {segment.versions[at]}"
    return Piece(text, classes, about, sampled=True)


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
