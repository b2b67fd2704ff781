"""What a session needs from a generation engine: token ids in, token ids out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol, Self

from agentrl.engines.grammar import Grammar
from agentrl.errors import EngineError
from agentrl.sampling import Sampling, derive_seed
from agentrl.trajectory import PlacedImage, Token


class EngineUnavailable(EngineError):
    """The fault is the engine's, not the request's: another replica, or this one later, may serve it."""


class RequestTooLong(EngineError):
    """The request does not fit the model's context or the engine's cache."""


@dataclass(frozen=True, kw_only=True)
class Request:
    prompt: Sequence[int]
    sampling: Sampling
    stop_ids: frozenset[int] = frozenset()
    """Ends the reply, as do the model's own end tokens. The stop token is part of the reply."""
    images: Sequence[PlacedImage] = ()
    top_logprobs: int = 0
    """How many of the likeliest alternatives to report beside each token."""
    streamed: bool = True
    """If not, nobody is reading along, and tokens may reach `on_token` up to a second late."""
    grammar: Grammar | None = None
    """The session makes it from the schemas and the choice of tool, so an engine reads neither."""
    routes_from: int = 0
    """The experts of the tokens before this position are known already."""

    def check(self, vocabulary: int, context: int | None, placeholders: Sequence[int]) -> None:
        """Refuse a bad request, before it can spoil a batch or kill a server."""
        if not self.prompt:
            raise EngineError("the prompt is empty")
        if not 0 <= min(self.prompt) <= max(self.prompt) < vocabulary:
            raise EngineError("the prompt has a token id outside the model's vocabulary")
        in_images = [i for placed in self.images for i in self.prompt[placed.start : placed.end]]
        filled = sum(map(in_images.count, placeholders))
        if filled != sum(map(self.prompt.count, placeholders)) or (self.images and not filled):
            raise EngineError("the prompt's image placeholders do not match its images")
        length = len(self.prompt) + self.sampling.max_new_tokens
        if context and length > context:
            raise RequestTooLong(f"the request needs {length} tokens, and the model takes {context}")

    def finish(self, tokens: Sequence[Token], end_ids: frozenset[int]) -> Literal["stop", "length"] | None:
        """Why a reply of these tokens is over, or None if it goes on. `end_ids` are the model's own."""
        if tokens and (tokens[-1].id in self.stop_ids or tokens[-1].id in end_ids):
            return "stop"
        return "length" if len(tokens) >= self.sampling.max_new_tokens else None

    def after(self, tokens: Sequence[Token]) -> Self:
        """The request for the rest of a reply that was interrupted."""
        if not tokens:
            return self
        # With the old seed, the rest would repeat the random draws of the beginning.
        seed = None if self.sampling.seed is None else derive_seed(self.sampling.seed, len(tokens))
        sampling = replace(self.sampling, max_new_tokens=self.sampling.max_new_tokens - len(tokens), seed=seed)
        ids = [token.id for token in tokens]
        grammar = self.grammar and replace(self.grammar, begun=[*self.grammar.begun, *ids])
        routes_from = self.routes_known_after(tokens)
        return replace(self, prompt=[*self.prompt, *ids], sampling=sampling, grammar=grammar, routes_from=routes_from)

    def routes_known_after(self, tokens: Sequence[Token]) -> int:
        """Up to which position experts are known, once these tokens have come."""
        return max([self.routes_from, *(token.routes.end for token in tokens)])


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
