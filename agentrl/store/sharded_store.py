"""The store on Ray: one actor per shard, which clients call directly."""

import asyncio
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from agentrl.cluster import ray_cluster
from agentrl.errors import AgentRLError, import_extra
from agentrl.store.cells import LARGE_BYTES, Cells, OpenFile, Scattered, StoreError, flatten, laid_out, size_of
from agentrl.store.folder import StoreConfig, claim
from agentrl.store.interface import RETENTION, Store, T
from agentrl.store.log import Room
from agentrl.store.rooms import FilledRoom, RoomLost, checked, fill, read
from agentrl.store.shard import Shard

ROOM_BYTES = 2**20
"""From this size, a shard's share of a put is written straight into its log."""
_MAX_RESTARTS = 100
_COPIED = (bytearray, OpenFile)
_SCATTERED_BYTES = 2**21  # of the mean cell
_log_of = attrgetter("path")

Request = tuple[Callable[..., Any], tuple[Any, ...]]
Lane = tuple[asyncio.AbstractEventLoop, int]
"""An event loop and a shard. The requests of one lane are sent in order, in batches."""


class ShardActor(Shard):
    def run(self, requests: list[Request]) -> tuple[Any, ...]:
        """Answer a batch of requests. A refusal is returned, not raised, so that it fails its own request only."""
        replies = []
        for method, args in requests:
            try:
                if self._log is None:  # after a restart, Ray repeats only the constructor
                    self.replay()
                replies.append(method(self, *args))
            except AgentRLError as error:
                replies.append(error)
        return tuple(replies)  # Ray pickles a tuple in one go, but walks through a list, calling back for each cell

    def reserve(self, size: int, node: str) -> Room | None:
        """Only for a client on this machine: a network file system may mix up two machines' writes to one file."""
        if self._log and node == _node() and sys.platform == "linux":
            with suppress(StoreError):  # not every file system can. If the disk is full, the put itself says so
                return self._log.reserve(size)._replace(node=node)
        return None

    def load(self, partition: str, keys: list[str]) -> None:
        """Move the rows' rooms into Ray's object store, for a client that cannot read the log."""
        for row in self._rows(partition, keys):
            _load_rooms(row.cells)

    def _for_reply(self, rows: list[Cells]) -> list[Cells]:
        """Large buffers go by reference. The wanted parts of small or spilled ones are copied into the reply."""
        small = [{name: cell for name, cell in row.items() if isinstance(cell[1], _COPIED)} for row in rows]
        return [_portable(row) | copied for row, copied in zip(rows, laid_out(small, flatten(small)), strict=True)]

    def _hold(self, data: Any) -> Any:
        if isinstance(data, Room):
            if not self._log or data.label not in self._log.rooms:
                raise RoomLost
            return FilledRoom(data, self._log.file)
        # An object dies with the process that put it, so the shard puts its own copy.
        return _ray().put(data) if isinstance(data, Scattered) or len(data) >= LARGE_BYTES else data

    def _fetch(self, cells: Cells) -> Cells:
        _load_rooms(cells)
        rows = [_portable(cells)]
        references = _buffers(rows, _ray().ObjectRef)
        return _resolved(rows, references, _ray().get(references))[0]


class ShardedStore(Store):
    """A picklable handle. Closing a copy does nothing; the store lasts until the handle that opened it closes."""

    def __init__(self, actors: list[Any]) -> None:
        self.shards = len(actors)
        self._actors = actors
        self._resources = AsyncExitStack()
        self._waiting: dict[Lane, list[tuple[Request, asyncio.Future[Any]]]] = {}
        self._senders: dict[Lane, asyncio.Task[None]] = {}
        self._closed = threading.Event()

    @classmethod
    async def open(
        cls,
        folder: str | Path | None = None,
        shards: int = 2,
        capacity: int | None = None,
        retention: int | None = RETENTION,
    ) -> Self:
        """Start the shards on the connected Ray cluster, or on a private one if there is none."""
        path = None if folder is None else Path(folder).absolute()
        config = StoreConfig(folder=path, shards=shards, capacity=capacity, retention=retention)
        async with AsyncExitStack() as resources:
            if path:
                resources.callback(claim(path, shards).release)
            resources.enter_context(ray_cluster())
            # Without a log, a restart would bring back an empty shard as if nothing had happened.
            options = {"max_restarts": _MAX_RESTARTS, "max_task_retries": -1} if path else {}
            remote = _ray().remote(num_cpus=0, scheduling_strategy="SPREAD", **options)(ShardActor)
            actors = [remote.remote(config, index) for index in range(shards)]
            for actor in actors:
                resources.callback(_ray().kill, actor)
            store = cls(actors)
            resources.callback(store._closed.set)
            await store.report_losses()  # a shard's first request starts it
            if path:
                resources.push_async_callback(store.sync)
            store._resources = resources.pop_all()
        return store

    async def call(self, shard: int, method: Callable[..., T], *args: Any) -> T:
        if self._closed.is_set():
            raise StoreError("the store is closed")
        loop = asyncio.get_running_loop()
        lane = (loop, shard)
        reply = loop.create_future()
        self._waiting.setdefault(lane, []).append(((method, args), reply))
        if lane not in self._senders or self._senders[lane].done():
            self._senders[lane] = loop.create_task(self._send(lane))
        return await reply

    async def get_cells(self, keys: list[str], fields: Any, *, partition: str, **options: Any) -> list[Cells]:
        lost: Exception
        for _ in range(_MAX_RESTARTS):
            rows = await super().get_cells(keys, fields, partition=partition, **options)
            references = _buffers(rows, _ray().ObjectRef)
            rooms = sorted(_buffers(rows, Room), key=_log_of)
            try:
                in_rooms = _read_here(rooms)
            except (RoomLost, OSError) as error:
                lost = error
                await self.call_owners(ShardActor.load, partition, keys)
                continue
            try:
                return _resolved(rows, rooms + references, in_rooms + await asyncio.gather(*references))
            except _ray().exceptions.ObjectLostError as error:  # the shard died after it answered; its replay has them
                lost = error
        raise StoreError(f"Ray keeps losing the store's rows: {lost}") from lost

    async def close(self) -> None:
        await self._resources.pop_all().aclose()

    async def _deliver(self, shard: int, rows: list[Cells], send: Callable[[Any], Awaitable[None]]) -> None:
        size = sum(map(size_of, rows))
        if size >= ROOM_BYTES and (room := await self.call(shard, ShardActor.reserve, size, _node())):
            with suppress(RoomLost, OSError):
                return await send(await fill(room, rows))
        # Sending copies the cells anyway, so joining them first pays only if they are many and small.
        await send(Scattered.of(rows) if size > _SCATTERED_BYTES * sum(map(len, rows)) else flatten(rows))

    async def _send(self, lane: Lane) -> None:
        """While one call is under way the next requests gather, and then go as one. Ray retries across a restart."""
        shard = lane[1]
        try:
            # A request that was given up is not sent: it may point into tensors that its caller has changed since.
            while batch := [(request, reply) for request, reply in self._waiting.pop(lane, []) if not reply.done()]:
                try:
                    results = await self._actors[shard].run.remote([request for request, _ in batch])
                except asyncio.CancelledError:
                    for _, reply in batch + self._waiting.pop(lane, []):
                        reply.cancel()
                    raise
                except Exception as error:
                    results = [StoreError(f"shard {shard} of the store failed: {error}") for _ in batch]
                for (_, reply), result in zip(batch, results, strict=True):
                    if not reply.cancelled():
                        (reply.set_exception if isinstance(result, Exception) else reply.set_result)(result)
        finally:
            del self._senders[lane]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShardedStore) and self._actors == other._actors

    def __hash__(self) -> int:
        return hash(tuple(self._actors))

    def __reduce__(self) -> Any:
        return ShardedStore, (self._actors,)


def _ray() -> ModuleType:
    return import_extra("ray", "ray")


def _node() -> str:
    return _ray().get_runtime_context().get_node_id()


def _read_here(rooms: list[Room]) -> list[Any]:
    """The bytes of each room. Those of one log must be neighbours."""
    if rooms and {room.node for room in rooms} != {_node()}:
        raise RoomLost
    return [data for _, of_log in groupby(rooms, _log_of) for data in read(list(of_log))]


def _load_rooms(cells: Cells) -> None:
    for _, buffer, _, _ in cells.values():
        if type(buffer) is FilledRoom and buffer.file:
            buffer.reference = _ray().put(checked(buffer.file, buffer.room))
            buffer.file = None


def _portable(cells: Cells) -> Cells:
    """The cells, with what another process can read in place of each `FilledRoom`."""
    return cells | {
        name: (form, buffer.room if buffer.file else buffer.reference, start, stop)
        for name, (form, buffer, start, stop) in cells.items()
        if type(buffer) is FilledRoom
    }


def _buffers(rows: list[Cells], kind: type) -> list[Any]:
    """The distinct buffers of this type that the cells point to."""
    buffers = {id(cell[1]): cell[1] for cells in rows for cell in cells.values()}
    return [buffer for buffer in buffers.values() if isinstance(buffer, kind)]


def _resolved(rows: list[Cells], references: list[Any], buffers: list[Any]) -> list[Cells]:
    found = dict(zip(map(id, references), buffers, strict=True))
    return [
        {
            name: (form, found.get(id(buffer), buffer), start, stop)
            for name, (form, buffer, start, stop) in cells.items()
        }
        for cells in rows
    ]
