"""The store's interface. It checks requests and routes keys; a subclass says only how to reach a shard."""

from __future__ import annotations

import asyncio
import json
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeVar

from agentrl.store.cells import Cells, StoreError, Tags, flatten, laid_out
from agentrl.store.folder import shard_of
from agentrl.store.shard import Mode
from agentrl.store.tensors import to_cells, to_tensordict

if TYPE_CHECKING:
    from tensordict import TensorDict

PARTITION = "default"
RETENTION = 16 * 2**30
MAX_TAG_BYTES = 2**20
POLL_SECONDS = 0.02

T = TypeVar("T")

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Stats:
    rows: int
    bytes: int
    """In the tensors of live rows."""


class Store(ABC):
    """Rows of tensors by key, in named partitions. A change to one row is atomic, and logged before it returns."""

    shards: int

    async def put(
        self, keys: Iterable[str], rows: TensorDict, *, partition: str = PARTITION, tags: Sequence[Tags] | None = None
    ) -> None:
        """Create rows, or set these fields of existing ones. New rows wait while the store is at its capacity."""
        keys = _strings(keys)
        await self.put_cells(keys, to_cells(rows, len(keys)), partition=partition, tags=tags)

    async def get(
        self, keys: Iterable[str], fields: Iterable[str] | None = None, *, partition: str = PARTITION
    ) -> TensorDict:
        """A copy of the rows, in the order of `keys`. A missing key or field is an error."""
        keys = _strings(keys)
        return to_tensordict(keys, await self.get_cells(keys, fields, partition=partition))

    async def tag(self, keys: Iterable[str], tags: Sequence[Tags], *, partition: str = PARTITION) -> None:
        """Merge one dict into the tags of each existing row."""
        keys = _strings(keys)
        tags = _copied(tags, keys)
        await _all(
            self.call(shard, "tag", partition, _pick(keys, at), _pick(tags, at)) for shard, at in self._route(keys)
        )

    async def tags(self, partition: str = PARTITION, keys: Iterable[str] | None = None) -> dict[str, Tags]:
        """The tags of all live rows, or of those among `keys`, sorted by key."""
        parts = await (self.call_all("tags", partition) if keys is None else self.call_owners("tags", partition, keys))
        return dict(sorted(item for part in parts for item in json.loads(part).items()))

    async def delete(self, keys: Iterable[str], *, partition: str = PARTITION) -> None:
        """Forget live rows. Other keys are ignored."""
        await self.call_owners("delete", partition, keys)

    async def archive(self, keys: Iterable[str], *, partition: str = PARTITION) -> None:
        """Move live rows out of memory. They stay on disk, for export, until the retention drops them."""
        if await self.call_owners("archive", partition, keys):
            await self.report_losses()

    async def clear(self, partition: str = PARTITION) -> None:
        await self.call_all("delete", partition)

    async def stats(self) -> Stats:
        rows, sizes = zip(*await self.call_all("stats"), strict=True)
        return Stats(rows=sum(rows), bytes=sum(sizes))

    async def sync(self) -> None:
        """Make every change that has returned so far survive a power loss, too."""
        await self.call_all("sync")

    @abstractmethod
    async def close(self) -> None:
        """Sync, and free the memory and the folder."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    # What follows serves the other modules of this package.

    async def report_losses(self) -> None:
        for losses in await self.call_all("losses"):
            for loss in losses:
                logger.warning("%s", loss)

    async def put_cells(
        self, keys: list[str], rows: list[Cells], *, partition: str, tags: Sequence[Tags] | None, mode: Mode = "merge"
    ) -> None:
        _strings([partition])
        if len(set(keys)) < len(keys):
            raise StoreError(f"the key {Counter(keys).most_common(1)[0][0]!r} appears twice in one put")
        tags = [] if tags is None else _copied(tags, keys)

        async def put(shard: int, at: list[int]) -> None:
            own = _pick(rows, at)
            request = (partition, _pick(keys, at), laid_out(own, None), tags and _pick(tags, at), self._pack(own), mode)
            while not await self.call(shard, "put", *request):
                while not await self.call(shard, "has_room"):
                    await asyncio.sleep(POLL_SECONDS)

        await _all(put(shard, at) for shard, at in self._route(keys))

    async def get_cells(self, keys: list[str], fields: Iterable[str] | None, *, partition: str) -> list[Cells]:
        fields = None if fields is None else _strings(fields)
        routes = self._route(keys)
        parts = await _all(self.call(shard, "get", partition, _pick(keys, at), fields) for shard, at in routes)
        found = {i: row for (_, at), part in zip(routes, parts, strict=True) for i, row in zip(at, part, strict=True)}
        return [found[i] for i in range(len(keys))]

    @abstractmethod
    async def call(self, shard: int, method: str, *args: Any) -> Any:
        """Run a method of `Shard`."""

    async def call_all(self, method: str, *args: Any) -> list[Any]:
        return await _all(self.call(shard, method, *args) for shard in range(self.shards))

    async def call_owners(self, method: str, partition: str, keys: Iterable[str], *args: Any) -> list[Any]:
        """Call each shard with its share of the keys."""
        keys = _strings(keys)
        return await _all(
            self.call(shard, method, partition, _pick(keys, at), *args) for shard, at in self._route(keys)
        )

    def _pack(self, rows: list[Cells]) -> Any:
        """The `data` of `Shard.put`. A copy, since the caller may change its tensors afterwards."""
        return flatten(rows)

    def _route(self, keys: list[str]) -> list[tuple[int, list[int]]]:
        positions: dict[int, list[int]] = {}
        for position, key in enumerate(keys):
            positions.setdefault(shard_of(key, self.shards), []).append(position)
        return list(positions.items())


async def _all(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    pending = list(awaitables)
    if len(pending) == 1:
        return [await pending[0]]
    tasks = [asyncio.ensure_future(awaitable) for awaitable in pending]
    try:
        return await asyncio.gather(*tasks)
    finally:  # the rest of a failed put could wait for room, and then overwrite a later put
        for task in tasks:
            task.cancel()


def _pick(items: Sequence[T], positions: list[int]) -> list[T]:
    return [items[position] for position in positions]


def _strings(names: Iterable[str]) -> list[str]:
    if isinstance(names, str):
        raise StoreError(f"expected a list of names, not the one string {names!r}")
    names = list(names)
    for name in names:
        if not isinstance(name, str):
            raise StoreError(f"keys, fields and partitions are named by strings, not by {name!r}")
    return names


def _copied(tags: Sequence[Tags], keys: list[str]) -> list[Tags]:
    """The tags as a replay would give them."""
    if len(tags) != len(keys) or not all(isinstance(entry, dict) for entry in tags):
        raise StoreError(f"tags must be a list of {len(keys)} dicts, one for each key")
    try:
        texts = [json.dumps(entry) for entry in tags]
    except (TypeError, ValueError, RecursionError) as error:
        raise StoreError(f"tags must be JSON: {error}") from error
    if any(len(text) > MAX_TAG_BYTES for text in texts):
        raise StoreError(f"a row's tags may take {MAX_TAG_BYTES} bytes; put larger data in a field")
    return [json.loads(text) for text in texts]
