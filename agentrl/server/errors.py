"""One kind of refusal, which each API writes in its own shape."""

from typing import Any

from agentrl.errors import AgentRLError, ConfigError, TaskError
from agentrl.rollouts.context_limit import ContextFull, PromptTooLong

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


class ApiError(AgentRLError):
    def __init__(self, status: int, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    @classmethod
    def of(cls, error: AgentRLError) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ContextFull | PromptTooLong):
            # Frameworks look for these words, or for the code, to know that they should compact the history.
            message = f"prompt is too long for this model's maximum context length: {error}"
            return cls(400, message, code="context_length_exceeded")
        return cls(400 if isinstance(error, ConfigError | TaskError) else 500, str(error))

    @classmethod
    def unsupported(cls, what: str, instead: str = "leave it out", *, param: str | None = None) -> "ApiError":
        message = f"{what:.200} is not supported: {instead}"
        return cls(400, message, code="unsupported_parameter", param=param or what[:200])

    @property
    def headers(self) -> dict[str, str]:
        """The official clients retry a 409 unless they are told not to."""
        return {409: {"x-should-retry": "false"}, 429: {"retry-after": "1"}}.get(self.status, {})

    def for_openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        types = _TYPES | {413: "request_too_large"}
        kind = "api_error" if self.status >= 500 else types.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}
