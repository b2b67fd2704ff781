"""Watching one episode's requests, to tell an engine that fails or hangs from a policy that stalls."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from agentrl.calling import Clock
from agentrl.engines.waiting import listening
from agentrl.errors import EngineError


class EngineWatch:
    def __init__(self) -> None:
        self.unanswered_tokens: int | None = None
        """How many tokens the latest request has had, if it is still open or was given up."""
        self.clock = Clock(None)
        """The episode's. It gets back the time in which a request waited for its turn in the engine."""
        self._given_back_until = 0.0
        self._errors: dict[object, EngineError] = {}
        self._last_heard: dict[object, float] = {}
        self._longest_silence = 0.0

    @property
    def error(self) -> EngineError | None:
        """An engine failure whose prompt has not been answered since. The agent may have caught it, and gone on."""
        return next(iter(self._errors.values()), None)

    @property
    def longest_silence(self) -> float:
        """The most seconds for which a request, finished or not, has had no word from the engine."""
        now = time.monotonic()
        return max([self._longest_silence, *(now - heard for heard in self._last_heard.values())])

    @contextmanager
    def request(self, prompt: object) -> Iterator[Callable[[], None]]:
        """Watch the request that the block makes. Call what this gives for each token."""
        request = object()
        given_up = False

        def note_silence() -> None:
            now = time.monotonic()
            self._longest_silence = max(self._longest_silence, now - self._last_heard[request])
            self._last_heard[request] = now

        def heard() -> None:
            note_silence()
            self.unanswered_tokens = (self.unanswered_tokens or 0) + 1

        def waiting() -> None:
            now = time.monotonic()
            self.clock.give_back(now - max(self._last_heard[request], self._given_back_until))  # requests may overlap
            self._last_heard[request] = self._given_back_until = now

        self._last_heard[request] = time.monotonic()
        self.unanswered_tokens = 0
        try:
            with listening(waiting):
                yield heard
            self._errors.pop(prompt, None)
        except EngineError as error:
            self._errors[prompt] = error
            raise
        except asyncio.CancelledError:
            given_up = True
            raise
        finally:
            note_silence()
            del self._last_heard[request]
            if not given_up:
                self.unanswered_tokens = None
