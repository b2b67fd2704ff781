"""Recognising an outage among errors, and how long to wait before trying again."""

import errno
import random
import socket
from collections.abc import Iterator

from agentrl.errors import EngineError, OutageError

RETRIES = 5
FIRST_PAUSE = 1.0
LONGEST_PAUSE = 30.0

_BUSY_STATUSES = (408, 429, 502, 503, 504, 529)
"""A 500 is not among them: a server often gives it for an input that it cannot handle."""
_CLIENT_ERRORS = {
    "APIConnectionError",  # openai and anthropic
    "InternalServerError",
    "NetworkError",  # httpx
    "ConnectTimeout",
    "RemoteProtocolError",
    "ConnectionError",  # Python's own, requests and redis
    "ClientConnectionError",  # aiohttp
}
"""Known by name, so that none of these libraries has to be installed."""


def is_outage(error: BaseException) -> bool:
    """Whether this error, or one that it was raised from, says that a service or the network is down."""
    seen = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        if _says_so(cause):
            return True
        seen.append(cause)
        cause = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)
    return False


def pauses(retries: int, scale: float = 1.0) -> Iterator[float]:
    """The seconds to wait before each retry. They double, and vary so that callers do not all return at once."""
    pause = FIRST_PAUSE
    for _ in range(retries):
        yield scale * pause * random.SystemRandom().uniform(0.8, 1.2)
        pause = min(2 * pause, LONGEST_PAUSE)


def _says_so(error: BaseException) -> bool:
    if isinstance(error, BrokenPipeError):  # usually a child process, which the policy may have killed
        return False
    if isinstance(error, OutageError | EngineError | socket.gaierror):
        return True
    if isinstance(error, OSError) and error.errno in (errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENETDOWN):
        return True
    if isinstance(error, ExceptionGroup):
        return all(map(is_outage, error.exceptions))
    if any(kind.__name__ in _CLIENT_ERRORS for kind in type(error).__mro__):
        return True
    answer = getattr(error, "response", error)
    return getattr(answer, "status_code", getattr(answer, "status", None)) in _BUSY_STATUSES
