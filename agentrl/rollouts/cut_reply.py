"""The experts of a reply that was cut at a stop string, before its engine had reported them."""

from dataclasses import replace

from agentrl.engines.protocol import Engine, Request
from agentrl.sampling import Sampling
from agentrl.trajectory import Routes, Token


async def with_deferred_routes(engine: Engine, request: Request, tokens: list[Token]) -> list[Token]:
    """Asks for the last token once more, only for the experts that come with it. The engine has the rest cached."""
    last = tokens[-1]
    known = request.routes_known_after(tokens)
    if not last.routes.deferred or known >= len(request.prompt) + len(tokens) - 1:
        return tokens
    again = request.after(tokens[:-1])
    plain = Sampling(max_new_tokens=1)
    generation = await engine.generate(replace(again, sampling=plain, grammar=None, top_logprobs=0, routes_from=known))
    experts = last.routes.experts + generation.tokens[0].routes.experts
    return [*tokens[:-1], last._replace(routes=Routes(again.routes_from, experts))]
