import random

import torch

from agentrl.store import Episodes, LocalStore, read_episodes, shard
from agentrl.store.catalog import Catalog
from tests.viewer.kit import put, said


def updated(catalog):
    for _ in catalog.update():
        pass
    return catalog


async def test_it_agrees_with_a_full_read_through_compaction_and_retention(tmp_path, monkeypatch):
    monkeypatch.setattr(shard, "COMPACTION_SLACK", 0)
    rng, catalog, advantages, ever = random.Random(0), Catalog(tmp_path), {}, set()
    async with await LocalStore.open(tmp_path, retention=20_000) as store:
        episodes = Episodes(store)
        for turn in range(250):
            live = list(await episodes.tags())
            keys = rng.sample(live, min(2, len(live)))
            match rng.choice(["put", "put", "put", "put", "replace", "tag", "column", "archive", "delete"]):
                case "put":
                    await put(episodes, f"g-{turn}/0", said(reply=str(turn)), {"bytes": b"%d" % turn})
                case "replace" if keys:
                    await put(episodes, keys[0], said(reply=str(turn)))
                    advantages.pop(keys[0], None)
                case "tag":
                    await episodes.tag(keys, [{"reward": rng.random()} for _ in keys])
                case "column":
                    advantages |= {key: [float(turn), float(at)] for at, key in enumerate(keys)}
                    await episodes.put_column(keys, "advantages", [torch.tensor(advantages[key]) for key in keys])
                case "archive":
                    await episodes.archive(keys)
                    ever |= set(keys)
                case "delete":
                    await episodes.delete(keys)
            if turn % 7 == 0:
                expected = {each.key: (each, advantages.get(each.key, [])) for each in read_episodes(tmp_path)}
                found = {key: catalog.episode(key) for key in updated(catalog).entries}
                assert {key: each for key, each in found.items() if each} == expected
                assert all(catalog.entries[k].tags["reward"] == e.trajectory.reward for k, (e, _) in expected.items())
    assert ever - set(catalog.entries), "the retention dropped nothing"


async def test_a_record_that_is_being_written_appears_once_it_is_whole(tmp_path):
    async with await LocalStore.open(tmp_path) as store:
        for key in ("g/0", "g/1"):
            await put(Episodes(store), key, said())
    [log] = tmp_path.glob("live-*.log")
    log.with_suffix(".size").unlink()  # as before the first sync
    whole = log.read_bytes()
    log.write_bytes(whole[:-10])
    catalog = updated(Catalog(tmp_path))
    assert (list(catalog.entries), catalog.problems) == (["g/0"], [])
    with log.open("ab") as file:
        file.write(whole[-10:])
    assert list(updated(catalog).entries) == ["g/0", "g/1"]


async def test_a_table_row_has_the_prompt_that_follows_a_worked_example(tmp_path):
    texts = {"user": ["example", "question", "try again"], "assistant": ["worked", "first", "second"]}
    messages = [{"role": role, "content": texts[role][at]} for at in range(3) for role in texts]
    trajectory = said(messages=messages, reward=0.5, counters={"forks": 1})
    trajectory.turns *= 2
    async with await LocalStore.open(tmp_path) as store:
        await put(Episodes(store), "g/0", trajectory, step=3, rewards={"right": 0.5})
    [row] = (episode.table_row() for episode in read_episodes(tmp_path))
    expected = {"prompt": "question", "answer": "second", "step": 3, "forks": 1, "tool_errors": 0, "reward/right": 0.5}
    assert row.items() >= expected.items()
