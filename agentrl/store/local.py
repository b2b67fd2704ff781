"""The store inside one process: a single shard, called directly."""

import asyncio
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from agentrl.store.cells import StoreError
from agentrl.store.folder import claim
from agentrl.store.shard import Settings, Shard
from agentrl.store.store import RETENTION, Store


class LocalStore(Store):
    shards = 1

    def __init__(self, shard: Shard, resources: ExitStack) -> None:
        self._shard, self._resources = shard, resources
        self._mutex = threading.Lock()  # event loops on several threads may share one store
        self._closed = False

    @classmethod
    async def open(
        cls, folder: str | Path | None = None, capacity: int | None = None, retention: int = RETENTION
    ) -> Self:
        """Open the store in `folder`, or create it. Without a folder, nothing is logged."""
        path = None if folder is None else Path(folder).absolute()
        shard = Shard(Settings(folder=path, shards=1, capacity=capacity, retention=retention), 0)
        with ExitStack() as resources:
            if path:
                resources.callback(claim(path, 1).release)
            resources.callback(shard.close)
            shard.replay()
            return cls(shard, resources.pop_all())

    async def call(self, shard: int, method: str, *args: Any) -> Any:
        with self._mutex:
            if self._closed:
                raise StoreError("the store is closed")
            if method != "sync":
                return getattr(self._shard, method)(*args)
        return await asyncio.to_thread(self._shard.sync)

    async def close(self) -> None:
        with self._mutex, self._resources:
            if not self._closed:
                self._closed = True
                self._shard.sync()

    def __reduce__(self) -> Any:
        raise TypeError("a LocalStore cannot leave its process; use a ShardedStore")
