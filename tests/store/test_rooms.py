"""Large puts, whose client writes into the shard's log, keep every promise of the others."""

import asyncio
import errno
import os
import resource
import shutil
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import torch

from agentrl.store import LocalStore, ShardedStore, StoreError, log, rooms, sharded_store
from agentrl.store.folder import StoreConfig
from agentrl.store.rooms import fill
from agentrl.store.shard import COMPACTION_SLACK, Shard
from tests.store.samples import dense, disk_use, shard_processes

LOG = "live-0-of-1.log"
LARGE = torch.rand(1, sharded_store.ROOM_BYTES // 4 + 3)


@pytest.fixture(scope="module")
def opened(ray_session, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rooms")
    store = asyncio.run(ShardedStore.open(folder, shards=1))
    yield store, folder
    asyncio.run(store.close())


@pytest.fixture
async def store(opened):
    yield opened[0]
    await opened[0].clear()
    await opened[0].compact()


@pytest.fixture
def folder(opened):
    return opened[1]


async def replayed(folder, copy, flipped=None):
    """What the log gives as it now is, as after a kill. `flipped` is the place of a damaged byte."""
    shutil.copytree(folder, copy)
    if flipped:
        data = bytearray((copy / LOG).read_bytes())
        data[flipped] ^= 1
        (copy / LOG).write_bytes(data)
    async with await LocalStore.open(copy) as store:
        return {key: (await store.get([key]))["x"] for key in await store.tags()}


def around_filling(monkeypatch, before=None, after=None):
    async def filling(room, rows):
        await (before or asyncio.sleep(0))
        filled = await fill(room, rows)
        await (after or asyncio.sleep(0))
        return filled

    monkeypatch.setattr(sharded_store, "fill", filling)


async def test_the_bytes_are_logged_once_and_checked(store, folder, tmp_path, monkeypatch, caplog):
    around_filling(monkeypatch, after=store.put(["between"], dense(x=[1])))
    await store.put(["a"], dense(x=LARGE))
    assert disk_use(folder, LOG) < LARGE.nbytes + 2000
    assert torch.equal((await store.get(["a"]))["x"], LARGE)
    whole = await replayed(folder, tmp_path / "whole")
    assert torch.equal(whole["a"], LARGE) and "between" in whole and not caplog.text
    assert list(await replayed(folder, tmp_path / "damaged", flipped=LARGE.nbytes // 2)) == ["between"]
    assert "is damaged" in caplog.text


async def test_a_client_that_stops_halfway_leaves_no_row_and_no_damage(store, folder, tmp_path, monkeypatch, caplog):
    async def stop():
        raise asyncio.CancelledError

    around_filling(monkeypatch, after=stop())
    with pytest.raises(asyncio.CancelledError):
        await store.put(["a"], dense(x=LARGE))
    await store.put(["b"], dense(x=[1]))
    assert list(await replayed(folder, tmp_path / "copy")) == list(await store.tags()) == ["b"]
    assert not caplog.text


@pytest.mark.parametrize(
    "event", ["rewritten before", "rewritten after", pytest.param("killed after", marks=pytest.mark.slow)]
)
async def test_a_put_whose_room_is_lost_is_sent_again(store, folder, tmp_path, monkeypatch, event):
    async def happen():
        if event == "killed after":
            shard_processes(store)[0].kill()
        else:
            await store.call(0, Shard.compact)

    await store.put(["earlier"], dense(x=-LARGE))
    around_filling(monkeypatch, **{event.split()[1]: happen()})
    await store.put(["a"], dense(x=LARGE))
    assert torch.equal((await store.get(["earlier", "a"]))["x"], torch.cat([-LARGE, LARGE]))
    logged = await replayed(folder, tmp_path / "copy")
    assert torch.equal(logged["earlier"], -LARGE) and torch.equal(logged["a"], LARGE)


async def test_rows_that_were_never_read_do_not_keep_a_replaced_log(store):
    await store.put(["a"], dense(x=LARGE))
    await store.put(["b"], dense(x=LARGE))
    await store.delete(["b"])
    await store.compact()
    [shard] = shard_processes(store)
    held = [str(each.readlink()) for each in Path(f"/proc/{shard.pid}/fd").iterdir()]
    assert not [name for name in held + [each.path for each in shard.memory_maps()] if f"{LOG} (deleted)" in name]


async def test_a_full_disk_changes_nothing(store, folder):
    [shard] = shard_processes(store)
    size, limits = disk_use(folder, LOG), shard.rlimit(resource.RLIMIT_FSIZE)
    shard.rlimit(resource.RLIMIT_FSIZE, (LARGE.nbytes // 2, limits[1]))
    with pytest.raises(StoreError, match="cannot write"):
        await store.put(["a"], dense(x=LARGE))
    shard.rlimit(resource.RLIMIT_FSIZE, limits)
    assert disk_use(folder, LOG) == size and not await store.tags()


async def test_a_client_on_another_machine_never_opens_the_log(store, monkeypatch):
    await store.put(["near"], dense(x=LARGE))
    monkeypatch.setattr(sharded_store, "_node", lambda: "another")
    monkeypatch.setattr(rooms, "OpenFile", None)
    await store.put(["far"], dense(x=-LARGE))
    assert torch.equal((await store.get(["near", "far"]))["x"], torch.cat([LARGE, -LARGE]))


async def test_a_get_that_meets_a_rewritten_log_asks_again(store, monkeypatch):
    async def rewriting(shard, method, *args):
        reply = await call(shard, method, *args)
        await call(shard, Shard.compact)
        return reply

    call = store.call
    await store.put(["gone"], dense(x=-LARGE))
    await store.put(["a"], dense(x=LARGE))
    await store.delete(["gone"])
    monkeypatch.setattr(store, "call", rewriting)
    assert torch.equal((await store.get(["a"]))["x"], LARGE)


async def test_a_get_of_many_large_rows_holds_one_file(store):
    keys = list("abcdefgh")
    for number, key in enumerate(keys):
        await store.put([key], dense(x=LARGE + number))
    before = psutil.Process().num_fds()
    held = await store.get_cells(keys, None, partition="default")
    assert len(held) == len(keys) and psutil.Process().num_fds() <= before + 1
    assert torch.equal((await store.get(["g", "c"]))["x"], torch.cat([LARGE + 6, LARGE + 2]))


async def test_a_log_that_is_cut_under_a_running_store_is_named(store, folder):
    await store.put(["a"], dense(x=LARGE))
    os.truncate(folder / LOG, LARGE.nbytes // 2)
    with pytest.raises(StoreError, match=f"{LOG} is damaged"):
        await store.get(["a"])


async def test_damage_under_a_running_store_never_gets_a_new_checksum(store, folder, tmp_path, caplog):
    await store.put(["a"], dense(x=LARGE))
    await store.put(["gone"], dense(x=LARGE))
    await store.delete(["gone"])
    with (folder / LOG).open("r+b") as file:
        os.pwrite(file.fileno(), b"flipped", LARGE.nbytes // 2)
    await store.compact()
    assert not await replayed(folder, tmp_path / "copy") and "is damaged" in caplog.text
    with pytest.raises(StoreError, match=f"{LOG} is damaged"):
        await store.archive(["a"])


@pytest.fixture
def shard(tmp_path, monkeypatch):
    """In this process, where its clock and its file system can be changed."""
    monkeypatch.setattr(sharded_store, "_node", lambda: "here")
    log.write_log(tmp_path / LOG)
    config = StoreConfig(folder=tmp_path, shards=1, capacity=None, retention=None)
    with closing(sharded_store.ShardActor(config, 0)) as shard:
        shard.replay()
        yield shard


def test_a_room_that_no_put_follows_gives_its_space_back(shard, tmp_path, monkeypatch):
    shard.reserve(2 * COMPACTION_SLACK, "here")
    shard.ack("default", [], "anyone")
    assert disk_use(tmp_path, LOG) > COMPACTION_SLACK
    monkeypatch.setattr(log, "ROOM_SECONDS", 0, raising=False)
    shard.ack("default", [], "anyone")
    assert disk_use(tmp_path, LOG) < 1000


def test_a_file_system_that_cannot_set_space_aside_gives_no_room(shard, tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))

    monkeypatch.setattr(os, "posix_fallocate", unsupported)
    assert shard.reserve(LARGE.nbytes, "here") is None
    assert disk_use(tmp_path, LOG) == len(log.MAGIC)
