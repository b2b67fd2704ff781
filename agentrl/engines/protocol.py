"""What a session needs from a generation engine: token ids in, token ids out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from agentrl.sampling import Sampling, Token
from agentrl.trajectory import PlacedImage


@dataclass(frozen=True, kw_only=True)
class Request:
    prompt: Sequence[int]
    sampling: Sampling
    stop_ids: frozenset[int] = frozenset()
    """Ends the reply, as do the model's own end tokens. The stop token is part of the reply."""
    images: Sequence[PlacedImage] = ()
    top_logprobs: int = 0
    """How many of the likeliest alternatives to report beside each token."""


@dataclass(frozen=True, kw_only=True)
class Generation:
    tokens: list[Token]
    finish: Literal["stop", "length"]
    """`stop` whenever the last token is a stop token, even exactly at `max_new_tokens`."""


class Engine(Protocol):
    async def generate(self, request: Request, on_token: Callable[[Token], None] | None = None) -> Generation:
        """Sample one reply. Cancelling the call stops the work.

        `on_token` is called in the caller's event loop for each token, in order, before the call returns. If it
        raises, generation stops and the call raises that error.
        """
        ...
