"""Holding a vLLM server to a grammar, and learning which tokens it could choose from.

Under `top_p` or `top_k`, the tokens that were kept are those with a finite logprob, so the server is asked for a few
more logprobs than it may keep. Under a grammar alone, the same grammar is followed here.

vLLM can begin a grammar only at its start. So an interrupted reply goes on under the one set of tokens that may come
next, for as long as that set stays the same. In a thought or a long string, it does.
"""

import math
import random
from typing import Any

import numpy as np

from agentrl.engines.protocol import Request, Token
from agentrl.engines.vllm.token_api import NOT_FINITE
from agentrl.errors import ConfigError
from agentrl.models.allowed import from_ids, ids_of

MOST_KEPT = 64
"""In a run that trains, `top_p` and `top_k` keep no more tokens than this."""
SPARE_LOGPROBS = 6
"""One for the sampled token, one to show where the kept tokens end, and the rest for ties, which top-k keeps."""
MAX_LOGPROBS = MOST_KEPT + SPARE_LOGPROBS
GUIDANCE = '{"backend": "guidance"}'


class AllowedTokens:
    """Follows one HTTP request."""

    def __init__(self, request: Request, *, trains: bool) -> None:
        self._request = request
        self._lists_kept = trains and request.sampling.is_truncated
        self._top_k = min(request.sampling.top_k or MOST_KEPT, MOST_KEPT)
        self._matcher = request.grammar and request.grammar.matcher()
        self._by_grammar = self._matcher.allowed() if self._matcher else b""
        self._is_resumed = bool(request.grammar and request.grammar.begun)
        self._random = random.Random(request.sampling.seed)
        self.is_outdated = False
        """Whether the server's next token would be wrong, so that the reply must go on in another request."""
        self.logprobs = request.top_logprobs
        """How many alternatives to read."""
        if self._lists_kept:
            self.logprobs = max(self.logprobs, self._top_k + SPARE_LOGPROBS - 1)
        self._check()

    def sampling_params(self, vocabulary: int) -> dict[str, Any]:
        params: dict[str, Any] = {}
        if self._lists_kept:
            params |= {"top_k": self._top_k, "logprobs": min(self.logprobs + 1, vocabulary)}
        if self._is_resumed:
            # One repeat more than can be sampled: where a grammar is complete, it also allows the end token.
            lark = f"start: <[{_ranges(ids_of(self._by_grammar))}]>{{{self._request.sampling.max_new_tokens + 1}}}"
            params |= {"structured_outputs": {"grammar": lark}, "stream_interval": 1}
        elif self._request.grammar:
            params["structured_outputs"] = {"grammar": self._request.grammar.lark}
        return params

    def record(self, token: Token) -> Token:
        """The token with the set that it was drawn from."""
        if not (self.logprobs or self._matcher):  # the usual case, with nothing to add or to trim
            return token
        token = self._among_kept(token) if self._lists_kept else token._replace(allowed=self._by_grammar)
        finite = (pair for pair in token.alternatives[: self._request.top_logprobs] if pair[1] > NOT_FINITE)
        token = token._replace(alternatives=tuple(finite))
        if self._matcher:
            if not self._matcher.advance(token.id):
                raise ConfigError(
                    f"vLLM sampled a token that the reply's schema forbids. Start it with --structured-outputs-config "
                    f"'{GUIDANCE}' and no --reasoning-parser, and give it the same release of llguidance as agentrl has"
                )
            before = self._by_grammar
            self._by_grammar = self._matcher.allowed()
            self.is_outdated |= self._is_resumed and self._by_grammar != before
            self._check()
        return token

    def _among_kept(self, token: Token) -> Token:
        """If ties have filled the list, the tied tokens are left out, since some of them may be missing from it."""
        cutoff = token.alternatives[-1][1] if len(token.alternatives) == self.logprobs else NOT_FINITE
        kept = {other: logprob for other, logprob in token.alternatives if logprob > max(cutoff, NOT_FINITE)}
        kept = kept or {token.id: token.logprob}
        total = math.log(sum(map(math.exp, kept.values())))
        chosen = token.id
        if chosen not in kept:  # Drawing again among the rest gives each of them exactly its share.
            [chosen] = self._random.choices(list(kept), list(map(math.exp, kept.values())))
            self.is_outdated = True
        alternatives = tuple((other, logprob - total) for other, logprob in kept.items())
        allowed = from_ids(np.array(list(kept)))
        return token._replace(id=chosen, logprob=kept[chosen] - total, alternatives=alternatives, allowed=allowed)

    def _check(self) -> None:
        if self._matcher and self._matcher.error:
            raise self._matcher.error


def advice_on_refusal(request: Request, refusal: str) -> str:
    """How to start a server so that it takes this request, if that is what it lacks."""
    if request.sampling.is_truncated and "logprobs" in refusal:
        return f"To train under top_p or top_k, start it with --max-logprobs {MAX_LOGPROBS}"
    if request.grammar and "grammar" in refusal.lower():
        return f"For schemas and forced calls, start it with --structured-outputs-config '{GUIDANCE}'"
    return ""


def _ranges(ids: np.ndarray) -> str:
    breaks = np.flatnonzero(np.diff(ids) > 1)
    firsts = ids[np.append(0, breaks + 1)].tolist()
    lasts = ids[np.append(breaks, -1)].tolist()
    return ",".join(f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True))
