"""The record of one episode: its conversation, and the exact tokens that the engine saw and sampled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import StrEnum
from itertools import chain, compress, count
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from agentrl.errors import ConfigError
from agentrl.messages import Exchange, Message, text_of

if TYPE_CHECKING:
    import numpy as np
    from tensordict import TensorDict
    from torch import Tensor

ENDPOINT_REPLIES = "endpoint_replies"
"""A counter. An exported episode without tokens has no other record of how many of its messages the model wrote."""


class StopReason(StrEnum):
    DONE = "done"
    """The agent answered, or the env ended the episode."""
    MAX_TURNS = "max_turns"
    MAX_NEW_TOKENS = "max_new_tokens"
    """The last reply was cut at the per-turn limit."""
    MAX_TOKENS = "max_tokens"
    """The conversation reached the episode's token limit."""
    TIMEOUT = "timeout"
    ERROR = "error"


@dataclass(frozen=True, kw_only=True, eq=False)
class Image:
    """One image, and what the model's processor makes of it."""

    digest: str
    """A hash of the image, equal in every process."""
    inputs: Mapping[str, Tensor]
    """What the processor gives for this image alone, such as `pixel_values`, without the text inputs."""
    url: str = field(default="", repr=False)
    """The data URL that it came from, for an engine that runs its own processor, and for the store."""


@dataclass(frozen=True, kw_only=True)
class PlacedImage:
    """`ids[start:end]` is what the processor expanded this image's placeholder to."""

    start: int
    end: int
    image: Image


def shared_start(
    ours: list[Any], theirs: list[Any], our_images: Sequence[PlacedImage] = (), their_images: Sequence[PlacedImage] = ()
) -> int:
    """For how many tokens two sequences agree. Equal placeholders part ways where their images differ."""
    count = min(len(ours), len(theirs))
    equal = 0
    while equal < count:  # by halves, since comparing slices is far quicker than a loop
        middle = (equal + count + 1) // 2
        if ours[equal:middle] == theirs[equal:middle]:
            equal = middle
        else:
            count = middle - 1
    our_places = {(placed.start, placed.end, placed.image.digest) for placed in our_images}
    their_places = {(placed.start, placed.end, placed.image.digest) for placed in their_images}
    return min([count, *(start for start, _, _ in our_places ^ their_places)])


class Routes(NamedTuple):
    """The experts that a mixture used for some tokens in a row, from the position `start` in their sequence."""

    start: int = 0
    experts: tuple[bytes, ...] = ()
    deferred: bool = False
    """Whether the engine holds experts back until a request ends, so that a reply which is cut lacks some."""

    @property
    def end(self) -> int:
        return self.start + len(self.experts)


def experts_by_token(table: np.ndarray) -> tuple[bytes, ...]:
    """From `[token, layer, k]`. Sorted, so that equal choices are equal bytes."""
    table = table.copy()
    table.sort()
    return tuple(row.tobytes() for row in table)


class Token(NamedTuple):
    """One token as an engine sampled it."""

    id: int
    logprob: float
    version: int
    """The version of the weights that sampled it."""
    alternatives: tuple[tuple[int, float], ...] = ()
    allowed: bytes = b""
    """The tokens that it was drawn from, over which `logprob` is normalised. See `models/allowed.py`."""
    routes: Routes = Routes()
    """Those of earlier tokens, the prompt's too, that the engine has not yet reported. Its own are not known yet."""


BYTES = "bytes"
"""The type of a per-token field that holds an array or a ragged value. Equal values are stored once."""


def _per_token(dtype: str, filler: float | bytes) -> Any:
    """Declare a list with a value for each token: how it is stored, and what it holds where no token was sampled."""
    return field(default_factory=list, repr=dtype != BYTES, metadata={"dtype": dtype, "filler": filler})


@dataclass(kw_only=True)
class Segment:
    """One token sequence. The store keeps every per-token field, and a batch has a column for each numeric one."""

    ids: list[int] = _per_token("int32", 0)
    mask: list[int] = _per_token("int8", 0)
    """1 on tokens sampled in exactly this context. A sampled token has mask 1 in one segment only."""
    logprobs: list[float] = _per_token("float64", 0.0)
    versions: list[int] = _per_token("int32", -1)
    """The policy version that sampled each token."""
    temperatures: list[float] = _per_token("float64", 1.0)
    """The temperature that each logprob was taken at."""
    allowed: list[bytes] = _per_token(BYTES, b"")
    """The tokens that `top_p`, `top_k` and a grammar left to choose from. Empty where they left all."""
    experts: list[bytes] = _per_token(BYTES, b"")
    """In a mixture, those that the sampler used to read this token, as `[layer, k]`. Empty where it did not say."""
    images: list[PlacedImage] = field(default_factory=list)

    def __post_init__(self) -> None:
        for name, declared in PER_TOKEN.items():
            if declared["dtype"] == BYTES and not vars(self)[name]:
                vars(self)[name] = [b""] * len(self.ids)

    def add_given(self, ids: Sequence[int]) -> Self:
        """Append tokens that the model only reads."""
        self.ids += ids
        return self.fill()

    def add_sampled(self, tokens: Sequence[Token], temperature: float = 1.0, *, with_routes: bool = True) -> Self:
        """Append tokens to train on."""
        self.ids += [token.id for token in tokens]
        self.mask += [1] * len(tokens)
        self.logprobs += [token.logprob for token in tokens]
        self.versions += [token.version for token in tokens]
        self.temperatures += [temperature] * len(tokens)
        self.allowed += [token.allowed for token in tokens]
        return self.fill().add_routes(tokens if with_routes else ())

    def add_routes(self, tokens: Sequence[Token]) -> Self:
        """Note the experts that came with these tokens, which the segment holds already."""
        for token in tokens:
            self.experts[token.routes.start : token.routes.end] = token.routes.experts
        return self

    def fill(self) -> Self:
        """Bring every per-token field to the length of `ids`, with its filler."""
        for name, declared in PER_TOKEN.items():
            values = getattr(self, name)
            values += [declared["filler"]] * (len(self.ids) - len(values))
        return self

    def peek(self, name: str, start: int = 0) -> list[Any]:
        """A field from the token `start` on. Unlike the attribute, this leaves a folded segment folded."""
        if name not in vars(self):
            return self.fold.read(name, start)
        if name == "images":
            return [placed for placed in self.images if placed.start >= start]
        return vars(self)[name][start:]

    @property
    def length(self) -> int:
        return len(self.ids) if "ids" in vars(self) else self.fold.stretch.end

    def sampled_positions(self) -> list[int]:
        start = self._unsampled_start
        return list(compress(count(start), self.peek("mask", start)))

    def sampled(self, name: str) -> list[Any]:
        """A per-token field's values at the sampled tokens."""
        start = self._unsampled_start
        return list(compress(self.peek(name, start), self.peek("mask", start)))

    @property
    def _unsampled_start(self) -> int:
        return 0 if "mask" in vars(self) else self.fold.stretch.start

    def __getattr__(self, name: str) -> Any:
        if name not in PER_TOKEN and name != "images":
            raise AttributeError(f"a Segment has no attribute {name!r}")
        return vars(self).setdefault(name, self.fold.read(name))


PER_TOKEN = {spec.name: spec.metadata for spec in fields(Segment) if spec.metadata}
INHERITED = ("ids", "experts", "images")
"""The fields that a segment has in common with the one that it forks from. There, the others hold their fillers."""


class Stretch(NamedTuple):
    """The tokens that a segment adds to the first `start` of an earlier one. Its images count from the very first."""

    parent: int | None
    start: int
    own: Segment

    @property
    def end(self) -> int:
        return self.start + len(self.own.ids)


class Fold(NamedTuple):
    """A segment's place in its episode's tree."""

    stretches: Sequence[Stretch]
    at: int

    @property
    def stretch(self) -> Stretch:
        return self.stretches[self.at]

    def read(self, name: str, start: int = 0) -> list[Any]:
        stretch = self.stretch
        stop = stretch.start
        parts = [stretch.own.peek(name, start if name == "images" else max(0, start - stop))]
        if name not in INHERITED:
            return [PER_TOKEN[name]["filler"]] * (stop - start) + parts[0]
        while stretch.parent is not None and stop > start:
            stretch = self.stretches[stretch.parent]
            if name == "images":
                parts.append([placed for placed in stretch.own.images if start <= placed.start < stop])
            elif stop > stretch.start:
                parts.append(vars(stretch.own)[name][max(0, start - stretch.start) : stop - stretch.start])
            stop = min(stop, stretch.start)
        return list(chain.from_iterable(reversed(parts)))


def segments_of(stretches: Sequence[Stretch]) -> list[Segment]:
    """The segments of a tree. If any share tokens, all are folded: each spells out a field when it is first read."""
    if not any(stretch.start for stretch in stretches):
        return [stretch.own for stretch in stretches]
    segments = [Segment.__new__(Segment) for _ in stretches]
    for at, segment in enumerate(segments):
        vars(segment)["fold"] = Fold(stretches, at)
    return segments


@dataclass(frozen=True, kw_only=True)
class Turn:
    """One model reply: `segments[segment].ids[start:end]`, and the reward given for that reply alone."""

    segment: int
    start: int
    end: int
    reward: float | None = None
    shared: bool = False
    """Whether a branch took this reply from its parent, which is where it was sampled and is trained on."""
    observation: str = field(default="", compare=False, repr=False)
    """A hash of the messages that it answers: those after the reply before it."""


@dataclass(kw_only=True)
class Trajectory:
    messages: list[Message]
    """The conversation as the agent last saw it, as plain JSON. Images are `image_url` parts with data URLs."""
    segments: list[Segment]
    """One, unless the history was rewritten. An episode on an endpoint has none, and its turns are empty spans."""
    turns: list[Turn]
    stop_reason: StopReason
    reward: float | None = None
    """None means that no valid reward was given. It never stands for 0."""
    counters: dict[str, int] = field(default_factory=dict)
    """Events such as `tool_calls`, `tool_errors` and `forks`. Training logs the mean of each."""
    error: str | None = None
    role: str | None = None
    """The seat that this is the record of, if the agent took it with `session.role`."""
    untrained: dict[str, list[Message]] = field(default_factory=dict)
    """The conversations of the episode's untrained seats, such as a simulated user's, by role."""
    transcript: list[Exchange] = field(default_factory=list, repr=False)
    """The messages of each turn. It is filled only if `messages` lacks some, as when the agent compacts its history."""

    def read_by(self, tokenizer: Any) -> Self:
        """Let a notebook show the tokens as text. The tokenizer is no field: it is not stored, copied or pickled."""
        vars(self)["tokenizer"] = tokenizer
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "tokenizer"}

    def _repr_html_(self) -> str:
        from agentrl import render

        return render.standalone(render.episode_html(self, tokenizer=vars(self).get("tokenizer")))

    @property
    def num_turns(self) -> int:
        return len(self.turns)

    @property
    def final_answer(self) -> str | None:
        """The text of the model's last reply; None if there was none, or it was a tool call."""
        reply = next((message for message in reversed(self.messages) if message["role"] == "assistant"), None)
        if not self.turns or reply is None or reply.get("tool_calls"):
            return None
        return text_of(reply).strip()

    def to_tensordict(self, padding: Literal["left", "right"] | None = None, pad_id: int = 0) -> TensorDict:
        """One row per segment, ragged unless `padding` is given. The prompt ends at the first sampled token."""
        import torch
        from tensordict import TensorDict

        if padding not in (None, "left", "right"):
            raise ConfigError(f"padding must be 'left', 'right' or None, not {padding!r}")
        if self.turns and not self.segments:
            raise ConfigError("this episode came from an endpoint, so it has no exact tokens; only sft can learn it")

        def column(rows: list[list[int]], fill: int) -> Tensor:
            tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
            if not tensors:
                return torch.empty(0, 0, dtype=torch.long)
            if padding is None:
                return torch.nested.as_nested_tensor(tensors, layout=torch.jagged)
            return torch.nn.utils.rnn.pad_sequence(tensors, True, fill, padding)

        split = [(s, s.mask.index(1) if 1 in s.mask else len(s.ids)) for s in self.segments]
        columns = {
            "input_ids": column([s.ids for s, _ in split], pad_id),
            "attention_mask": column([[1] * len(s.ids) for s, _ in split], 0),
            "prompt_ids": column([s.ids[:cut] for s, cut in split], pad_id),
            "response_ids": column([s.ids[cut:] for s, cut in split], pad_id),
            "response_mask": column([s.mask[cut:] for s, cut in split], 0),
            "num_turns": torch.full((len(split),), self.num_turns),
        }
        return TensorDict(columns, batch_size=[len(split)])
