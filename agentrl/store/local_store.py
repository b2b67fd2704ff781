"""The store inside one process: a single shard, on a thread of its own, so that no event loop waits for the disk."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from agentrl.concurrency import uninterrupted
from agentrl.store.cells import StoreError
from agentrl.store.folder import StoreConfig, claim
from agentrl.store.interface import RETENTION, Store, T
from agentrl.store.shard import Shard


class LocalStore(Store):
    shards = 1

    def __init__(self, config: StoreConfig) -> None:
        self.outlasts_a_kill = config.folder is not None
        self._shard = Shard(config, 0)
        self._resources = ExitStack()
        self._thread = ThreadPoolExecutor(1, "agentrl-store")  # one thread, so requests run in their order
        self._closing: Future[None] | None = None

    @classmethod
    async def open(
        cls, folder: str | Path | None = None, capacity: int | None = None, retention: int | None = RETENTION
    ) -> Self:
        """Open the store in `folder`, or create it. Without a folder, nothing is logged."""
        path = None if folder is None else Path(folder).absolute()
        store = cls(StoreConfig(folder=path, shards=1, capacity=capacity, retention=retention))
        try:
            await asyncio.wrap_future(store._thread.submit(store._start, path))
            await store.report_losses()
        except BaseException:
            await store.close()
            raise
        return store

    async def call(self, shard: int, method: Callable[..., T], *args: Any) -> T:
        if self._closing:
            raise StoreError("the store is closed")
        return await asyncio.wrap_future(self._thread.submit(method, self._shard, *args))

    async def close(self) -> None:
        if not self._closing:
            self._closing = self._thread.submit(self._resources.close)
            self._thread.shutdown(wait=False)
            await uninterrupted(asyncio.wrap_future(self._closing))

    def _start(self, folder: Path | None) -> None:
        if folder:
            self._resources.callback(claim(folder, 1).release)
        self._resources.callback(self._shard.close)
        self._shard.replay()
        self._resources.callback(self._shard.sync)

    def __reduce__(self) -> Any:
        raise TypeError("a LocalStore cannot leave its process; use a ShardedStore")
