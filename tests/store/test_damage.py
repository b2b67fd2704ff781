"""Damage to a store's files costs only the damaged records, and is reported with the file's name."""

import asyncio
import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file

import agentrl
from agentrl.cli import main
from agentrl.errors import ConfigError
from agentrl.store import Episodes, LocalStore, ShardedStore, StoreError, export_episodes, read_episodes
from agentrl.store.catalog import Catalog
from agentrl.store.cells import OpenFile
from agentrl.store.log import records
from tests.commands.toy import save_model, toy_recipe
from tests.store.samples import dense, names, picture, trajectory

KINDS = ["flip", "zeros", "cut", "delete"]
LIVE = "live-0-of-1.log"


def damage(path, kind, rng):
    """Returns the positions whose bytes are no longer what they were."""
    before = path.read_bytes()
    after, at = bytearray(before), rng.randrange(len(before))
    if kind == "flip":
        after[at] ^= 1 << rng.randrange(8)
    elif kind == "zeros":
        after[at : at + 3000] = bytes(len(after[at : at + 3000]))
    else:
        del after[at if kind == "cut" else 0 :]
    path.write_bytes(after)
    if kind == "delete":
        path.unlink()
    return {i for i in range(len(before)) if i >= len(after) or before[i] != after[i]}


def extents(path):
    """Where each episode's record is."""
    with OpenFile(path) as file:
        return {r.header["keys"][0]: range(r.start, r.end) for r in records(file) if r.header["rows"]}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Twenty archived episodes and ten live ones."""
    folder = tmp_path_factory.mktemp("whole")

    async def fill():
        async with await LocalStore.open(folder) as store:
            for key in names(20):
                await Episodes(store).put(key, trajectory(), {"key": key}, {"group": key})
            await store.archive(names(20), partition="episodes")
            for key in names(10, "live"):
                await Episodes(store).put(key, trajectory(), {"key": key}, {"group": key})

    asyncio.run(fill())
    return folder


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("pattern", ["archive-*.log", LIVE])
def test_every_whole_record_is_read_and_the_rest_is_reported(stored, tmp_path, caplog, pattern, kind):
    everything = {each.key: each for each in read_episodes(stored)}
    for seed in range(25):
        folder = shutil.copytree(stored, tmp_path / str(seed))
        [path] = folder.glob(pattern)
        places = {key: at for key, at in extents(path).items() if key.startswith("live") == (pattern == LIVE)}
        changed = damage(path, kind, random.Random(seed))
        lost = {key for key, at in places.items() if changed.intersection(at)}
        caplog.clear()
        assert {each.key: each for each in read_episodes(folder)} == {
            k: everything[k] for k in everything.keys() - lost
        }
        if lost:
            assert str(path) in caplog.text
            with pytest.raises(StoreError, match=f"wrote the {30 - len(lost)} whole episodes.*{path.name}"):
                export_episodes(folder, folder / "out.jsonl")
            assert len((folder / "out.jsonl").read_text().splitlines()) == 30 - len(lost)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("pattern", ["archive-*.size", "live-*.size", "store.json"])
async def test_damage_to_a_file_without_records_costs_nothing(stored, tmp_path, caplog, pattern, kind):
    for seed in range(10):
        folder = shutil.copytree(stored, tmp_path / str(seed))
        damage(next(folder.glob(pattern)), kind, random.Random(seed))
        try:
            assert export_episodes(folder, folder / "out.jsonl") == 30
        except ConfigError as error:
            assert "store.json has store format" in str(error)
            continue
        async with await LocalStore.open(folder) as store:
            assert len(await store.tags("episodes")) == 10
        assert json.loads((folder / "store.json").read_text()) == {"format": 2, "shards": 1}
    assert not caplog.text


def test_a_log_cut_between_two_records_or_damaged_in_its_first_line_is_noticed(stored, tmp_path):
    folder = shutil.copytree(stored, tmp_path / "store")
    [path] = folder.glob("archive-*.log")
    path.write_bytes(b"agentrl store 3" + path.read_bytes()[15 : extents(path)["k5"].start])
    catalog = Catalog(folder)
    list(catalog.update())
    assert set(catalog.entries) == {*names(5), *names(10, "live")}
    assert [("damaged" in each, "cut short" in each) for each in catalog.problems] == [(True, False), (False, True)]


def test_an_archive_without_a_note_must_end_in_a_whole_record(stored, tmp_path, caplog):
    folder = shutil.copytree(stored, tmp_path / "store", ignore=shutil.ignore_patterns("*.size"))
    assert export_episodes(folder, tmp_path / "out.jsonl") == 30
    [path] = folder.glob("archive-*.log")
    path.write_bytes(path.read_bytes()[:-1])
    assert len(list(read_episodes(folder))) == 29 and f"{path} is cut short" in caplog.text


async def test_half_a_record_after_the_last_sync_is_no_loss(stored, tmp_path, caplog):
    folder = shutil.copytree(stored, tmp_path / "store")
    for path in folder.glob("*.log"):
        path.write_bytes(path.read_bytes() + path.read_bytes()[16:100])
    assert export_episodes(folder, tmp_path / "out.jsonl") == 30
    await (await LocalStore.open(folder)).close()
    assert not caplog.text


async def test_an_episode_that_lost_its_record_or_its_picture_is_dropped_whole(tmp_path):
    async with await LocalStore.open(tmp_path) as store:
        episodes = Episodes(store)
        for seed, key in enumerate("abc"):
            await episodes.put(key, trajectory(image=picture(seed, side=4)), {}, {"group": key})
        await episodes.put_column("abc", "old", [torch.ones(1)] * 3)
        await episodes.tag(list("abc"), [{"reward": 1.0}] * 3)
    with OpenFile(tmp_path / LIVE, "r+") as file:
        picture_of_a, _, _, episode_b, *_ = records(file)
        for record in (picture_of_a, episode_b):
            file.seek(record.start)
            file.write(bytes(30))
    async with await LocalStore.open(tmp_path) as store:
        await Episodes(store).drop_incomplete()
        assert await Episodes(store).tags() == {"c": {"group": "c", "reward": 1.0}}


@pytest.mark.slow
async def test_the_driver_reports_what_a_shard_has_lost(ray_session, tmp_path, caplog):
    async with await ShardedStore.open(tmp_path) as store:
        for key in names(20):
            await store.put([key], dense(x=[1]))
    damage(tmp_path / "live-1-of-2.log", "flip", random.Random(0))
    async with await ShardedStore.open(tmp_path) as store:
        assert len(await store.tags()) == 19
    assert "live-1-of-2.log is damaged" in caplog.text


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    return toy_recipe(save_model(tmp_path_factory.mktemp("toy")), group_size=4, eval_tasks=None)


@pytest.fixture(scope="module")
def rolled_out(recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rollout")
    agentrl.rollout(recipe, folder)
    return folder


def replies(folder):
    return {each.key: (each.trajectory.messages, each.trajectory.reward) for each in read_episodes(folder / "store")}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("pattern", ["archive-*.log", LIVE])
def test_a_rollout_run_again_redoes_what_was_lost(recipe, rolled_out, tmp_path, caplog, capsys, pattern, kind):
    folder = shutil.copytree(rolled_out, tmp_path / "run")
    [path] = folder.glob(f"store/{pattern}")
    damage(path, kind, random.Random(1))
    if pattern != LIVE:
        assert main(["export", str(folder), str(tmp_path / "part.jsonl")]) == 1
        assert path.name in capsys.readouterr().err and (tmp_path / "part.jsonl").exists()
    assert len(agentrl.rollout(recipe, folder)) == 64
    assert path.name in caplog.text
    assert replies(folder) == replies(rolled_out)
    assert main(["export", str(folder), str(tmp_path / "all.jsonl")]) == 0


def test_only_training_is_held_to_the_retention(recipe, tmp_path, caplog):
    agentrl.rollout(recipe, tmp_path / "rollout", retention_gb=1e-5)
    agentrl.evaluate(recipe, tmp_path / "eval", retention_gb=1e-5, eval_samples=4)
    assert len(replies(tmp_path / "rollout")) == len(replies(tmp_path / "eval")) == 64
    assert "deleted" not in caplog.text
    agentrl.train(recipe, tmp_path / "train", retention_gb=1e-5, steps=4, checkpoint_every=1)
    assert len(replies(tmp_path / "train")) < 64 and "retention_gb" in caplog.text


@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 60), marks=pytest.mark.slow)], ids=["few", "many"])
def test_training_on_a_damaged_store_reaches_the_same_weights_or_names_the_file(recipe, tmp_path, caplog, seeds):
    recipe = recipe.override(steps=4, replay_steps=1, kl_coef=0.01)
    expected = load_file(agentrl.train(recipe, tmp_path / "straight").model / "model.safetensors")
    agentrl.train(recipe, tmp_path / "half", steps=2)
    for seed in seeds:
        folder = shutil.copytree(tmp_path / "half", tmp_path / str(seed))
        damage(folder / "store" / LIVE, KINDS[seed % 4], random.Random(seed))
        caplog.clear()
        weights = load_file(agentrl.train(recipe, folder).model / "model.safetensors")
        assert LIVE in caplog.text or all(torch.allclose(weights[name], expected[name]) for name in expected)
