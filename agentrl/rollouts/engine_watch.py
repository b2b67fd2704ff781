"""Watching one episode's requests, to tell an engine that fails or hangs from a policy that stalls."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from agentrl.errors import EngineError


class EngineWatch:
    def __init__(self) -> None:
        self.error: EngineError | None = None
        """What the latest request failed with. An agent may have caught it, and given up."""
        self._last_heard: dict[object, float] = {}
        self._longest_silence = 0.0

    @property
    def longest_silence(self) -> float:
        """The most seconds for which a request, finished or not, has waited for its next token."""
        now = time.monotonic()
        return max([self._longest_silence, *(now - heard for heard in self._last_heard.values())])

    @contextmanager
    def request(self) -> Iterator[Callable[[], None]]:
        """Watch the request that the block makes. Call what this gives for each token."""
        request = object()

        def heard() -> None:
            now = time.monotonic()
            self._longest_silence = max(self._longest_silence, now - self._last_heard[request])
            self._last_heard[request] = now

        self._last_heard[request] = time.monotonic()
        try:
            yield heard
            self.error = None
        except EngineError as error:
            self.error = error
            raise
        finally:
            heard()
            del self._last_heard[request]
