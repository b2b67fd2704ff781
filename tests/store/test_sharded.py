import asyncio
import itertools
import random
from collections import Counter

import psutil
import pytest
import torch

from agentrl.store import Episodes, LocalStore, ShardedStore, StoreError
from agentrl.store.folder import shard_of
from agentrl.store.interface import POLL_SECONDS, Store
from agentrl.store.shard import Shard
from tests.store.samples import dense, in_shards, names, shard_processes, trajectory

pytestmark = pytest.mark.usefixtures("ray_session")


def test_keys_spread_evenly_by_a_hash_that_never_changes():
    assert [shard_of(key, 1000) for key in ("", "a", "step-1/é")] == [0, 977, 878]
    for shards in (2, 3, 8):
        counts = Counter(shard_of(f"{step}-{group}", shards) for step in range(500) for group in range(8))
        assert max(counts.values()) < 1.15 * 4000 / shards


async def test_a_folder_opens_whole_with_any_number_of_shards(tmp_path):
    stored = 0
    for shards in (None, 3, 1, None):
        async with await (ShardedStore.open(tmp_path, shards) if shards else LocalStore.open(tmp_path)) as store:
            await store.put(names(stored + 10)[stored:], dense(x=range(stored, stored + 10)), tags=[{"t": 1}] * 10)
            stored += 10
            assert (await store.get(names(stored)))["x"].tolist() == list(range(stored))
            assert await store.tags() == {key: {"t": 1} for key in names(stored)}
            assert len(list(tmp_path.glob("live*.log"))) == store.shards


async def test_shards_are_killed_under_load_and_callers_only_wait(tmp_path):
    rng, acknowledged, numbers = random.Random(0), [], itertools.count()

    def row(number):
        return torch.full((1, 80_000 if number % 4 == 0 else 10), number, dtype=torch.int32)

    async def check(number):
        assert torch.equal((await store.get([str(number)]))["x"], row(number))

    async def write_and_read(until):
        while len(acknowledged) < until:
            number = next(numbers)
            await store.put([str(number)], dense(x=row(number)))
            acknowledged.append(number)
            await check(rng.choice(acknowledged))

    async with await ShardedStore.open(tmp_path, shards=2) as store:
        for kill in range(3):
            victim, start = shard_processes(store)[kill % 2], len(acknowledged)
            load = asyncio.gather(*(write_and_read(start + 100) for _ in range(8)))
            moment = start + rng.randrange(10, 50)
            while len(acknowledged) < moment and not load.done():
                await asyncio.sleep(0)
            victim.kill()
            await load
            assert victim not in shard_processes(store)
        await asyncio.gather(*map(check, acknowledged))
        assert (await store.stats()).rows == len(acknowledged)
        heavy = in_shards(store, lambda _: {"torch", "tensordict"} & set(__import__("sys").modules))
        assert heavy == [set(), set()]
        processes = shard_processes(store)
    assert not psutil.wait_procs(processes, timeout=30)[1]


async def test_the_rest_of_a_failed_put_does_not_land_later():
    class Shards(Store):
        shards, room, landed = 2, False, False

        async def call(self, shard, method, *args):
            if shard == 0:
                raise StoreError("the disk is full")
            self.landed |= self.room and method is Shard.put
            return self.room

        async def close(self): ...

    store = Shards()
    with pytest.raises(StoreError, match="full"):
        await store.put(names(10), dense(x=range(10)))
    store.room = True
    await asyncio.sleep(3 * POLL_SECONDS)
    assert not store.landed


async def test_without_a_log_a_dead_shard_is_an_error_and_not_an_empty_one():
    store = await ShardedStore.open(None, shards=1)
    await store.put(["a"], dense(x=[1]))
    shard_processes(store)[0].kill()
    with pytest.raises(StoreError, match="shard 0 of the store failed"):
        await store.tags()
    await store.close()


async def test_what_a_worker_stored_outlives_it(ray_session):
    @ray_session.remote(num_cpus=0)
    class Worker:
        async def put(self, episodes, episode):
            await episodes.put("key", episode, {}, {"group": "g"})
            await episodes.store.close()
            return psutil.Process().pid

    async with await ShardedStore.open(None, shards=1) as store:
        episode, worker = trajectory(tokens=50_000), Worker.remote()
        process = psutil.Process(await worker.put.remote(Episodes(store), episode))
        process.kill()
        process.wait(30)
        assert (await Episodes(store).get(["key"]))[0].trajectory == episode
