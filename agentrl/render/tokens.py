"""The exact tokens of each turn, without those that an earlier turn has shown."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from agentrl.render.markup import number, shade, tint
from agentrl.render.turns import ShownTurn

if TYPE_CHECKING:
    from agentrl.trajectory import Segment

TOKENS_AT_ONCE = 4000
"""Beyond these, a page shows no more turns' tokens, and a notebook shows context as plain text."""


class Piece(NamedTuple):
    """One token, or all those of one image or of one long context."""

    text: str
    classes: str
    about: str


class TurnPieces(NamedTuple):
    shared: int
    """How many tokens at its start are those of the turn `shared_with`."""
    shared_with: int
    context: list[Piece]
    sampled: list[Piece]


def pieces_by_turn(
    turns: Sequence[ShownTurn], segments: Sequence[Segment], tokenizer: Any, largest: float, first: int | None
) -> dict[int, TurnPieces]:
    """By turn number: as many turns as fit, from the turn `first`. Without `first`, all."""
    shown = {}
    room = TOKENS_AT_ONCE
    for turn in turns[(first or 1) - 1 :] if segments else ():
        if first and room <= 0:
            break
        segment = segments[turn.record.segment]
        start, end = turn.record.start, turn.record.end
        earlier = turn.parent or turns[max(0, turn.number - 2)]
        shared = 0 if earlier is turn else _shared_tokens(turn, earlier, segments)
        before = min(shared, 1)  # a token may read otherwise at the start of a text
        ids = segment.peek("ids", shared - before)[: end - shared + before]
        texts = list(token_texts(ids, tokenizer))
        tokens = list(zip(range(shared - before, end), ids, texts, strict=False))[before:]
        context = _context(segment, tokens[: start - shared], itemised=start - shared <= room)
        sampled = _sampled(segment, turn, tokens[start - shared :], largest)
        shown[turn.number] = TurnPieces(shared, earlier.number, list(context), list(sampled))
        room -= end - shared
    return shown


def _shared_tokens(turn: ShownTurn, earlier: ShownTurn, segments: Sequence[Segment]) -> int:
    most = min(turn.record.start, earlier.record.end)
    if turn.record.segment == earlier.record.segment:
        return most
    ours, theirs = (segments[each.record.segment].peek("ids") for each in (turn, earlier))
    return next((at for at in range(most) if ours[at] != theirs[at]), most)


def _context(segment: Segment, tokens: list[tuple[int, int, str]], itemised: bool) -> Iterator[Piece]:
    image_starts = {at: placed.start for placed in segment.peek("images") for at in range(placed.start, placed.end)}
    for image_start, run in groupby(tokens, lambda token: image_starts.get(token[0])):
        part = list(run)
        span = f"#{part[0][0]} to #{part[-1][0]}"
        if image_start is not None:
            yield Piece(f"image, {len(part)} tokens", "image", span)
        elif itemised:
            yield from (Piece(text, "", f"#{at}, id {token}") for at, token, text in part)
        else:
            yield Piece("".join(text for _, _, text in part), "", span)


def _sampled(segment: Segment, turn: ShownTurn, tokens: list[tuple[int, int, str]], largest: float) -> Iterator[Piece]:
    logprobs, versions = (iter(segment.peek(name, turn.record.start)) for name in ("logprobs", "versions"))
    advantages = iter(turn.advantages)
    for (at, token, text), logprob in zip(tokens, logprobs, strict=False):
        probability = math.exp(min(logprob, 0.0))
        classes = f"p{shade(1 - probability)}"
        about = f"#{at}, id {token}, logprob {number(logprob)} (p {probability:.3f})"
        if (advantage := next(advantages, None)) is not None:
            classes += f" {tint(advantage, largest)}"
            about += f", advantage {number(advantage)}"
        if (version := next(versions, None)) is not None:
            about += f", policy version {version}"
        if turn.record.shared:
            classes += " shared"
            about += ", sampled and trained in the parent"
        yield Piece(text, classes, about)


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
