"""What both forms of the store promise."""

import asyncio

import pytest
import torch
from tensordict import TensorDict

from agentrl.errors import ConfigError
from agentrl.store import KeyBatch, Stats, StoreError
from tests.store.samples import dense, in_shards, listed, names, ragged


@pytest.mark.parametrize("scale", [1, 20_000], ids=["inline", "object store"])
async def test_rows_come_back_in_the_order_asked(store, scale):
    keys, rows = names(9), [torch.arange(index * scale) + index for index in range(9)]
    await store.put(keys, ragged(ids=rows).update(dense(score=torch.arange(9.0))))
    order = [8, 0, 3, 3, 5]
    got = await store.get([keys[index] for index in order])
    assert got["ids"].layout == torch.jagged
    assert all(torch.equal(row, rows[index]) for row, index in zip(got["ids"].unbind(), order, strict=True))
    assert got["score"].tolist() == order
    assert list((await store.get(keys, ["score"])).keys()) == ["score"]


async def test_rows_the_size_of_images_come_back_in_the_order_asked(store):
    keys, rows = names(4), [torch.rand(length, 1024) for length in (1500, 0, 700, 1100)]
    await store.put(keys, ragged(pixels=rows))
    got = await store.get(keys[::-1])
    assert all(torch.equal(row, put) for row, put in zip(got["pixels"].unbind(), rows[::-1], strict=True))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.float64])
async def test_dtypes_shapes_and_strides_survive(store, dtype):
    cube = torch.arange(24).reshape(4, 3, 2).to(dtype)
    columns = {"transposed": cube.permute(1, 2, 0), "scalar": cube[0, :, 0], "empty": cube[0, :, :0]}
    await store.put(names(3), dense(**columns).update(ragged(boxes=[cube[:1], cube[:0], cube])))
    got = await store.get(names(3))
    assert all(got[name].dtype == dtype and torch.equal(got[name], column) for name, column in columns.items())
    assert listed(got["boxes"]) == [cube[:1].tolist(), [], cube.tolist()]


async def test_a_jagged_view_with_holes_stores_only_its_rows(store):
    padded = torch.arange(8).reshape(2, 4)
    holed = torch.nested.narrow(padded, 1, torch.tensor([1, 0]), torch.tensor([2, 3]), layout=torch.jagged)
    await store.put(["a", "b"], dense(ids=holed))
    assert listed((await store.get(["a", "b"]))["ids"]) == [[1, 2], [4, 5, 6]]


async def test_dense_rows_of_different_lengths_come_back_ragged(store):
    await store.put(["a"], dense(ids=[[1, 2]]))
    await store.put(["b"], dense(ids=[[3]]))
    assert listed((await store.get(["a", "b"]))["ids"]) == [[1, 2], [3]]


async def test_a_put_adds_columns_and_merges_tags(store):
    await store.put(["a", "b"], dense(x=[1, 2]), tags=[{"step": 1, "kept": [1]}, {}])
    await store.put(["b", "a"], dense(y=[0.5, 1.5]))
    await store.tag(["a"], [{"step": 2}])
    got = await store.get(["a", "b"])
    assert (got["x"].tolist(), got["y"].tolist()) == ([1, 2], [1.5, 0.5])
    assert await store.tags() == {"a": {"step": 2, "kept": [1]}, "b": {}}
    assert await store.stats() == Stats(rows=2, bytes=2 * (8 + 4))


async def test_the_store_shares_no_memory_with_its_callers(store):
    rows, tags = dense(x=torch.ones(1, 100_000, requires_grad=True) * 1), {"list": [1]}
    await store.put(["a"], rows, tags=[tags])
    rows["x"].zero_()
    tags["list"].append(2)
    (await store.get(["a"]))["x"].zero_()
    (await store.tags())["a"]["list"].append(3)
    assert (await store.get(["a"]))["x"].sum() == 100_000
    assert await store.tags() == {"a": {"list": [1]}}


async def test_partitions_are_separate(store):
    await store.put(names(4), dense(x=[1, 2, 3, 4]))
    await store.put(["k0"], dense(x=[9]), partition="other")
    await store.delete(["k1", "never stored"])
    await store.archive(["k2", "never stored"])
    assert list(await store.tags()) == ["k0", "k3"]
    await store.clear()
    assert await store.tags() == {}
    assert (await store.get(["k0"], partition="other"))["x"].tolist() == [9]


async def test_a_missing_key_or_field_is_named(store):
    await store.put(names(6), dense(x=range(6)))
    await store.put(names(5), dense(y=range(5)))
    with pytest.raises(StoreError, match="no row 'lost'"):
        await store.get([*names(6), "lost"])
    with pytest.raises(StoreError, match="no row 'lost'"):
        await store.tag(["lost"], [{}])
    for fields in (["x", "y"], None):
        with pytest.raises(StoreError, match="row 'k5' has no field 'y'"):
            await store.get(names(6), fields)


async def test_int_and_float_rows_are_never_cast(store):
    await store.put(["a"], dense(reward=[1]))
    await store.put(["b"], dense(reward=[0.5]))
    with pytest.raises(StoreError, match=r"'reward' is int64\[\] in row 'a' but float32\[\] in row 'b'"):
        await store.get(["a", "b"])


@pytest.mark.parametrize(
    ("keys", "rows", "tags", "message"),
    [
        ("ab", dense(x=[1, 2]), None, "one string"),
        ([1], dense(x=[1]), None, "strings"),
        (["a", "a"], dense(x=[1, 2]), None, "'a' appears twice"),
        (["a"], dense(x=[1, 2]), None, "batch_size"),
        (["a"], {"x": torch.ones(1)}, None, "TensorDict"),
        (["a"], TensorDict({"x": {"y": torch.ones(1)}}, batch_size=1), None, "'x' is a TensorDict"),
        (["a"], dense(x=[1]), [{}, {}], "one for each key"),
        (["a"], dense(x=[1]), [{"at": object()}], "JSON"),
        (["a"], dense(x=[1]), [{"text": "x" * 2**20}], "in a field"),
    ],
)
async def test_a_bad_put_is_refused_whole(store, keys, rows, tags, message):
    with pytest.raises(StoreError, match=message):
        await store.put(keys, rows, tags=tags)
    assert await store.tags() == {}


async def test_among_concurrent_requests_each_has_its_own_outcome(store):
    puts = [asyncio.ensure_future(store.put([key], dense(x=[index]))) for index, key in enumerate(names(200))]
    await asyncio.sleep(0)
    puts[0].cancel()
    outcomes = await asyncio.gather(store.get(["lost"]), *puts[1:], return_exceptions=True)
    assert isinstance(outcomes[0], StoreError)
    assert outcomes[1:] == [None] * 199
    assert (await store.get(names(200)[1:]))["x"].tolist() == list(range(1, 200))


async def test_key_batches_chunk_and_concatenate(store):
    await store.put(names(5), dense(x=range(5)), partition="other")
    batch = KeyBatch(store=store, keys=names(5), partition="other")
    chunks = batch.chunk(3)
    assert [len(chunk) for chunk in chunks] == [1, 2, 2]
    for chunk in chunks:
        await chunk.put(dense(y=(await chunk.get(["x"]))["x"] * 2))
    assert (await KeyBatch.concat(chunks).get())["y"].tolist() == [0, 2, 4, 6, 8]
    with pytest.raises(StoreError, match="one partition"):
        KeyBatch.concat([batch, KeyBatch(store=store, keys=["a"])])


async def test_200_cycles_return_to_baseline_in_every_process(store):
    def held(_=None):
        """This process's references into Ray's object store, and its Python objects."""
        import gc
        import sys

        gc.collect()
        ray = sys.modules.get("ray")
        core = ray and getattr(ray._private.worker.global_worker, "core_worker", None)
        return len(core.get_all_reference_counts()) if core else 0, len(gc.get_objects())

    async def cycles(first, count):
        for cycle in range(first, first + count):
            keys = names(4, f"{cycle}-")
            await store.put(keys, dense(x=torch.ones(4, 70_000 if cycle % 10 == 0 else 10)), tags=[{"n": cycle}] * 4)
            if cycle % 3:  # the other groups are dropped unread
                await store.get(keys)
            await (store.delete if cycle % 20 else store.archive)(keys)
        return [held(), *in_shards(store, held)]

    before, after = await cycles(0, 11), await cycles(11, 200)
    assert await store.stats() == Stats(rows=0, bytes=0)
    for (references, tracked), (references_now, tracked_now) in zip(before, after, strict=True):
        assert references_now <= references + 2  # the calls that ask have references too
        assert tracked_now < tracked + 100


async def test_a_full_store_holds_back_new_rows_but_takes_new_columns(open_store):
    async with await open_store(None, capacity=1000) as store:
        await store.put(names(8), dense(x=torch.ones(8, 500)))
        waiting = asyncio.ensure_future(store.put(["late"], dense(x=[1.0])))
        await store.put(names(8), dense(y=torch.ones(8)))
        assert not (await asyncio.wait([waiting], timeout=0.2))[0]
        assert "late" not in await store.tags()
        await store.delete(names(8))
        await waiting
        assert list(await store.tags()) == ["late"]
    with pytest.raises(StoreError, match="closed"):
        await store.tags()


async def test_a_live_folder_and_bad_settings_are_refused(open_store, long_lived_store):
    with pytest.raises(ConfigError, match="in use by another run"):
        await open_store(long_lived_store[1])
    with pytest.raises(ConfigError, match="capacity must be at least 1"):
        await open_store(None, capacity=0)
