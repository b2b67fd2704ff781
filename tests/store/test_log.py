"""Durability: the store against a plain dict, through reopenings, cut and damaged logs, and a full disk."""

import asyncio
import json
import os
import random
import resource
import shutil
import subprocess
import sys
import threading
import tracemalloc
from contextlib import contextmanager
from copy import deepcopy

import pytest
import torch

from agentrl.errors import ConfigError
from agentrl.store import LocalStore, StoreError, log, read_episodes, shard
from agentrl.store.archive import archive_logs
from agentrl.store.cells import OpenFile
from agentrl.store.log import records, write_log
from agentrl.store.table import Table
from agentrl.store.tensors import cell_tensor
from tests.store.samples import dense, disk_use, names

LOG = "live-0-of-1.log"


async def contents(store):
    return {
        key: ({name: column[0].tolist() for name, column in (await store.get([key])).items()}, tags)
        for key, tags in (await store.tags()).items()
    }


def logged_rows(folder):
    """The tensors and tags of each row, from the files. A live row stands in for an archived one of its key."""
    found = {}
    for path in [*archive_logs(folder), *folder.glob("live-*.log")]:
        table = Table()
        with OpenFile(path) as file:
            for record in records(file):
                table.apply(record.change()._replace(drop=True) if "archive" in path.name else record.change())
            for key, row in table.rows("default").items():
                found[key] = {name: cell_tensor(cell) for name, cell in row.cells.items()}, row.tags
    return found


def on_disk(folder):
    return {key: ({n: t.tolist() for n, t in row.items()}, tags) for key, (row, tags) in logged_rows(folder).items()}


async def random_step(rng, store, live, archived):
    """Do one thing to the store, and the same to the dicts."""
    keys = rng.sample(names(10), rng.randint(1, 4))
    tags = [{rng.choice("st"): rng.randrange(100)} for _ in keys]
    action = rng.choices(["put", "tag", "delete", "archive", "clear"], [10, 3, 2, 2, 0.3])[0]
    if action == "put":
        field, length = rng.choice("xyz"), rng.randrange(20)
        rows = [[rng.randrange(1000) for _ in range(length)] for _ in keys]
        await store.put(keys, dense(**{field: rows}), tags=tags)
        for key, row, tag in zip(keys, rows, tags, strict=True):
            live.setdefault(key, ({}, {}))[0][field] = row
            live[key][1].update(tag)
    elif action == "tag":
        tagged = {key: tag for key, tag in zip(keys, tags, strict=True) if key in live}
        await store.tag(tagged, list(tagged.values()))
        for key, tag in tagged.items():
            live[key][1].update(tag)
    elif action == "clear":
        await store.clear()
        live.clear()
    else:
        await getattr(store, action)(keys)
        gone = {key: live.pop(key) for key in keys if key in live}
        archived.update(gone if action == "archive" else {})


@pytest.mark.parametrize("seed", range(6))
async def test_the_store_matches_a_dict_through_reopenings_and_compactions(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(shard, "COMPACTION_SLACK", 2000)
    rng, live, archived = random.Random(seed), {}, {}
    for _ in range(5):
        async with await LocalStore.open(tmp_path) as store:
            assert await contents(store) == live
            for _ in range(30):
                await random_step(rng, store, live, archived)
                assert await contents(store) == live
            assert on_disk(tmp_path) == archived | live
            assert (await store.stats()).bytes == sum(8 * len(r) for row, _ in live.values() for r in row.values())


async def test_both_forms_match_a_dict(store):
    rng, live = random.Random(0), {}
    for _ in range(10):
        for _ in range(10):
            await random_step(rng, store, live, {})
        assert await contents(store) == live


@pytest.mark.parametrize("seed", range(3))
async def test_a_log_cut_anywhere_gives_the_last_whole_state_and_can_grow_again(tmp_path, seed):
    rng, live, states = random.Random(seed), {}, {0: {}}
    async with await LocalStore.open(tmp_path / "whole") as store:
        for _ in range(25):
            await random_step(rng, store, live, {})
            states[disk_use(tmp_path / "whole", LOG)] = deepcopy(live)
    for cut in {5, *rng.sample(range(max(states)), 10), *(size - 1 for size in rng.sample(list(states)[1:], 3))}:
        folder = shutil.copytree(tmp_path / "whole", tmp_path / str(cut), ignore=shutil.ignore_patterns("archive*"))
        (folder / LOG).write_bytes((folder / LOG).read_bytes()[:cut])
        expected = states[max(size for size in states if size <= cut)]
        assert on_disk(folder) == expected
        async with await LocalStore.open(folder) as store:
            assert await contents(store) == expected
            await store.put(["after"], dense(x=[[1]]))
        assert on_disk(folder) == expected | {"after": ({"x": [1]}, {})}
        assert not list(folder.glob("*damaged*"))


@pytest.mark.parametrize("offset", [2, 30, -1], ids=["size", "header", "payload"])
async def test_a_damaged_record_is_never_served_and_never_thrown_away(tmp_path, caplog, offset):
    ends = []
    async with await LocalStore.open(tmp_path) as store:
        for key in "abc":
            await store.put([key], dense(x=[1]))
            ends.append(disk_use(tmp_path, LOG))
    damaged = bytearray((tmp_path / LOG).read_bytes())
    damaged[ends[offset < 0] + offset] ^= 1
    (tmp_path / LOG).write_bytes(damaged)
    async with await LocalStore.open(tmp_path) as store:
        assert list(await store.tags()) == ["a", "c"]
    [copy] = tmp_path.glob("*.damaged-*")
    assert copy.read_bytes() == damaged
    assert copy.name in caplog.text


async def test_other_formats_are_refused_untouched(tmp_path):
    await (await LocalStore.open(tmp_path)).close()
    (tmp_path / LOG).write_bytes(b"agentrl store 2\nnews")
    with pytest.raises(StoreError, match="not a log that this version"):
        await LocalStore.open(tmp_path)
    (tmp_path / "store.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(ConfigError, match="format 3"):
        await LocalStore.open(tmp_path)
    assert (tmp_path / LOG).read_bytes().endswith(b"news")


@contextmanager
def room_for(size):
    """The kernel cuts a write short at this file size and fails the next, as it does on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


async def test_a_full_disk_is_an_error_that_corrupts_nothing(tmp_path):
    async with await LocalStore.open(tmp_path) as store:
        await store.put(["a"], dense(x=torch.ones(1, 1000)))
        before = await contents(store)
        with room_for(6000), pytest.raises(StoreError, match=f"cannot write to .*{LOG}"):
            await store.put(["b"], dense(x=torch.ones(1, 1000)))
        with room_for(2000), pytest.raises(StoreError, match=r"cannot write to .*archive"):
            await store.archive(["a"])
        assert await contents(store) == on_disk(tmp_path) == before
        await store.put(["c"], dense(x=[[2]]))
        await store.archive(["a"])
    assert on_disk(tmp_path) == before | {"c": ({"x": [2]}, {})}


async def test_puts_that_follow_an_interrupted_compaction_are_kept(tmp_path, monkeypatch):
    def interrupted(*arguments):
        write_log(*arguments)
        raise KeyboardInterrupt

    async with await LocalStore.open(tmp_path) as store:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(shard, "COMPACTION_SLACK", 0)
            patch.setattr(log, "write_log", interrupted)
            await store.put(["a"], dense(x=[1]))
        await store.put(["b"], dense(x=[2]))
    assert on_disk(tmp_path) == {"a": ({"x": 1}, {}), "b": ({"x": 2}, {})}


async def test_large_tensors_beside_small_ones_are_copied_and_logged(long_lived_store, store):
    big = torch.rand(3, 2**21 + 9)
    rows = dense(none=torch.ones(3, 0), big=big.clone(), small=[1, 2, 3], empty=torch.ones(3, 0))
    await store.put(names(3), rows)
    rows.zero_()
    got = await store.get(names(3))
    assert torch.equal(got["big"], big) and got["small"].tolist() == [1, 2, 3] and got["empty"].shape == (3, 0)
    await store.archive(names(3)[:1])
    logged = logged_rows(long_lived_store[1])
    for index, key in enumerate(names(3)):
        assert torch.equal(logged[key][0]["big"], big[index]) and logged[key][0]["small"] == index + 1


async def test_retention_drops_the_oldest_archived_rows_and_no_live_one(open_store, tmp_path, caplog):
    retention, row = 2**20, dense(x=torch.ones(1, 5000))
    async with await open_store(tmp_path, retention=retention) as store:
        for key in names(100, "live"):
            await store.put([key], row)
        for key in names(150):
            await store.put([key], row)
            await store.archive([key])
    kept = on_disk(tmp_path).keys()
    assert 0.8 * retention < disk_use(tmp_path, "archive*") <= retention
    assert kept >= {*names(100, "live"), *names(150)[-35:]}
    assert not kept & set(names(90))
    assert "deleted the oldest stored episodes" in caplog.text
    assert list(read_episodes(tmp_path)) == [] and "missing" not in caplog.text


@pytest.mark.parametrize("action", ["archive", "sync", "close"])
async def test_the_event_loop_goes_on_while_the_disk_is_slow(tmp_path, monkeypatch, action):
    waiting, released = threading.Event(), threading.Event()

    def slow_fsync(_):
        waiting.set()
        assert released.wait(5), "only the event loop can release this"

    async with await LocalStore.open(tmp_path) as store:
        await store.put(["a"], dense(x=[1]))
        monkeypatch.setattr(os, "fsync", slow_fsync)
        work = asyncio.create_task(store.archive(["a"]) if action == "archive" else getattr(store, action)())
        await asyncio.to_thread(waiting.wait, 5)
        released.set()
        await work
    assert waiting.is_set()


async def test_deleted_rows_free_the_disk(tmp_path):
    async with await LocalStore.open(tmp_path) as store:
        for key in names(40):
            await store.put([key], dense(x=torch.ones(1, 2**18)))
            await store.delete([key])
    assert disk_use(tmp_path) < shard.COMPACTION_SLACK + 2**20


async def test_replay_does_not_load_archived_rows(tmp_path):
    async with await LocalStore.open(tmp_path) as store:
        await store.put(names(12), dense(x=torch.ones(12, 2**18)))
        await store.archive(names(12))
    tracemalloc.start()
    async with await LocalStore.open(tmp_path) as store:
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert await store.tags() == {}
    assert peak < 3 * 2**20


async def test_a_killed_process_keeps_its_acknowledged_puts_and_needs_neither_ray_nor_torch(tmp_path):
    script = """
import asyncio, itertools, sys
sys.modules["ray"] = sys.modules["torch"] = None
from agentrl.store import Episodes, LocalStore
from agentrl.trajectory import Segment, StopReason, Trajectory

async def main():
    episodes = Episodes(await LocalStore.open(sys.argv[1]))
    episode = Trajectory(messages=[], segments=[Segment(ids=[1] * 5000)], turns=[], stop_reason=StopReason.DONE)
    for key in map(str, itertools.count()):
        await episodes.put(key, episode, {}, {"group": "g"})
        print(key, flush=True)

asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdout=subprocess.PIPE, text=True) as writer:
        acknowledged = [writer.stdout.readline().strip() for _ in range(50)]
        writer.kill()
        acknowledged += writer.stdout.read().split()
    async with await LocalStore.open(tmp_path) as store:
        assert (await store.get(acknowledged, ["ids"], partition="episodes"))["ids"].values().all()
