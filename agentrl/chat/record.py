"""What a session keeps of its turns, and how their tokens are laid out as segments."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import count

from agentrl.chat.chat_format import ChatFormat, Encoded
from agentrl.chat.continuation import Sampled
from agentrl.chat.history import Node
from agentrl.messages import ToolSchema
from agentrl.sampling import Sampling
from agentrl.trajectory import PlacedImage, Segment, Token, Turn


@dataclass(kw_only=True, eq=False)
class TurnRecord:
    """One call to the model that returned."""

    number: int
    """The order in which calls started."""
    parent: TurnRecord | None
    """The turn whose prompt and reply this one's prompt begins with."""
    reply: Node
    tools: list[ToolSchema]
    was_cut: bool
    keep: bool
    reward: float | None = None


@dataclass(frozen=True, kw_only=True)
class TurnTokens:
    """The tokens that a turn adds to its parent's. So a session stores each token once."""

    chat_format: ChatFormat
    """The session's own, or its twin that thinks otherwise."""
    prompt: Encoded
    reply: list[Token]
    reply_ids: list[int]
    sampled: Sampled
    sampling: Sampling


def segment_indices(turns: list[TurnRecord]) -> list[int]:
    """The segment of each turn. The first turn to continue another extends its segment; any other starts one."""
    unused = count()
    last_of_segment: dict[TurnRecord | None, int] = {}
    indices = []
    for turn in turns:
        indices.append(last_of_segment.pop(turn.parent) if turn.parent in last_of_segment else next(unused))
        last_of_segment[turn] = indices[-1]
    return indices


def whole_prompt(parent: TurnRecord | None, added: Encoded, tokens: Mapping[TurnRecord, TurnTokens]) -> Encoded:
    """All prompts and replies up to `parent`, and then `added`."""
    pieces: list[tuple[Encoded, list[int]]] = [(added, [])]
    while parent:
        pieces.append((tokens[parent].prompt, tokens[parent].reply_ids))
        parent = parent.parent
    ids: list[int] = []
    images: list[PlacedImage] = []
    for prompt, reply_ids in reversed(pieces):
        images += _shifted(prompt.images, len(ids))
        ids += prompt.ids
        ids += reply_ids
    return Encoded(ids=ids, images=images)


def lay_out(records: list[TurnRecord], tokens: Mapping[TurnRecord, TurnTokens]) -> tuple[list[Segment], list[Turn]]:
    """Join turns into segments. A new segment repeats the earlier turns that it begins with, with mask 0."""
    segments: list[Segment] = []
    turns = []
    for record, index in zip(records, segment_indices(records), strict=True):
        prompt = tokens[record].prompt
        is_new = index == len(segments)
        if is_new:
            segments.append(Segment())
            prompt = whole_prompt(record.parent, prompt, tokens)
        segment = segments[index]
        segment.images += _shifted(prompt.images, len(segment.ids))
        segment.add_given(prompt.ids)
        ancestor = record.parent if is_new else None
        while ancestor:
            segment.add_routes(tokens[ancestor].reply)
            ancestor = ancestor.parent
        start = len(segment.ids)
        segment.add_sampled(tokens[record].reply, tokens[record].sampling.logprob_temperature)
        turns.append(Turn(segment=index, start=start, end=len(segment.ids), reward=record.reward))
    return segments, turns


def _shifted(images: list[PlacedImage], offset: int) -> list[PlacedImage]:
    return [replace(image, start=image.start + offset, end=image.end + offset) for image in images]
