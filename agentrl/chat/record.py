"""The tokens of a session's turns, and how they are laid out as segments."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from agentrl.chat.chat_format import Encoded
from agentrl.chat.continuation import Sampled
from agentrl.chat.history import Node
from agentrl.messages import ToolSchema
from agentrl.trajectory import PlacedImage, Segment, Token, Turn


@dataclass(frozen=True, kw_only=True)
class Context:
    """A prompt: all of `parent`'s prompt and reply, then `added`. So a session stores each token once."""

    parent: Step | None
    added: Encoded

    def flatten(self) -> tuple[list[int], list[PlacedImage]]:
        steps, step = [], self.parent
        while step:
            steps.append(step)
            step = step.context.parent
        ids: list[int] = []
        images: list[PlacedImage] = []
        for added, reply in [*((s.context.added, s.ids) for s in reversed(steps)), (self.added, [])]:
            images += _shifted(added.images, len(ids))
            ids += added.ids
            ids += reply
        return ids, images


@dataclass(kw_only=True, eq=False)
class Step:
    """One call to the model that returned."""

    number: int
    """The order in which calls started."""
    asked: Node
    """The last message of its prompt."""
    reply: Node
    tools: list[ToolSchema]
    context: Context
    tokens: list[Token]
    ids: list[int]
    sampled: Sampled
    temperature: float
    limit: int
    """The most tokens that this reply could have had."""
    was_cut: bool
    keep: bool
    reward: float | None = None


def kept(steps: Iterable[Step]) -> list[Step]:
    """The steps to train on, in the order that they started: those whose reply the agent has seen."""
    return sorted((step for step in steps if step.keep or step.reward is not None or step.reply.used), key=_number)


def count_segments(steps: list[Step]) -> int:
    """Every segment ends in a step that no other continues."""
    return len(set(steps) - {step.context.parent for step in steps})


def lay_out(steps: list[Step]) -> tuple[list[Segment], list[Turn]]:
    """The first step to continue another extends its segment. Later ones repeat that prefix, with mask 0."""
    segments: list[Segment] = []
    turns = []
    tips: dict[Step | None, int] = {}
    for step in steps:
        index = tips.pop(step.context.parent, len(segments))
        if index == len(segments):
            segments.append(Segment())
            ids, images = step.context.flatten()
        else:
            ids, images = step.context.added.ids, _shifted(step.context.added.images, len(segments[index].ids))
        segment = segments[index].add_given(ids)
        segment.images += images
        start = len(segment.ids)
        segment.add_sampled(step.tokens, step.temperature)
        turns.append(Turn(segment=index, start=start, end=len(segment.ids), reward=step.reward))
        tips[step] = index
    return segments, turns


def _number(step: Step) -> int:
    return step.number


def _shifted(images: list[PlacedImage], offset: int) -> list[PlacedImage]:
    return [replace(image, start=image.start + offset, end=image.end + offset) for image in images]
