"""Seats through whole commands: training under each kind of algorithm, the export, the viewer and resuming."""

import asyncio
import json
import shutil
import statistics

import httpx
import pyarrow.parquet
import pytest

import agentrl
from agentrl.commands.check import check
from agentrl.store import read_episodes
from agentrl.store.catalog import Catalog
from agentrl.store.export import export_episodes
from tests.commands.toy import toy_recipe
from tests.viewer.kit import viewing


async def opposed(session, task):
    """One seat is paid for "yes" and the other for "no", on scales far apart. A third is not trained."""
    said = {}
    for name, prompt in (("pro", "a"), ("anti-1", "b"), ("host", "c")):
        reply = await session.role(name, train=name != "host").chat([{"role": "user", "content": prompt}])
        said[name] = reply["content"].split()
    return {"pro": 100 + said["pro"].count("yes") / 2, "anti-1": said["anti-1"].count("no") / 2 - 100}


def recipe_of(toy, **settings):
    small = {"steps": 1, "groups_per_step": 2, "group_size": 16, "eval_samples": 2}
    return toy_recipe(toy, agent=opposed, reward=None, **small | settings)


def advantages_by_role(folder):
    """For each role, the reward and the token advantages of each episode that got any."""
    catalog = Catalog(folder / "store")
    list(catalog.update())
    found = {"pro": [], "anti-1": []}
    for episode, advantages in map(catalog.episode, catalog.entries):
        found[episode.trajectory.role].append((episode, advantages))
    return found


@pytest.fixture(scope="module")
def trained(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("seats") / "run"
    return folder, agentrl.train(recipe_of(toy, steps=10), folder).metrics


def test_both_seats_learn_and_the_metrics_name_them(trained):
    first, last = trained[1][0], trained[1][-1]
    assert last["eval_role/pro/reward"] - first["eval_role/pro/reward"] > 0.5
    assert last["eval_role/anti-1/reward"] - first["eval_role/anti-1/reward"] > 0.5
    assert (last["episodes"], last["eval_episodes"], last["turns"], last["failed_episodes"]) == (32, 8, 2, 0)
    assert last["sampled_tokens"] <= 32 * 2 * 2  # none of the host's
    assert not any("host" in name for name in last)


@pytest.mark.parametrize(
    "algorithm",
    ["dr_grpo", *(pytest.param(name, marks=pytest.mark.slow) for name in ("grpo", "rloo", "dapo", "gspo", "cispo"))],
)
def test_a_seat_is_compared_with_the_same_seat_in_its_group(toy, tmp_path, algorithm):
    settings = {"algorithm": algorithm, "groups_per_step": 1, "group_size": 64, "overlong": 0, "eval_tasks": None}
    agentrl.train(recipe_of(toy, **settings), tmp_path)
    for seats in advantages_by_role(tmp_path).values():
        rewards = [episode.trajectory.reward for episode, _ in seats]
        spread = statistics.stdev(rewards)
        scale = {"dr_grpo": 1, "rloo": 64 / 63}.get(algorithm, 1 / (spread + 1e-4))
        expected = [(reward - statistics.fmean(rewards)) * scale for reward in rewards]
        assert spread > 0
        assert [advantages[0] for _, advantages in seats] == pytest.approx(expected, rel=1e-4)


def test_ppo_whitens_within_each_role(toy, tmp_path):
    agentrl.train(recipe_of(toy, algorithm="ppo", group_size=32, eval_tasks=None), tmp_path)
    for seats in advantages_by_role(tmp_path).values():
        values = [value for _, advantages in seats for value in advantages]
        assert (statistics.fmean(values), statistics.stdev(values)) == pytest.approx((0, 1), abs=1e-2)


def test_an_export_names_the_role_and_keeps_untrained_seats_apart(trained, tmp_path):
    export_episodes(trained[0] / "store", tmp_path / "all.jsonl")
    export_episodes(trained[0] / "store", tmp_path / "all.parquet")
    rows = [json.loads(line) for line in (tmp_path / "all.jsonl").read_text().splitlines()]
    assert len(rows) == 10 * 32 * 2
    for row, flat in zip(rows, pyarrow.parquet.read_table(tmp_path / "all.parquet").to_pylist(), strict=True):
        assert row["id"].endswith(f"/{row['role']}")
        assert row["messages"][0]["content"] == {"pro": "a", "anti-1": "b"}[row["role"]]
        assert row["untrained"]["host"][0]["content"] == "c"
        assert (flat["role"], json.loads(flat["untrained"])) == (row["role"], row["untrained"])


def test_the_viewer_shows_and_filters_roles(trained):
    with viewing(trained[0]) as url, httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        table = client.get("episodes", params={"role": "anti-1", "step": 1}).text
        assert "train-0/0/anti-1" in table and "train-0/0/pro" not in table and '<option value="pro"' in table
        for place in ({"id": "train-0/0/pro"}, {"id": "step-0/eval-0/0/pro", "set": "held-out"}):
            page = client.get("episode", params=place).text
            assert "role <b>pro</b>" in page and "The seat host, which is not trained" in page
        assert "32 seats by role" in client.get("group", params={"id": "train-0"}).text
        assert "4 seats by role" in client.get("group", params={"id": "step-0/eval-0", "set": "held-out"}).text
        assert "eval_role/pro/reward" in client.get("curves").text


def test_a_rollout_gives_each_trained_seat_and_a_second_pass_plays_nothing(toy, tmp_path):
    recipe = recipe_of(toy, tasks=[{"prompt": "a"}, {"prompt": "b"}], group_size=2)
    first = agentrl.rollout(recipe, tmp_path)
    assert [trajectory.role for trajectory in first] == ["anti-1", "pro"] * 4
    stored = {path: path.read_bytes() for path in (tmp_path / "store").glob("archive*")}
    assert agentrl.rollout(recipe, tmp_path) == first
    assert stored and {path: path.read_bytes() for path in (tmp_path / "store").glob("archive*")} == stored


@pytest.mark.slow
def test_a_run_that_lost_its_last_checkpoint_trains_the_stored_seats_again(toy, tmp_path):
    recipe = recipe_of(toy, steps=3, checkpoint_every=1, replay_steps=1, eval_tasks=None)
    whole = agentrl.train(recipe, tmp_path).metrics
    shutil.rmtree(tmp_path / "checkpoints" / "step-3")
    again = agentrl.train(recipe, tmp_path).metrics
    for name in ("role/pro/reward", "role/anti-1/reward", "episodes", "loss"):
        assert again[-1][name] == pytest.approx(whole[-1][name], abs=1e-6)
    assert len(list(read_episodes(tmp_path / "store"))) == 3 * 32 * 2


@pytest.mark.slow
def test_ray_workers_give_the_same_seats(toy, ray_session):
    recipe = recipe_of(toy, tasks=[{"prompt": "a"}, {"prompt": "b"}], group_size=4)
    here, there = (agentrl.rollout(recipe, workers=workers) for workers in (0, 1))
    assert [(t.role, t.messages, t.untrained) for t in there] == [(t.role, t.messages, t.untrained) for t in here]


@pytest.mark.slow
def test_check_plays_seats_and_sft_imitates_only_the_trained_ones_that_passed(toy, trained, tmp_path, capsys):
    asyncio.run(check(recipe_of(toy)))
    assert "failed episodes" not in capsys.readouterr().out
    export_episodes(trained[0] / "store", tmp_path / "all.parquet")
    seats = [episode.trajectory for episode in read_episodes(trained[0] / "store")]
    passed = sum(seat.role == "pro" and seat.stop_reason == "done" for seat in seats)
    for number, data in enumerate((trained[0], tmp_path / "all.parquet")):
        recipe = agentrl.Recipe(model=toy, algorithm="sft", data=data, steps=1, dtype="float32")
        agentrl.train(recipe, tmp_path / str(number))
        assert f"kept {passed} of 640 episodes" in "".join(capsys.readouterr())
