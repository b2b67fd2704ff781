import asyncio
import json
import shutil
import tracemalloc
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import PIL.Image
import pyarrow.parquet
import pytest
import torch

from agentrl.errors import ConfigError
from agentrl.store import Episodes, LocalStore, Stats, StoreError, episode_row, export_episodes, read_episodes, shard
from agentrl.store.recall import recall
from agentrl.trajectory import PER_TOKEN
from tests.store.samples import disk_use, names, picture, trajectory

GROUP = {"group": "g"}
URL = "data:image/png;base64," + "A" * 100_000


@pytest.fixture
def episodes(store):
    return Episodes(store)


@pytest.fixture
async def logged(tmp_path):
    async with await LocalStore.open(tmp_path / "store") as store:
        yield Episodes(store)


async def test_an_episode_comes_back_exactly(episodes):
    whole, empty = trajectory(reward=0.25), replace(trajectory(), segments=[], turns=[], error="boom")
    await episodes.put("a", whole, {"prompt": "p"}, GROUP)
    await episodes.put("b", empty, {}, GROUP)
    a, b = await episodes.get(["a", "b"])
    assert (a.key, a.task, a.trajectory, a.tags, b.trajectory) == ("a", {"prompt": "p"}, whole, GROUP, empty)
    assert await episodes.segments(["b", "a"]) == [[], whole.segments]


async def test_a_row_from_before_a_per_token_field_is_read_with_its_filler(open_store, tmp_path, monkeypatch):
    expected = trajectory(image=picture(0, side=4), url=URL[:99])
    async with await open_store(tmp_path) as store:
        episodes = Episodes(store)
        with monkeypatch.context() as patch:
            patch.setattr(episode_row, "PER_TOKEN", {name: PER_TOKEN[name] for name in PER_TOKEN if name != "versions"})
            await episodes.put("a", expected, {}, GROUP | {"taken": 1})
        await episodes.archive(["a"])
        [archived] = read_episodes(tmp_path)
        await recall(store, tmp_path, after=0)
        [recalled] = await episodes.get(["a"])
        [segments] = await episodes.segments(["a"])
    assert recalled.trajectory.messages == expected.messages
    for found in (archived.trajectory.segments, recalled.trajectory.segments, segments):
        assert [segment.logprobs for segment in found] == [segment.logprobs for segment in expected.segments]
        assert [segment.versions for segment in found] == [[-1] * 6, [-1] * 2]


async def test_stages_add_rewards_and_columns_and_a_new_attempt_starts_clean(episodes):
    for key in "ab":
        await episodes.put(key, trajectory(reward=0.25), {}, GROUP)
    await episodes.tag(["a", "b"], [{"reward": 1.0}, {"reward": None}])
    await episodes.put_column(["a", "b"], "old", [torch.tensor([0.5, 1.5]), torch.empty(0)])
    assert [episode.trajectory.reward for episode in await episodes.get(["a", "b"])] == [1.0, None]
    assert [column.tolist() for column in await episodes.column(["b", "a"], "old")] == [[], [0.5, 1.5]]
    await episodes.put("a", trajectory(), {}, GROUP)
    assert (await episodes.tags())["a"] == GROUP
    with pytest.raises(StoreError, match="no field 'old'"):
        await episodes.column(["a"], "old")


async def test_misuse_is_refused(episodes):
    with pytest.raises(StoreError, match="'group' tag"):
        await episodes.put("a", trajectory(), {}, {"group": 1})
    with pytest.raises(StoreError, match="no row 'a'"):
        await episodes.put_column(["a"], "old", [torch.ones(1)])
    with pytest.raises(StoreError, match="belongs to the trajectory"):
        await episodes.put_column(["a"], "ids", [torch.ones(1)])
    assert await episodes.tags() == {}


async def test_a_groups_pictures_are_stored_once_and_leave_with_it(episodes, long_lived_store):
    image, photo = picture(0, side=256), PIL.Image.effect_noise((400, 400), 50)
    once = image.inputs["pixel_values"].nbytes + len(URL) * 3 // 4 - 100 + 400 * 400
    task, episode = {"photo": photo, "url": URL}, trajectory(image=image, url=URL)
    await asyncio.gather(*(episodes.put(key, episode, task, GROUP) for key in names(8)))
    assert once < (await episodes.store.stats()).bytes < once + 20_000
    await episodes.put("x", episode, task, {"group": "other"})

    first, second = (segments[0].images[0] for segments in await episodes.segments(["k0", "x"]))
    assert first.image is second.image
    assert (first.start, first.end, first.image.digest) == (1, 3, image.digest)
    assert all(torch.equal(first.image.inputs[name], tensor) for name, tensor in image.inputs.items())

    await episodes.archive(names(7))
    [last] = await episodes.get(["k7"])
    assert (last.task, last.trajectory.messages) == (task | {"photo": photo.copy()}, episode.messages)
    await episodes.delete(["k7", "x"])
    assert await episodes.store.stats() == Stats(rows=0, bytes=0)
    assert {e.key: e.task["url"] for e in read_episodes(long_lived_store[1])} == dict.fromkeys(names(7), URL)


async def test_concurrent_puts_log_a_shared_picture_once(logged, tmp_path):
    await asyncio.gather(*(logged.put(key, trajectory(url=URL), {}, GROUP) for key in names(8)))
    assert disk_use(tmp_path / "store") < 1.5 * len(URL)


@pytest.mark.parametrize("head_start", range(12))
async def test_an_episode_keeps_its_blobs_while_the_rest_of_its_group_leaves(logged, head_start):
    await logged.put("a", trajectory(url=URL[:99]), {}, GROUP)
    leaving = asyncio.create_task(logged.archive(["a"]))
    for _ in range(head_start):
        await logged.tags()
    await logged.put("b", trajectory(url=URL[:99]), {}, GROUP)
    await leaving
    assert len(await logged.get(["b"])) == 1


async def test_a_crash_at_any_point_of_a_put_leaves_it_whole_or_absent(logged, tmp_path):
    await logged.put("a", trajectory(image=picture(0, side=4), url=URL[:99]), {}, GROUP)
    log, found = (tmp_path / "store/live-0-of-1.log").read_bytes(), []
    for cut in [*range(0, len(log), 150), len(log)]:
        folder = shutil.copytree(tmp_path / "store", tmp_path / str(cut))
        (folder / "live-0-of-1.log").write_bytes(log[:cut])
        async with await LocalStore.open(folder) as store:
            found.append(len(await Episodes(store).get(await Episodes(store).tags())))
    assert found == [0] * (len(found) - 1) + [1]


async def test_tasks_keep_their_types(logged):
    task = {
        "dates": [date(2020, 1, 2), datetime(2020, 1, 2, 3, tzinfo=UTC), timedelta(1, 2, 3)],
        "numbers": [Decimal("0.10"), Fraction(1, 3), 2j, 10**5000, float("inf"), np.int64(3), np.float32(0.5)],
        "collections": [(1, (2,)), {1, 2}, frozenset("a"), {1: "a", (2, 3): "b"}, {"$kind": "url", "blob": "x"}],
        "text": ["\udc80", "data: not a URL", b"\xff", Path("a/b")],
        "picture": PIL.Image.effect_noise((8, 8), 50).convert("RGB").quantize(4),
    }
    array = np.arange(6, dtype=np.float16).reshape(2, 3)
    await logged.put("a", trajectory(), task | {"array": array, "tensor": torch.ones(2)}, GROUP)
    [episode] = await logged.get(["a"])
    assert json.loads(json.dumps(episode.exported(), allow_nan=False))["task"]["dates"][0] == "2020-01-02"
    np.testing.assert_array_equal(episode.task.pop("array"), array, strict=True)
    assert torch.equal(episode.task.pop("tensor"), torch.ones(2))
    assert episode.task == task


async def test_no_task_makes_a_put_or_an_export_fail(logged, tmp_path):
    class Rude:
        def __repr__(self):
            raise RuntimeError

    loop, deep, closed = [], [], PIL.Image.new("RGB", (1, 1))
    loop += [loop, loop]
    closed.close()
    for _ in range(5000):
        deep = [deep]
    task = {"loop": loop, "deep": deep, "rude": Rude(), "call": len, "pictures": [closed, PIL.Image.new("L", (0, 0))]}
    await logged.put("a", trajectory(), task | {"answer": 4}, GROUP)
    [episode] = await logged.get(["a"])
    assert (episode.task["answer"], episode.task["call"]) == (4, repr(len))
    assert export_episodes(tmp_path / "store", tmp_path / "out.jsonl") == 1


async def test_a_reader_sees_each_episode_once_while_the_job_moves_them(logged, tmp_path, monkeypatch):
    monkeypatch.setattr(shard, "COMPACTION_SLACK", 0)
    for key in names(6):
        await logged.put(key, trajectory(url=URL[:99]), {}, {"group": key})
    await logged.tag(names(3), [{"step": 1}] * 3)
    await logged.archive(names(2))
    await logged.delete(["k5"])
    reader = read_episodes(tmp_path / "store")
    seen = [next(reader)]
    await logged.archive(names(5))
    steps = [(episode.key, episode.tags.get("step")) for episode in [*seen, *reader]]
    assert sorted(steps) == [("k0", 1), ("k1", 1), ("k2", 1), ("k3", None), ("k4", None)]


async def test_a_reader_racing_a_writer_never_misses_an_episode(logged, tmp_path, monkeypatch):
    monkeypatch.setattr(shard, "COMPACTION_SLACK", 0)
    stored = []
    for _ in range(8):
        before = set(stored)
        reading = asyncio.ensure_future(asyncio.to_thread(lambda: [e.key for e in read_episodes(tmp_path / "store")]))
        for _ in range(10):
            stored.append(key := str(len(stored)))
            await logged.put(key, trajectory(url=URL[:99]), {}, {"group": key})
            await logged.archive(stored[-4:-3])
            await asyncio.sleep(0)
        keys = await reading
        assert len(keys) == len(set(keys))
        assert set(keys) >= before


async def test_a_reader_holds_little_memory_and_no_pixels(logged, tmp_path):
    for key in names(100):
        await logged.put(key, trajectory(), {"text": "x" * 100_000}, GROUP)
    await logged.put("seen", trajectory(image=picture(0, side=1024)), {}, GROUP)
    await logged.archive(names(50))
    tracemalloc.start()
    count = sum(1 for _ in read_episodes(tmp_path / "store"))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 101
    assert peak < 2 * 2**20 < disk_use(tmp_path / "store") / 10


async def test_exports_agree_in_both_formats(logged, tmp_path):
    episode = replace(trajectory(reward=float("nan")), error="bad \ud800")
    await logged.put("a", episode, {"x": {"p": 1}}, GROUP | {"step": 3, "reward": 1, "rewards": {"exact": 1.0}})
    await logged.put("b", episode, {"x": "text"}, GROUP)
    await logged.archive(["a"])
    assert [export_episodes(tmp_path / "store", tmp_path / name) for name in ("e.jsonl", "e.parquet")] == [2, 2]
    a, b = map(json.loads, (tmp_path / "e.jsonl").read_text().splitlines())
    assert a == {
        "id": "a",
        "group": "g",
        "step": 3,
        "task_id": None,
        "task": {"x": {"p": 1}},
        "messages": episode.messages,
        "reward": 1,
        "rewards": {"exact": 1.0},
        "stop_reason": "max_turns",
        "error": "bad \ud800",
        "counters": {"forks": 1},
        "segments": [{"ids": s.ids, "mask": s.mask, "logprobs": s.logprobs} for s in episode.segments],
    }
    assert (b["step"], b["reward"], "rewards" in b) == (None, None, False)
    for row, line in zip(pyarrow.parquet.read_table(tmp_path / "e.parquet").to_pylist(), (a, b), strict=True):
        row |= {name: json.loads(row[name] or "null") for name in ("task", "messages", "counters", "rewards")}
        assert row == dict.fromkeys(["rewards", "role", "untrained"]) | line | {"error": "bad \\ud800"}


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
async def test_an_export_overwrites_nothing_and_leaves_no_half_file(logged, tmp_path, suffix):
    out = tmp_path / "out"
    assert export_episodes(tmp_path / "store", out / f"empty{suffix}") == 0
    with pytest.raises(ConfigError, match="already exists"):
        export_episodes(tmp_path / "store", out / f"empty{suffix}")
    with pytest.raises(ConfigError, match=r"\.jsonl or \.parquet"):
        export_episodes(tmp_path / "store", out / "rows.csv")
    with pytest.raises(ConfigError, match="holds no store"):
        export_episodes(tmp_path / "nowhere", out / f"rows{suffix}")
    assert [path.name for path in out.iterdir()] == [f"empty{suffix}"]
