"""A set of episodes that can be searched while it is read. Long work runs in slices, between the requests."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from cachetools import LRUCache

from agentrl.render.tokens import token_texts
from agentrl.store.catalog import Catalog, Entry
from agentrl.store.cells import StoreError
from agentrl.viewer.journals import HeldOut
from agentrl.viewer.query import Query, newest_first
from agentrl.viewer.search import EpisodeText, Excerpt, Phrase

SLICE_SECONDS = 0.004
PATIENCE_SECONDS = 0.05
"""How long the first page waits for the whole index before it settles for a preview."""
SEARCH_SECONDS = 0.5
"""How long one request searches. The next one for that text goes on from there."""
REMEMBERED_SEARCHES = 4


class Matches(NamedTuple):
    entries: list[Entry]
    unsearched: int = 0


class Listing:
    def __init__(self, source: Catalog | HeldOut, tokenizer: Callable[[], Any]) -> None:
        self.source = source
        self._tokenizer = tokenizer
        self._reading: asyncio.Task[None] | None = None
        self._indexed: dict[str, Entry] | None = None
        self._ordered: list[Entry] = []
        self._searches = LRUCache[str, dict[Entry, bool]](REMEMBERED_SEARCHES)

    def refresh(self) -> asyncio.Task[None]:
        """Start to read what is new. All requests share one reading, which goes on when they hang up."""
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read())
            # Its error goes to whoever waits, and the next reading meets it again.
            self._reading.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._reading

    async def _read(self) -> None:
        await _in_slices(self.source.update())
        if self._indexed is not self.source.entries:
            self._indexed = self.source.entries
            self._ordered = newest_first(self._indexed.values())

    async def preview(self) -> list[Entry]:
        """The newest episodes if the first reading is taking long, else none."""
        if self._indexed is None and isinstance(self.source, Catalog):
            done, _ = await asyncio.wait([self.refresh()], timeout=PATIENCE_SECONDS)
            if not done:
                return newest_first(self.source.preview().values())
        return []

    async def select(self, query: Query) -> Matches:
        await asyncio.shield(self.refresh())
        entries = query.filtered(self._ordered)
        if not query.text:
            return Matches(query.sorted(entries))
        # Paging, sorting and a live run's new episodes then cost no second search.
        known = self._searches.get(query.text, {})
        known = self._searches[query.text] = {entry: known[entry] for entry in entries if entry in known}
        unknown = [entry for entry in entries if entry not in known]
        await _in_slices(self._search(unknown, Phrase(query.text), known), SEARCH_SECONDS)
        return Matches(query.sorted([entry for entry in entries if known.get(entry)]), len(entries) - len(known))

    def excerpt(self, entry: Entry, phrase: Phrase | None) -> Excerpt:
        return EpisodeText.of(entry.read(), entry.tags.get("error")).excerpt(entry.tags.get("turns", 0), phrase)

    def task_label(self, entry: Entry) -> str:
        return EpisodeText.of(entry.read(), None).task_label(entry.tags.get("turns", 0))

    def _search(self, entries: list[Entry], phrase: Phrase, found: dict[Entry, bool]) -> Iterator[None]:
        for entry in entries:
            record, error = entry.read(), entry.tags.get("error")
            may_match = error or phrase.may_be_in(record)
            matches = may_match and any(map(phrase.is_in, EpisodeText.of(record, error).texts()))
            found[entry] = bool(matches) or any(map(phrase.is_in, self._unrecorded_texts(entry, record)))
            yield

    def _unrecorded_texts(self, entry: Entry, record: bytes) -> Iterator[str]:
        """Release 0.1.0 kept the turns before a compaction only as tokens."""
        if entry.tags.get("forks") and b'"transcript": [' not in record and (tokenizer := self._tokenizer()):
            with suppress(StoreError):  # the source's problems now name it
                found = self.source.episode(entry.key)
                for segment in found[0].trajectory.segments if found else ():
                    yield "".join(token_texts(segment.sampled("ids"), tokenizer))


async def _in_slices(work: Iterable[None], seconds: float = math.inf) -> None:
    """Do the work, or as much as fits in `seconds`."""
    start = time.monotonic()
    due = start + SLICE_SECONDS
    for _ in work:
        if time.monotonic() > due:
            if due > start + seconds:
                return
            await asyncio.sleep(0)
            due = time.monotonic() + SLICE_SECONDS
