"""Turning the events of one HTTP request into the tokens of a reply."""

from typing import Any

from agentrl.engines.protocol import Request, Token
from agentrl.engines.vllm.allowed_tokens import AllowedTokens
from agentrl.engines.vllm.experts import ReportedExperts
from agentrl.engines.vllm.model_facts import ModelFacts
from agentrl.engines.vllm.token_api import read_tokens


class Reading:
    def __init__(
        self, request: Request, model: ModelFacts, experts: ReportedExperts, *, version: int, trains: bool
    ) -> None:
        self.tokens: list[Token] = []
        self.is_over = False
        """Whether the reply is finished, or has to go on in another request."""
        self._request = request
        self._model = model
        self._experts = experts
        self._version = version
        self._allowed = AllowedTokens(request, trains=trains)

    def sampling_params(self) -> dict[str, Any]:
        """What the request must ask for, so that all that training needs can be read."""
        params = self._allowed.sampling_params(self._model.vocabulary)
        return params | self._experts.sampling_params() if self._model.reports_experts else params

    def read(self, choice: dict[str, Any]) -> list[Token]:
        """The tokens that one event adds to the reply."""
        before = len(self.tokens)
        for token in read_tokens(choice, self._allowed.logprobs, self._version):
            self.tokens.append(self._allowed.record(token))
            if self._request.finish(self.tokens, self._model.end_ids) or self._allowed.is_outdated:
                self.is_over = True
                break
        if not self._model.reports_experts:
            return self.tokens[before:]
        if choice.get("routed_experts"):
            self._experts.read(choice["routed_experts"], len(self._request.prompt) + len(self.tokens) - 1)
        return self._experts.added_to(self.tokens[before:])
