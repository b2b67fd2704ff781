import asyncio
from dataclasses import replace

import pytest
import torch

from agentrl.errors import ConfigError
from agentrl.store import Consumer, LocalStore
from tests.store.samples import dense, names, ragged


def consumer(store, **settings):
    return Consumer(**{"store": store, "name": "trainer", "fields": ["x"], "batch_size": 4} | settings)


async def test_a_fixed_batch_waits_for_enough_rows_with_all_fields(store):
    reader = consumer(store, fields=["x", "y"])
    await store.put(names(6), dense(x=range(6)))
    await store.put(names(3), dense(y=range(3)))
    assert await reader.take(timeout=0) is None
    waiting = asyncio.ensure_future(anext(aiter(reader)))
    await store.put(["k5"], dense(y=[5]))
    batch = await waiting
    assert sorted((await batch.get())["x"].tolist()) == [0, 1, 2, 5]


async def test_a_dynamic_batch_takes_the_oldest_rows_within_its_tokens(store):
    for key, length in zip("abcde", [3, 4, 5, 50, 1], strict=True):
        await store.put([key], ragged(x=[torch.ones(length)]))
    reader = consumer(store, dynamic=True, max_tokens=10)
    assert [list(await reader.take(timeout=0)) for _ in range(4)] == [["a", "b"], ["c"], ["d"], ["e"]]


async def test_rivals_share_the_rows_and_each_name_sees_all(store):
    async def drain(reader):
        seen = []
        while batch := await reader.take(timeout=0.1):
            assert len(batch) == 4
            seen += batch
            await reader.ack(batch)
        return seen

    await store.put(names(40), dense(x=range(40)))
    *rivals, other = await asyncio.gather(*(drain(consumer(store, name=name)) for name in "aaab"))
    assert sorted(key for seen in rivals for key in seen) == sorted(other) == sorted(names(40))


async def test_a_batch_comes_again_when_its_consumer_dies(store):
    await store.put(names(4), dense(x=range(4)))
    doomed, heir = consumer(store), consumer(store)
    batch = await doomed.take()
    assert await heir.take(timeout=0) is None
    await replace(doomed, lease_seconds=0.05).renew(batch)  # its last sign of life
    again = await heir.take(timeout=30)
    assert sorted(again) == names(4)
    await heir.ack(again)
    await heir.release(again)
    assert await heir.take(timeout=0) is None


async def test_acknowledgements_survive_a_restart_and_leases_do_not(tmp_path):
    async with await LocalStore.open(tmp_path) as store:
        await store.put(names(8), dense(x=range(8)))
        await consumer(store).ack(await consumer(store).take())
        held = await consumer(store).take()
    async with await LocalStore.open(tmp_path) as store:
        assert list(await consumer(store, batch_size=8, dynamic=True).take()) == list(held)


@pytest.mark.parametrize(
    "settings", [{"fields": "x"}, {"fields": []}, {"batch_size": 0}, {"lease_seconds": 0}, {"name": ("a", 1)}]
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        consumer(None, **settings)
