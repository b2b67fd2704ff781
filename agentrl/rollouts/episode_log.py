"""Resuming in mid-episode. The agent runs again from its task, and the log answers what it had asked before.

An entry's key says what was asked, and for the how-manyth time. So the order of overlapping calls does not matter, and
a reply only ever follows the very prompt that it was sampled for. A branch's journal begins with the first entries
of another episode's: see `branching.py`.
"""

import asyncio
import functools
import hashlib
import json
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar
from typing import Any

import PIL.Image

from agentrl.calling import call
from agentrl.errors import ConfigError
from agentrl.store.journal import EpisodeJournal
from agentrl.store.json_codec import Encoder

logger = logging.getLogger(__name__)
_previous: ContextVar[str] = ContextVar("previous", default="")
"""The key of the last reply or result that this asyncio task asked for. It tells overlapping tasks apart."""


class EpisodeLog:
    """The replies and results of one episode, for all of its seats. Without a journal, it keeps nothing."""

    def __init__(self, journal: EpisodeJournal | None = None, entries: Iterable[dict[str, Any]] = ()) -> None:
        self.journal = journal
        self.has_diverged = False
        """Whether an env or a tool gave something else when its actions were repeated."""
        self.shared: set[str] = set()
        """The keys of the replies that a branch has from its parent."""
        self._asked: Counter[str] = Counter()
        self._replies: dict[str, Any] = {}
        self._results: dict[str, Any] = {}
        for entry in entries:
            if "reply" in entry:
                self._replies[entry["key"]] = entry["reply"]
                if entry.get("shared"):
                    self.shared.add(entry["key"])
            elif "result" in entry:
                self._results[entry["key"]] = entry["result"]
            else:
                self._results = {key: value for key, value in self._results.items() if key not in entry["void"]}

    @property
    def left_parent_early(self) -> bool:
        """Whether a branch that has ended never met the prompt of some reply of its parent's."""
        return not self.shared.isdisjoint(self._replies)

    def key(self, *what: Any) -> str:
        """The key of a request that is being made."""
        digest = digest_of(what)
        self._asked[digest] += 1
        return f"{digest}-{self._asked[digest]}"

    def logged_reply(self, key: str) -> Any:
        """The reply that this request had before the episode was resumed, or None."""
        _previous.set(key)
        return self._replies.pop(key, None)

    async def add_reply(self, key: str, reply: Any, version: int | None = None, *, trained: bool = True) -> None:
        """Log a new reply. `version` is that of the oldest weights that sampled it."""
        self.void_results()
        if self.journal:
            if version is not None:
                self.journal.tags["version"] = min(version, self.journal.tags.get("version", version))
            self.journal.note({"key": key, "reply": reply, "trained": trained})
            await self.journal.save()

    async def once(self, what: Any, work: Callable[[], Awaitable[Any]]) -> Any:
        """Do some work and log its result, unless the log has that."""
        if not self.journal:
            return await work()
        key = self.key("once", _previous.get(), what)  # `what` alone is the same for all calls of one lambda
        _previous.set(key)
        if key in self._results:
            await asyncio.sleep(0)
            return self._results.pop(key)
        result = await work()
        self.journal.note({"key": key, "result": result})
        await self.journal.save()
        return result

    async def repeated(self, what: Any, work: Callable[[], Awaitable[Any]]) -> Any:
        """Do some work that builds the episode's state, and so runs again on resuming. Notice if it then differs.

        The new result is the one that counts: it is what the state now is.
        """
        if not self.journal:
            return await work()
        key = self.key("repeated", what)
        result = await work()
        digest = digest_of(result)
        logged = self._results.pop(key, None)
        if logged == digest:
            return result
        if logged is not None:
            if not (self.has_diverged or self.shared):
                logger.warning(
                    "%s: %s did not repeat itself, so the episode goes on from there", self.journal.key, what
                )
            self.has_diverged = True
            self.void_results()
        self.journal.note({"key": key, "result": digest})  # It can wait for the next reply.
        return result

    def void_results(self) -> None:
        """Drop the results that have not been asked for again. They belong to a history that the episode has left."""
        if self.journal and self._results:
            self.journal.note({"void": list(self._results)})
            self._results.clear()

    async def call_once(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """What `session.once` does."""
        if not callable(function):
            raise ConfigError(
                f"once takes a function and its arguments, as in once(search, query), not {function!r:.80}"
            )

        async def work() -> Any:
            result = await call(function, *args)
            encoder = Encoder()
            encoder.encode(result)
            if encoder.inexact:
                raise ConfigError(
                    f"once cannot record a {encoder.inexact[0]}. Return plain data: text, numbers, lists, tuples, "
                    "dicts, bytes, arrays or images"
                )
            return result

        return await self.once([_name_of(function), args], work)


class _Hasher(Encoder):
    def _stand_in(self, value: Any) -> str:
        return type(value).__qualname__  # Its repr may hold an address.

    def _encode(self, value: Any, parents: tuple[int, ...]) -> Any:
        is_image = isinstance(value, PIL.Image.Image)  # Compressing it would hold up the event loop.
        return super()._encode(value.tobytes() if is_image else value, parents)


def digest_of(value: Any) -> str:
    """A hash that is equal in every process. Of an object that is not plain data, only its type counts."""
    encoded = _Hasher().encode(value)
    return hashlib.sha256(json.dumps(encoded).encode()).hexdigest()[:32]


def _name_of(function: Callable[..., Any]) -> Any:
    if isinstance(function, functools.partial):
        return [_name_of(function.func), function.args, function.keywords]
    return getattr(function, "__qualname__", type(function).__qualname__)
