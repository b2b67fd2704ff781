"""The sharded store beside TransferQueue, in one run: one client, 2 shards, 21 bytes per token in 5 fields.

python -m benchmarks.store

The contenders take turns within each round, so that a noisy machine slows all alike. Building inputs and clearing
are not timed. The warm-up round reads everything back and compares it with what was put.
"""

import argparse
import asyncio
import os
import statistics
import tempfile
import time

import torch
from tensordict import TensorDict

from agentrl.cluster import ray_cluster
from agentrl.errors import import_extra
from agentrl.store import ShardedStore

DTYPES = {
    "ids": torch.int64,
    "mask": torch.int8,
    "logprobs": torch.float32,
    "ref_logprobs": torch.float32,
    "rewards": torch.float32,
}
KEYS = [f"k{index}" for index in range(256)]
PARTITION = "bench"


class Ours:
    def __init__(self, store):
        self.put, self.get, self.clear = store.put, store.get, store.clear

    def put_one(self, key, row):
        return self.put([key], row)


class Peer:
    def __init__(self, module):
        self.module = module

    def put_one(self, key, row):
        return self.module.async_kv_batch_put([key], PARTITION, row)

    def put(self, keys, rows):
        return self.module.async_kv_batch_put(keys, PARTITION, rows)

    def get(self, keys, fields=None):
        return self.module.async_kv_batch_get(keys, PARTITION, fields)

    def clear(self):
        return self.module.get_client().async_clear_partition(PARTITION)


def ragged(columns):
    jagged = {name: torch.nested.as_nested_tensor(rows, layout=torch.jagged) for name, rows in columns.items()}
    return TensorDict(jagged, batch_size=len(next(iter(columns.values()))))


def token_rows(lengths, dtypes):
    return ragged({name: [torch.randint(100, (n,)).to(dtype) for n in lengths] for name, dtype in dtypes.items()})


def same(got, *expected):
    columns = [(got[name], column) for rows in expected for name, column in rows.items()]
    if not all(torch.equal(a.values(), b.values()) and torch.equal(a.offsets(), b.offsets()) for a, b in columns):
        raise SystemExit("a store gave back other data than it was given")


async def one_round(store, single, batch, column, images, check):
    """Seconds for each operation. Checks belong in the warm-up: torch's threads spin for a while after one."""
    seconds = {}

    async def timed(name, operation):
        start = time.perf_counter()
        await operation()
        seconds[name] = time.perf_counter() - start

    async def put_each(keys):
        for key in keys:
            await store.put_one(key, single)

    await timed("256 puts, one at a time", lambda: put_each(KEYS))
    await store.clear()
    await timed("256 puts, 64 at once", lambda: asyncio.gather(*(put_each(KEYS[i::64]) for i in range(64))))
    if check and not all(torch.equal(row, single["ids"][0]) for row in (await store.get(KEYS))["ids"].unbind()):
        raise SystemExit("a store lost a concurrent put")
    await store.clear()
    await timed("put 256 ragged rows, 25 MB", lambda: store.put(KEYS, batch))
    await timed("get them", lambda: store.get(KEYS))
    await timed("get 2 of 5 fields", lambda: store.get(KEYS, ["ids", "logprobs"]))
    await timed("add a column", lambda: store.put(KEYS, column))
    if check:
        same(await store.get(KEYS), batch, column)
    await store.clear()
    if images is not None:
        await timed("put 32 images of 6 MB", lambda: store.put(KEYS[:32], images))
        await timed("get the images", lambda: store.get(KEYS[:32]))
        if check:
            same(await store.get(KEYS[:32]), images)
        await store.clear()
    return seconds


async def compare(peer, folder, rounds, with_images):
    lengths = torch.randint(1024, 8193, (256,), generator=torch.Generator().manual_seed(0)).tolist()
    inputs = (
        TensorDict({name: torch.randint(100, (1, 2048)).to(dtype) for name, dtype in DTYPES.items()}, batch_size=1),
        token_rows(lengths, DTYPES),
        token_rows(lengths, {"advantage": torch.float32}),
        ragged({"pixels": [torch.rand(1280, 1176) for _ in range(32)]}) if with_images else None,
    )
    async with await ShardedStore.open(None, shards=2) as plain, await ShardedStore.open(folder, shards=2) as logged:
        stores = {"TransferQueue": Peer(peer), "no log": Ours(plain), "with log": Ours(logged)}
        samples = {name: [] for name in stores}
        for index in range(1 + rounds):
            for name, store in stores.items():
                samples[name].append(await one_round(store, *inputs, check=index == 0))
    print(f"{'median ms':28}" + "".join(f"{name:>18}" for name in stores))
    for operation in samples["TransferQueue"][0]:
        medians = [statistics.median(run[operation] for run in runs[1:]) for runs in samples.values()]
        print(f"{operation:28}" + "".join(f"{1e3 * median:10.1f} {medians[0] / median:6.1f}x" for median in medians))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=9, help="timed rounds, after one to warm up")
    parser.add_argument("--images", action="store_true", help="also move 32 images of 6 MB")
    options = parser.parse_args()
    os.environ.setdefault("TQ_NUM_THREADS", str(torch.get_num_threads()))  # or it logs a warning in every call
    peer = import_extra("transfer_queue", "bench")
    # TransferQueue's controller and its 2 storage units each reserve one logical CPU.
    with ray_cluster(cpus=3), tempfile.TemporaryDirectory() as folder:
        peer.init()
        try:
            asyncio.run(compare(peer, folder, options.rounds, options.images))
        finally:
            peer.close()


if __name__ == "__main__":
    main()
