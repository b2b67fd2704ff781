"""The experts of a reply's tokens, which vLLM reports all at once when a request ends."""

import base64
import io
from typing import Any

import numpy as np

from agentrl.trajectory import Routes, Token, experts_by_token

NO_EXPERTS = (
    "vLLM at %s does not report experts, so the trainer will choose its own, which in bfloat16 can unsettle training. "
    "On a GPU, start it with --enable-return-routed-experts. --no-router-replay silences this"
)


class ReportedExperts:
    """Follows one reply through all its HTTP requests. A report waits for the next token, which takes it along."""

    def __init__(self, start: int) -> None:
        self._waiting = Routes(start)

    def sampling_params(self) -> dict[str, Any]:
        return {"routed_experts_prompt_start": self._waiting.end}

    def read(self, encoded: str, computed: int) -> None:
        """Take a request's report, as far as the first `computed` tokens of the sequence."""
        table = np.load(io.BytesIO(base64.b64decode(encoded)), allow_pickle=False)
        fresh = experts_by_token(table[: max(0, computed - self._waiting.end)])
        self._waiting = Routes(self._waiting.start, self._waiting.experts + fresh)

    def added_to(self, tokens: list[Token]) -> list[Token]:
        """An event's tokens, of which the last takes what is waiting."""
        marked = [token._replace(routes=Routes(deferred=True)) for token in tokens]
        if tokens and self._waiting.experts:
            marked[-1] = tokens[-1]._replace(routes=self._waiting._replace(deferred=True))
            self._waiting = Routes(self._waiting.end)
        return marked
