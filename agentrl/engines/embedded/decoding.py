"""A request while the embedded engine works on it."""

import random
from dataclasses import dataclass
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
    matcher: Matcher | None = None
    """Where the reply stands in its grammar, if it has one."""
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
            keys=node_keys(ids, request.images),
            positions=np.hstack([positions, np.tile(to_come, (len(positions), 1))]),
            random=random.Random(request.sampling.seed),
            matcher=request.grammar.matcher() if request.grammar else None,
        )

    def append(self, token: int) -> None:
        self.ids.append(token)
        self.keys.append(token)
        if self.matcher:
            self.matcher.advance(token)

    def span(self, path: np.ndarray, start: int) -> Span:
        return Span(ids=self.ids, images=self.request.images, positions=self.positions, path=path, start=start)

    def image_around(self, depth: int) -> tuple[int, int]:
        """The image that a cut before `depth` would split, or the empty range at `depth`."""
        return next(((p.start, p.end) for p in self.request.images if p.start < depth < p.end), (depth, depth))


class Decoder(Protocol):
    """Computes next-token logits, keeping what it can between steps and between turns."""

    computed_tokens: int

    def step(self, sequences: list[Decoding]) -> tuple[Tensor | None, dict[Decoding, int]]:
        """Logits, and the row in them of each sequence that is ready to sample. Earlier sequences go first."""
        ...

    def release(self, sequence: Decoding) -> None:
        """The sequence is over. Its cache stays until the room is needed."""
        ...

    def clear(self) -> None:
        """Forget everything computed."""
        ...
