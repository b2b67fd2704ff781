"""The store's interface. It checks requests and routes keys; a subclass says only how to reach a shard."""

from __future__ import annotations

import asyncio
import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeVar

from agentrl.concurrency import gather_or_cancel
from agentrl.store.cells import Cells, StoreError, Tags, flatten, laid_out
from agentrl.store.folder import shard_of
from agentrl.store.repair import warn_of
from agentrl.store.shard import Mode, Shard
from agentrl.store.tensors import to_cells, to_tensordict

if TYPE_CHECKING:
    from tensordict import TensorDict

PARTITION = "default"
RETENTION = 16 * 2**30
MAX_TAG_BYTES = 2**20
POLL_SECONDS = 0.02

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Stats:
    rows: int
    bytes: int
    """In the tensors of live rows."""


class Store(ABC):
    """Rows of tensors by key, in named partitions. A change to one row is atomic, and logged before it returns."""

    shards: int
    outlasts_a_kill = True
    """Whether its rows survive the process that writes them."""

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
        shares = self._share_out(keys, _copied(tags, keys))
        await _all(self.call(shard, Shard.tag, partition, *share) for shard, share in shares.items())

    async def tags(self, partition: str = PARTITION, keys: Iterable[str] | None = None) -> dict[str, Tags]:
        """The tags of all live rows, or of those among `keys`, sorted by key."""
        if keys is None:
            parts = await self.call_all(Shard.tags, partition)
        else:
            parts = await self.call_owners(Shard.tags, partition, keys)
        return dict(sorted(item for part in parts for item in json.loads(part).items()))

    async def delete(self, keys: Iterable[str], *, partition: str = PARTITION) -> None:
        """Forget live rows. Other keys are ignored."""
        await self.call_owners(Shard.delete, partition, keys)

    async def archive(self, keys: Iterable[str], *, partition: str = PARTITION) -> None:
        """Move live rows out of memory. They stay on disk, for export, until the retention drops them."""
        if await self.call_owners(Shard.archive, partition, keys):
            await self.report_losses()

    async def clear(self, partition: str = PARTITION) -> None:
        await self.call_all(Shard.delete, partition)

    async def stats(self) -> Stats:
        rows, sizes = zip(*await self.call_all(Shard.stats), strict=True)
        return Stats(rows=sum(rows), bytes=sum(sizes))

    async def sync(self) -> None:
        """Make every change that has returned so far survive a power loss, too."""
        await self.call_all(Shard.sync)

    @abstractmethod
    async def close(self) -> None:
        """Sync, and free the memory and the folder."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    # What follows serves the other modules of this package.

    async def spill(self, keys: Iterable[str], *, partition: str = PARTITION) -> None:
        """Keep these live rows on the disk instead of in memory, if the store has a folder."""
        await self.call_owners(Shard.spill, partition, keys)

    async def compact(self) -> None:
        """Give back the disk space of rows that have been deleted or archived. A full disk leaves it as it is."""
        with suppress(StoreError):
            await self.call_all(Shard.compact)

    async def report_losses(self) -> None:
        for losses in await self.call_all(Shard.losses):
            warn_of(losses)

    async def put_cells(
        self, keys: list[str], rows: list[Cells], *, partition: str, tags: Sequence[Tags] | None, mode: Mode = "merge"
    ) -> None:
        _strings([partition])
        if len(set(keys)) < len(keys):
            raise StoreError(f"the key {Counter(keys).most_common(1)[0][0]!r} appears twice in one put")
        tags = [] if tags is None else _copied(tags, keys)

        async def put(shard: int, keys: list[str], rows: list[Cells], tags: list[Tags]) -> None:
            async def send(data: Any) -> None:
                while not await self.call(shard, Shard.put, partition, keys, laid_out(rows, None), tags, data, mode):
                    while not await self.call(shard, Shard.has_room):
                        await asyncio.sleep(POLL_SECONDS)

            await self._deliver(shard, rows, send)

        await _all(put(shard, *share) for shard, share in self._share_out(keys, rows, tags).items())

    async def get_cells(
        self, keys: list[str], fields: Iterable[str] | None, *, partition: str, optional: Collection[str] = ()
    ) -> list[Cells]:
        fields = None if fields is None else _strings(fields)
        parts = await self.call_owners(Shard.get, partition, keys, fields, optional)
        found = {key: cells for part in parts for key, cells in part.items()}
        return [found[key] for key in keys]

    @abstractmethod
    async def call(self, shard: int, method: Callable[..., T], *args: Any) -> T:
        """Run a method of `Shard`, such as `Shard.get`, on one shard."""

    async def call_all(self, method: Callable[..., T], *args: Any) -> list[T]:
        return await _all(self.call(shard, method, *args) for shard in range(self.shards))

    async def call_owners(self, method: Callable[..., T], partition: str, keys: Iterable[str], *args: Any) -> list[T]:
        """Call each shard with its share of the keys."""
        shares = self._share_out(_strings(keys))
        return await _all(self.call(shard, method, partition, *share, *args) for shard, share in shares.items())

    async def _deliver(self, shard: int, rows: list[Cells], send: Callable[[Any], Awaitable[None]]) -> None:
        """Call `send` with the `data` of `Shard.put`. It is a copy, since the caller may change its tensors later."""
        await send(flatten(rows))

    def _share_out(self, keys: list[str], *others: Sequence[Any]) -> dict[int, list[list[Any]]]:
        """For each shard: its share of the keys, then of each other list. Those are empty or parallel to the keys."""
        positions: dict[int, list[int]] = {}
        for position, key in enumerate(keys):
            positions.setdefault(shard_of(key, self.shards), []).append(position)
        return {
            shard: [[items[at] for at in own] if items else [] for items in (keys, *others)]
            for shard, own in positions.items()
        }


async def _all(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Await the calls to several shards. If one fails, the rest are cancelled, so that no put lands late."""
    pending = list(awaitables)
    return [await pending[0]] if len(pending) == 1 else await gather_or_cancel(pending)


def _strings(names: Iterable[str]) -> list[str]:
    if isinstance(names, str):
        raise StoreError(f"expected a list of names, not the one string {names!r}")
    names = list(names)
    for name in names:
        if not isinstance(name, str):
            raise StoreError(f"keys, fields and partitions are named by strings, not by {name!r}")
    return names


def _copied(tags: Sequence[Tags], keys: list[str]) -> list[Tags]:
    """Check the tags, and copy them through JSON, so that they are the same before and after a restart."""
    if len(tags) != len(keys) or not all(isinstance(entry, dict) for entry in tags):
        raise StoreError(f"tags must be a list of {len(keys)} dicts, one for each key")
    try:
        texts = [json.dumps(entry) for entry in tags]
    except (TypeError, ValueError, RecursionError) as error:
        raise StoreError(f"tags must be JSON: {error}") from error
    if any(len(text) > MAX_TAG_BYTES for text in texts):
        raise StoreError(f"a row's tags may take {MAX_TAG_BYTES} bytes; put larger data in a field")
    return [json.loads(text) for text in texts]
