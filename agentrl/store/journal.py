"""The journals of unfinished episodes. Each is one row, which gains a field for each entry as the episode goes on."""

import json
import logging
from collections.abc import Iterable
from itertools import count
from typing import Any

from agentrl.store.cells import Cells, StoreError, Tags, bytes_cell, view
from agentrl.store.interface import Store
from agentrl.store.json_codec import Encoder, decode

JOURNALS = "journals"

logger = logging.getLogger(__name__)


class EpisodeJournal:
    """A list of entries that outlives the process. Its fields are the entries by number, and their blobs by digest."""

    def __init__(self, store: Store, key: str, cells: Cells | None = None) -> None:
        """`cells` are what the row holds already."""
        cells = cells or {}
        numbers = sorted(int(name) for name in cells if _is_entry(name))
        blobs = {name: bytes(view(cell)) for name, cell in cells.items() if not _is_entry(name)}
        self.key = key
        self.tags: Tags = {}
        """They are stored with each save."""
        self.earlier: list[Any] = []
        """The entries that it had when it was opened."""
        try:
            for number in range(len(numbers)):
                self.earlier.append(decode(json.loads(bytes(view(cells[str(number)]))), blobs))
        except KeyError:
            logger.warning("the journal of %s is damaged, so that episode starts again", key)
        self.is_whole = len(self.earlier) == len(numbers)
        self._store = store
        self._numbers = count(len(numbers))
        self._blobs = set(blobs)
        self._unsaved: Cells = {}
        self._has_warned = False
        self._is_released = False

    def note(self, entry: Any) -> None:
        """Add an entry, which the next `save` stores."""
        encoder = Encoder()
        text = json.dumps(encoder.encode(entry)).encode()
        for digest in encoder.blobs.keys() - self._blobs:
            self._unsaved[digest] = bytes_cell(encoder.blobs[digest])
            self._blobs.add(digest)
        self._unsaved[str(next(self._numbers))] = bytes_cell(text)

    async def save(self) -> None:
        """Store what was noted. What a full disk or a cancellation keeps out goes with the next save."""
        cells = dict(self._unsaved)
        if not cells or self._is_released:
            return
        try:
            await self._store.put_cells([self.key], [cells], partition=JOURNALS, tags=[self.tags])
        except StoreError as error:  # The policy is not at fault, so its episode must not fail.
            if not self._has_warned:
                logger.warning("the turns of %s are not logged: %s", self.key, error)
            self._has_warned = True
            return
        for name in cells:
            self._unsaved.pop(name, None)

    def release(self) -> None:
        """Store no more. A call that outlives its episode would bring back a deleted row, or write into a retry's."""
        self._is_released = True


class Journals:
    """The journals in one store. Only one process at a time may write to each."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._begun: set[str] | None = None
        """The keys that may have a row, so that a new episode starts without a wait."""

    async def tags(self) -> dict[str, Tags]:
        stored = await self._store.tags(JOURNALS)
        self._begun = {*stored, *(self._begun or ())}
        return stored

    def new(self, key: str) -> EpisodeJournal:
        """A journal under a key that was never used."""
        if self._begun is not None:
            self._begun.add(key)
        return EpisodeJournal(self._store, key)

    async def open(self, key: str) -> EpisodeJournal:
        """The journal under a key, with whatever an earlier attempt left in it."""
        if self._begun is None:
            await self.tags()
        if key not in (self._begun or ()) or not (tags := await self._store.tags(JOURNALS, [key])):
            return self.new(key)
        [cells] = await self._store.get_cells([key], None, partition=JOURNALS)
        journal = EpisodeJournal(self._store, key, cells)
        journal.tags = tags[key]
        if not journal.is_whole:  # Its later entries may rest on those that are lost.
            await self.delete([key])
            return self.new(key)
        return journal

    async def close(self, key: str, tags: Tags) -> None:
        """Drop a journal's entries, and leave these tags in their place."""
        await self._store.put_cells([key], [{}], partition=JOURNALS, tags=[tags], mode="replace")

    async def delete(self, keys: Iterable[str]) -> None:
        keys = list(keys)
        await self._store.delete(keys, partition=JOURNALS)
        if self._begun:
            self._begun.difference_update(keys)

    async def oldest_versions(self) -> dict[str, int]:
        """For each group with logged replies, the oldest weights that sampled any."""
        logged = [(tags["version"], tags["group"]) for tags in (await self.tags()).values() if "version" in tags]
        return {group: version for version, group in sorted(logged, reverse=True)}

    async def delete_under(self, prefix: str) -> None:
        await self.delete(key for key in await self.tags() if key.startswith(prefix))


def _is_entry(name: str) -> bool:
    return len(name) < 20  # a digest is longer
