"""Streams rows as their fields become ready. A batch comes again unless it is acknowledged in time."""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING

from agentrl.errors import ConfigError
from agentrl.store.cells import StoreError
from agentrl.store.interface import PARTITION, POLL_SECONDS, Store
from agentrl.store.shard import Shard

if TYPE_CHECKING:
    from tensordict import TensorDict

_JITTER = random.SystemRandom()  # keeps rivals out of step, and leaves the run's seeded generator alone


@dataclass(frozen=True, kw_only=True)
class KeyBatch:
    """A handle for some rows of a store. Stages pass these, and each reads only the fields that it needs."""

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


@dataclass(frozen=True, kw_only=True)
class Consumer:
    """Consumers with one name share the rows between them. Each name sees every row."""

    store: Store
    name: str
    fields: Sequence[str]
    """A row is ready once it has all of these."""
    batch_size: int
    dynamic: bool = False
    """Take what is ready, up to `batch_size`, instead of waiting for that many."""
    max_tokens: int | None = None
    """End a batch before the lengths of its first field pass this sum. A longer row comes alone."""
    lease_seconds: float = 300.0
    partition: str = PARTITION

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and isinstance(self.partition, str)):  # both go into the log
            raise ConfigError(f"a consumer's name and partition are strings, not {self.name!r} and {self.partition!r}")
        if isinstance(self.fields, str) or not self.fields:
            raise ConfigError(f"a consumer needs a list of fields to wait for, not {self.fields!r}")
        for name in ("batch_size", "max_tokens", "lease_seconds"):
            if (value := vars(self)[name]) is not None and not value > 0:
                raise ConfigError(f"a consumer's {name} must be above 0, not {value}")

    async def __aiter__(self) -> AsyncIterator[KeyBatch]:
        while batch := await self.take():
            yield batch

    async def take(self, timeout: float | None = None) -> KeyBatch | None:
        """Lease the next batch. None means that there was none within the timeout."""
        start = time.monotonic()
        while True:
            if keys := await self._choose():
                won = await self._lease(keys, self.lease_seconds, own=False)
                if len(won) == len(keys):
                    return KeyBatch(store=self.store, keys=keys, partition=self.partition)
                # Two consumers that each kept part of a batch could wait for each other.
                await self._lease(won, 0, own=True)
            elif timeout is not None and time.monotonic() - start >= timeout:
                return None
            await asyncio.sleep(POLL_SECONDS * (0.5 + _JITTER.random()))

    async def ack(self, batch: KeyBatch) -> None:
        """This name never gets these rows again, also after a restart. The rows stay in the store."""
        await self.store.call_owners(Shard.ack, self.partition, batch, self.name)

    async def renew(self, batch: KeyBatch) -> None:
        await self._lease(list(batch), self.lease_seconds, own=True)

    async def release(self, batch: KeyBatch) -> None:
        """Give the rows back now, unacknowledged."""
        await self._lease(list(batch), 0, own=True)

    async def _choose(self) -> list[str]:
        parts = await self.store.call_all(Shard.ready, self.partition, (self.name, tuple(self.fields)), self.batch_size)
        keys: list[str] = []
        tokens = 0
        for _, key, length in sorted(row for part in parts for row in part):
            tokens += length
            if len(keys) == self.batch_size or (keys and self.max_tokens and tokens > self.max_tokens):
                return keys
            keys.append(key)
        full = len(keys) == self.batch_size or (self.max_tokens and tokens >= self.max_tokens)
        return keys if full or self.dynamic else []

    async def _lease(self, keys: list[str], seconds: float, own: bool) -> list[str]:
        parts = await self.store.call_owners(
            Shard.lease, self.partition, keys, (self.name, tuple(self.fields)), seconds, own
        )
        return [key for part in parts for key in part]
