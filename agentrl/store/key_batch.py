"""A handle for some rows of a store. Stages pass these, and each reads only the fields that it needs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING

from agentrl.store.cells import StoreError
from agentrl.store.store import PARTITION, Store

if TYPE_CHECKING:
    from tensordict import TensorDict


@dataclass(frozen=True, kw_only=True)
class KeyBatch:
    store: Store
    keys: Sequence[str]
    partition: str = PARTITION

    def __len__(self) -> int:
        return len(self.keys)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys)

    async def get(self, fields: Iterable[str] | None = None) -> TensorDict:
        return await self.store.get(self.keys, fields, partition=self.partition)

    async def put(self, rows: TensorDict) -> None:
        await self.store.put(self.keys, rows, partition=self.partition)

    def chunk(self, count: int) -> list[KeyBatch]:
        """Exactly `count` batches, in order, whose sizes differ by one at most."""
        if count < 1:
            raise StoreError(f"cannot split a batch into {count} chunks")
        bounds = [len(self) * index // count for index in range(count + 1)]
        return [replace(self, keys=self.keys[start:stop]) for start, stop in pairwise(bounds)]

    @staticmethod
    def concat(batches: Sequence[KeyBatch]) -> KeyBatch:
        if not batches or any((b.store, b.partition) != (batches[0].store, batches[0].partition) for b in batches):
            raise StoreError("concat needs one or more batches, all from one partition of one store")
        return replace(batches[0], keys=[key for batch in batches for key in batch])
