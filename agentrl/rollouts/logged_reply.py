"""A sampled reply as a journal holds it, and as an engine that says it again."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from agentrl.engines.protocol import Generation, Request
from agentrl.store.token_fields import from_buffer, to_array
from agentrl.trajectory import BYTES, Routes, Token


def packed(generation: Generation) -> dict[str, Any]:
    """Few values, however many tokens: a journal's encoder is slow on each."""
    tokens = generation.tokens
    numbers = [(*token[:4], token.routes.start, len(token.routes.experts)) for token in tokens]
    ragged = [token.allowed for token in tokens] + [each for token in tokens for each in token.routes.experts]
    return {"finish": generation.finish, "numbers": json.dumps(numbers), "ragged": to_array(ragged, BYTES).tobytes()}


def unpacked(logged: dict[str, Any]) -> Generation:
    numbers = json.loads(logged["numbers"])
    ragged = from_buffer(memoryview(logged["ragged"]), BYTES, len(numbers) + sum(row[-1] for row in numbers))
    tokens = []
    taken = len(numbers)
    for (token_id, logprob, version, alternatives, start, routed), allowed in zip(numbers, ragged, strict=False):
        routes = Routes(start, tuple(ragged[taken : taken + routed]))
        tokens.append(Token(token_id, logprob, version, tuple(map(tuple, alternatives)), allowed, routes))
        taken += routed
    return Generation(tokens=tokens, finish=logged["finish"])


@dataclass(frozen=True)
class LoggedEngine:
    """Gives one logged reply token by token, so that streams and stop strings work as they did."""

    logged: dict[str, Any]

    async def generate(self, request: Request, on_token: Callable[[Token], None] | None = None) -> Generation:
        await asyncio.sleep(0)
        generation = unpacked(self.logged)
        if on_token:
            for token in generation.tokens:
                on_token(token)
        return generation
