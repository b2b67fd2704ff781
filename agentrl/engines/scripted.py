"""An engine that says what it is told to."""

import asyncio
from collections.abc import Callable, Iterable, Sequence

from agentrl.engines.protocol import Generation, Request, Token
from agentrl.errors import EngineError


class ScriptedEngine:
    """Returns the given lists of token ids in turn, or what `replies(request)` gives, with logprob 0.

    A script plays the whole model: its last token ends the reply, unless `max_new_tokens` cuts it first.
    """

    def __init__(self, replies: Iterable[Sequence[int]] | Callable[[Request], Sequence[int]]) -> None:
        self.replies = replies if callable(replies) else list(replies)
        self.requests: list[Request] = []

    async def generate(self, request: Request, on_token: Callable[[Token], None] | None = None) -> Generation:
        turn = len(self.requests)
        self.requests.append(request)
        if callable(self.replies):
            script = self.replies(request)
        elif turn < len(self.replies):
            script = self.replies[turn]
        else:
            raise EngineError(f"the script has {len(self.replies)} replies, and reply {turn + 1} was asked for")
        await asyncio.sleep(0)  # As with a real engine, other episodes run meanwhile.
        tokens = [Token(token_id, 0.0, 0) for token_id in script[: request.sampling.max_new_tokens]]
        if on_token:
            for token in tokens:
                on_token(token)
        return Generation(tokens=tokens, finish="stop" if len(tokens) == len(script) else "length")
