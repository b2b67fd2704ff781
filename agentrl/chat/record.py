"""What a session keeps of its turns, and how their tokens are laid out as segments."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count

from agentrl.chat.chat_format import ChatFormat, Encoded
from agentrl.chat.continuation import Sampled
from agentrl.chat.history import Node
from agentrl.messages import ToolSchema
from agentrl.sampling import Sampling
from agentrl.trajectory import PlacedImage, Segment, Stretch, Token, Turn, segments_of, shared_start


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

    @cached_property
    def observation(self) -> str:
        """A hash of the messages between the last reply and this one. Call ids differ by turn, and are left out."""
        said = []
        node = self.reply.parent
        while node and node.parent and node.message["role"] != "assistant":
            said.append((node.message["role"], node.message.get("name"), node.message["content"]))
            node = node.parent
        return hashlib.sha256(repr(said).encode()).hexdigest()[:16]


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """The first `start` tokens of the turn `base`, and then `added`."""

    base: TurnRecord | None
    start: int
    added: Encoded
    routes_from: int
    """The experts of the tokens before this position are the base's."""


@dataclass(frozen=True, kw_only=True)
class TurnTokens:
    """The tokens that a turn adds to those of an earlier one. So a session stores each token once."""

    chat_format: ChatFormat
    """The session's own, or its twin that thinks otherwise."""
    prompt: Prompt
    reply: list[Token]
    ids: list[int]
    """Those that the prompt added, then the reply's."""
    routes_known: int
    """Up to which position the engine has reported experts."""
    key: str
    """What the episode's log knows it by."""
    shared: bool
    sampled: Sampled
    sampling: Sampling

    @property
    def end(self) -> int:
        return self.prompt.start + len(self.ids)


def segment_indices(turns: list[TurnRecord]) -> list[int]:
    """The segment of each turn. The first turn to continue another extends its segment; any other starts one."""
    unused = count()
    last_of_segment: dict[TurnRecord | None, int] = {}
    indices = []
    for turn in turns:
        indices.append(last_of_segment.pop(turn.parent) if turn.parent in last_of_segment else next(unused))
        last_of_segment[turn] = indices[-1]
    return indices


Tokens = Mapping[TurnRecord, TurnTokens]


def continuing(base: TurnRecord, added: Encoded, tokens: Tokens) -> Prompt:
    return Prompt(base=base, start=tokens[base].end, added=added, routes_from=tokens[base].routes_known)


def forking(base: TurnRecord | None, whole: Encoded, tokens: Tokens) -> Prompt:
    """A prompt that was encoded afresh, less what it has in common with an earlier turn."""
    start = 0
    if base:
        earlier = spelled_out(continuing(base, Encoded(ids=[]), tokens), tokens)
        start = shared_start(whole.ids[:-1], earlier.ids, whole.images, earlier.images)
    images = _shifted([placed for placed in whole.images if placed.start >= start], -start)
    return _leaving(base, start, replace(whole, ids=whole.ids[start:], images=images), tokens)


def rewritten(base: TurnRecord, old: list[int], new: Encoded, tokens: Tokens) -> Prompt | None:
    """An earlier turn's prompt with its last ids replaced. None if it does not end in those."""
    prompt = tokens[base].prompt
    start = prompt.start + len(prompt.added.ids) - len(old)
    if start < 0 or spelled_out(prompt, tokens, start).ids[-len(old) :] != old:
        return None
    return _leaving(base, start, new, tokens)


def _leaving(base: TurnRecord | None, start: int, added: Encoded, tokens: Tokens) -> Prompt:
    while base and tokens[base].prompt.start >= start:
        base = tokens[base].prompt.base
    routes_from = min(start, tokens[base].routes_known) if base else 0
    return Prompt(base=base, start=start, added=added, routes_from=routes_from)


def spelled_after(prompt: Prompt, tokens: Tokens, earlier: Prompt, spelled: Encoded) -> Encoded:
    """Like `spelled_out`. It copies what it can from an earlier prompt, which is `spelled` out already."""
    start = min(prompt.start, len(spelled.ids))
    ours, theirs = (_holder(each, tokens, start - 1) for each in (prompt, earlier))
    if ours is not theirs:
        return spelled_out(prompt, tokens)
    rest = spelled_out(prompt, tokens, start)
    images = [placed for placed in spelled.images if placed.start < start]
    return Encoded(ids=spelled.ids[:start] + rest.ids, images=images + rest.images)


def _holder(prompt: Prompt, tokens: Tokens, position: int) -> Prompt:
    """The prompt of the turn that added the token at a position."""
    while prompt.base and prompt.start > position:
        prompt = tokens[prompt.base].prompt
    return prompt


def spelled_out(prompt: Prompt, tokens: Tokens, start: int = 0) -> Encoded:
    """A prompt's ids and images from the token `start` on. Image positions count from its very first token."""
    ids: list[int] = []
    images: list[PlacedImage] = []
    for turn, stop in _bases(prompt, tokens, start):
        offset = turn.prompt.start
        ids += turn.ids[max(0, start - offset) : stop - offset]
        images += [placed for placed in _shifted(turn.prompt.added.images, offset) if start <= placed.start < stop]
    ids += prompt.added.ids
    return Encoded(ids=ids, images=images + _shifted(prompt.added.images, prompt.start))


def lay_out(records: list[TurnRecord], tokens: Tokens) -> tuple[list[Segment], list[Turn]]:
    """Join turns into segments. A new segment begins with earlier tokens, with mask 0, and shares them."""
    stretches: list[Stretch] = []
    placed: dict[TurnRecord, int] = {}
    turns = []
    for record, index in zip(records, segment_indices(records), strict=True):
        turn = tokens[record]
        if index == len(stretches):
            stretches.append(_new_stretch(turn.prompt, tokens, placed))
        stretch = stretches[index]
        own = stretch.own
        begin = stretch.end
        given = spelled_out(turn.prompt, tokens, begin)
        own.images += given.images
        own.add_given(given.ids)
        for earlier, stop in _bases(turn.prompt, tokens, begin):
            _add_routes(stretch, earlier.reply, stop)
        start = stretch.end
        own.add_sampled(turn.reply, turn.sampling.logprob_temperature, with_routes=False)
        _add_routes(stretch, turn.reply, stretch.end)
        placed[record] = index
        span = Turn(segment=index, start=start, end=stretch.end)
        turns.append(replace(span, reward=record.reward, shared=turn.shared, observation=record.observation))
    return segments_of(stretches), turns


def _new_stretch(prompt: Prompt, tokens: Tokens, placed: Mapping[TurnRecord, int]) -> Stretch:
    """An empty stretch, where a prompt leaves the segments so far. Its base may be a turn that was not kept."""
    start = prompt.start
    while prompt.base:
        if prompt.routes_from:  # it may have other experts for the last of the tokens that it shares
            start = min(start, prompt.routes_from)
        start = min(start, prompt.start)
        if prompt.base in placed:
            return Stretch(placed[prompt.base], start, Segment())
        prompt = tokens[prompt.base].prompt
    return Stretch(None, 0, Segment())


def _bases(prompt: Prompt, tokens: Tokens, start: int) -> list[tuple[TurnTokens, int]]:
    """The earlier turns that hold a prompt's tokens from `start` on, in order, and up to where each does."""
    found = []
    while prompt.base and prompt.start > start:
        found.append((tokens[prompt.base], prompt.start))
        prompt = tokens[prompt.base].prompt
    return found[::-1]


def _add_routes(stretch: Stretch, reply: list[Token], stop: int) -> None:
    """Note the experts that came with a reply, as far as they lie in the stretch and before `stop`."""
    for routes in (token.routes for token in reply if token.routes.experts):
        first = max(routes.start, stretch.start)
        last = min(routes.end, stop)
        if first < last:
            experts = routes.experts[first - routes.start : last - routes.start]
            stretch.own.experts[first - stretch.start : last - stretch.start] = experts


def _shifted(images: list[PlacedImage], offset: int) -> list[PlacedImage]:
    return [replace(image, start=image.start + offset, end=image.end + offset) for image in images]
