"""A request while the embedded engine works on it."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import numpy as np
from torch import Tensor

from agentrl.engines.grammar import Matcher
from agentrl.engines.protocol import Request
from agentrl.models.policy import Policy
from agentrl.models.tree import Span, node_keys


@dataclass(kw_only=True, eq=False)
class Decoding:
    request: Request
    ids: list[int]
    """The prompt, then what has been sampled."""
    keys: list[int]
    positions: np.ndarray
    random: random.Random
    rotary_stage: Callable[[int], int]
    """From a length to the stage of its rotary frequencies. Sequences at different stages share no keys."""
    active_at: float = field(default_factory=time.monotonic)
    """When it began, or got its latest token."""
    matcher: Matcher | None = None
    """Where the reply stands in its grammar, if it has one."""
    routes_from: int = 0
    """The experts of the tokens before this position have been reported."""
    state: Any = None
    """What the decoder holds for it."""

    @classmethod
    def begin(cls, request: Request, policy: Policy) -> Self:
        ids = list(request.prompt)
        positions = policy.positions(ids, request.images)
        to_come = positions.max() + 1 + np.arange(request.sampling.max_new_tokens)
        return cls(
            request=request,
            ids=ids,
            keys=node_keys(ids, request.images, policy.rotary_stage(len(ids))),
            positions=np.hstack([positions, np.tile(to_come, (len(positions), 1))]),
            random=random.Random(request.sampling.seed),
            rotary_stage=policy.rotary_stage,
            routes_from=request.routes_from,
            matcher=request.grammar.matcher() if request.grammar else None,
        )

    @property
    def longest(self) -> int:
        return len(self.request.prompt) + self.request.sampling.max_new_tokens

    @property
    def stage(self) -> int:
        return self.rotary_stage(len(self.ids))

    def append(self, token: int) -> None:
        stage = self.stage
        self.ids.append(token)
        self.keys.append(token)
        if self.stage != stage:
            self.keys = node_keys(self.ids, self.request.images, self.stage)
        self.active_at = time.monotonic()
        if self.matcher:
            self.matcher.advance(token)

    def is_over(self, end_ids: frozenset[int]) -> bool:
        """Whether the token just appended was the reply's last."""
        last = self.ids[-1]
        has_failed = bool(self.matcher and self.matcher.error)
        return has_failed or last in end_ids or last in self.request.stop_ids or len(self.ids) == self.longest

    def span(self, path: np.ndarray, start: int) -> Span:
        images = self.request.images
        return Span(ids=self.ids, images=images, positions=self.positions, path=path, start=start, stage=self.stage)

    def image_around(self, depth: int) -> tuple[int, int]:
        """The image that a cut before `depth` would split, or the empty range at `depth`."""
        return next(((p.start, p.end) for p in self.request.images if p.start < depth < p.end), (depth, depth))


class Decoder(Protocol):
    """Computes next-token logits, keeping what it can between steps and between turns."""

    computed_tokens: int

    @property
    def capacity(self) -> float:
        """The most tokens that one request may have, with its reply."""
        ...

    def step(self, sequences: list[Decoding]) -> tuple[Tensor | None, dict[Decoding, int]]:
        """Logits, and the row in them of each sequence that is ready to sample. No logits if all must wait."""
        ...

    def drafted_row(self, sequence: Decoding) -> int | None:
        """The row of the last step's logits that follows the token just appended, if that step had guessed it."""
        ...

    def experts(self, sequences: list[Decoding]) -> list[tuple[bytes, ...]]:
        """In a mixture, for sequences that are ready to sample: the experts of their tokens from `routes_from` on."""
        ...

    def release(self, sequence: Decoding) -> None:
        """The sequence is over. Its cache stays until the room is needed."""
        ...

    def clear(self) -> None:
        """Forget everything computed. Running sequences start again from their tokens."""
        ...
