"""Stored episodes under another reward."""

import json
import shutil

import pytest
import transformers

import agentrl
from agentrl import AgentLoop, ConfigError, OutageError, Recipe, Reward, Source
from agentrl.cli import main
from agentrl.store import read_episodes
from agentrl.viewer.runs import ShownRun
from tests.commands.test_branching import BRANCHING, four_turns
from tests.commands.test_run_as_model import contents
from tests.commands.toy import save_model, toy_recipe
from tests.released.test_released import runs  # noqa: F401

TASKS = [{"prompt": word} for word in "abc"]


def last_id(trajectory, task):
    return trajectory.segments[0].ids[-1] + 1


def opposite(trajectory, task):
    return -last_id(trajectory, task)


def places(trajectories, task):
    return list(range(len(trajectories)))


def picky(trajectory, task):
    if last_id(trajectory, task) % 2:
        raise ValueError("odd")
    return 100.0


async def two_seats(session, task):
    for role in ("left", "right"):
        reply = await session.role(role).chat([{"role": "user", "content": task["prompt"]}])
    if reply["content"].strip() < "e":
        raise RuntimeError("the agent broke")
    return {"left": 0.5, "right": 0.25}


def scores(folder):
    names = ("reward", "rewards", "error", "outcome")
    return {each.key: [each.tags.get(name) for name in names] for each in read_episodes(folder / "store")}


def small(toy, **settings):
    return toy_recipe(toy, **{"tasks": TASKS, "eval_tasks": None, "group_size": 4} | settings)


@pytest.mark.parametrize("agent", [pytest.param(AgentLoop(), marks=pytest.mark.slow), two_seats], ids=["loop", "seats"])
def test_the_scores_are_those_of_a_fresh_run_with_that_reward(toy, tmp_path, agent):
    judge = save_model(tmp_path / "judge", transformers.AutoModelForSequenceClassification, num_labels=1)
    old = small(toy, agent=agent, reward=picky, reward_model=judge, group_size=12)
    agentrl.rollout(old, tmp_path / "old")
    errors = " ".join(error or "" for _, _, error, _ in scores(tmp_path / "old").values())
    assert "odd" in errors
    assert ("the agent broke" in errors) == (agent is two_seats)
    before = contents(tmp_path / "old")
    for name, reward_model in {"plain": None, "judged": judge}.items():
        new = old.override(reward=[last_id, Reward(places, group=True, weight=0.5)], reward_model=reward_model)
        agentrl.rollout(new, tmp_path / name / "fresh")
        agentrl.rescore(new, tmp_path / "old", tmp_path / name / "new")
        assert scores(tmp_path / name / "new") == scores(tmp_path / name / "fresh")
    assert contents(tmp_path / "old") == before


def test_the_same_reward_gives_the_same_mean_for_a_run_with_branches(toy, tmp_path):
    recipe = small(toy, agent=four_turns, reward=None, **BRANCHING | {"steps": 1})
    run = agentrl.train(recipe, tmp_path / "old")
    metrics = agentrl.rescore(recipe, tmp_path / "old", tmp_path / "new")
    assert metrics["old_reward"] == metrics["reward"] == run.metrics[-1]["reward"]


def test_what_the_agent_gave_counts_only_if_the_recipe_could_give_it(toy, tmp_path):
    agentrl.rollout(small(toy, agent=two_seats), tmp_path / "old")
    recipe = Recipe(model="never/loaded", reward=lambda trajectory, task: 2.0)
    agentrl.rescore(recipe, tmp_path / "old", tmp_path / "dropped")
    agentrl.rescore(recipe, tmp_path / "old", tmp_path / "kept", env_reward=True)
    assert {reward for reward, _, error, _ in scores(tmp_path / "dropped").values() if not error} == {2.0}
    assert {reward for reward, _, error, _ in scores(tmp_path / "kept").values() if not error} == {2.5, 2.25}


def test_the_command_shows_the_ranks_and_gives_a_run_that_others_read(toy, tmp_path, capsys):
    old = tmp_path / "old"
    new = tmp_path / "new"
    agentrl.train(small(toy, reward=opposite, steps=1, groups_per_step=3), old)
    file = tmp_path / "recipe.py"
    file.write_text(f"from {__name__} import *\nrecipe = small('unused', reward=last_id)")
    capsys.readouterr()
    assert main(["rescore", str(file), str(old), "--out", str(new)]) == 0
    out, err = capsys.readouterr()
    metrics = json.loads(out)
    assert metrics["reward"] == -metrics["old_reward"] > 0
    assert "ranks changed in 3 of 3 groups" in err
    for line in (new / "rank_changes.jsonl").read_text().splitlines():
        episodes = json.loads(line)["episodes"]
        for each in episodes:
            assert each["rank"] == 1 + sum(other["reward"] > each["reward"] for other in episodes)
            assert each["old_rank"] == 1 + sum(other["reward"] < each["reward"] for other in episodes)
    assert agentrl.rescore(small(toy, reward=Reward(opposite, weight=2)), old, tmp_path / "same")["rank_changes"] == []
    assert main(["export", str(new), str(tmp_path / "all.jsonl")]) == 0
    assert ShownRun("new", new).tokenizer()
    sft = Recipe(model=toy, algorithm="sft", data=str(new), steps=1, keep_episode=lambda row: row["reward"] > 0)
    assert agentrl.train(sft, tmp_path / "sft").metrics
    with pytest.raises(ConfigError, match="its reward changed"):
        agentrl.rescore(small(toy, reward=picky), old, new)
    with pytest.raises(ConfigError, match="choose a folder outside it"):
        agentrl.rescore(small(toy), old, old)


@pytest.mark.parametrize("error", [ConfigError, OutageError])
def test_it_resumes_and_scores_only_what_is_left(toy, tmp_path, error):
    agentrl.rollout(small(toy), tmp_path / "old")
    calls = tmp_path / "calls"

    def flaky(trajectory, task):
        with calls.open("a") as file:
            file.write(task["prompt"])
        if len(set(calls.read_text())) == 3:
            raise error("down")
        return last_id(trajectory, task)

    def again():
        recipe = small(toy, reward=flaky, retries=0, episodes_at_once=1)
        return agentrl.rescore(recipe, tmp_path / "old", tmp_path / "new")

    if error is ConfigError:
        with pytest.raises(ConfigError, match="down"):
            again()
    else:
        assert again()["left_out_episodes"] == 4
    calls.unlink()
    assert again()["episodes"] == 12
    for episode in read_episodes(tmp_path / "new" / "store"):
        assert episode.trajectory.reward == last_id(episode.trajectory, episode.task)
    assert len(calls.read_text()) == 4


def test_each_source_has_its_own_reward(toy, tmp_path):
    def sources(first, second):
        return [Source(TASKS[:1], name="x", reward=first), Source(TASKS[1:], name="y", reward=second)]

    agentrl.rollout(small(toy, tasks=sources(last_id, opposite)), tmp_path / "old")
    metrics = agentrl.rescore(small(toy, tasks=sources(opposite, last_id)), tmp_path / "old", tmp_path / "new")
    assert metrics["source/x/reward"] < 0 < metrics["source/y/reward"]


def test_an_evaluation_is_scored_as_its_held_out_source_says(toy, tmp_path):
    recipe = small(toy, tasks=Source(TASKS, reward=last_id), eval_tasks=Source(TASKS[:2], reward=opposite))
    expected = agentrl.evaluate(recipe, tmp_path / "old")["reward"]
    for old, new in (("old", "new"), ("new", "again")):
        assert agentrl.rescore(recipe, tmp_path / old, tmp_path / new)["reward"] == pytest.approx(expected)


def test_the_held_out_episodes_of_a_live_run_are_not_copied(toy, tmp_path):
    old = tmp_path / "old"

    def copying(trajectory, task):
        if (old / "completions.jsonl").exists() and (old / "completions.jsonl").read_text():
            shutil.copytree(old, tmp_path / "live", dirs_exist_ok=True)  # within the evaluation after step 1
        return 0.0

    held_out = Source([{"prompt": "d"}], reward=copying)
    agentrl.train(small(toy, reward=last_id, eval_tasks=held_out, eval_samples=1, steps=1, groups_per_step=1), old)
    assert {each.task["prompt"] for each in read_episodes(tmp_path / "live" / "store")} > {"d"}
    assert agentrl.rescore(small(toy, reward=opposite), tmp_path / "live", tmp_path / "new")["episodes"] == 4


@pytest.mark.parametrize("name", ["images", "serve", "killed", "ranks"])
def test_the_runs_of_the_first_release_are_rescored(runs, name):  # noqa: F811
    agentrl.rescore(Recipe(model="unused", reward=last_id), runs / name, runs / "new")
    old = {
        each.key: each.exported() | {"reward": last_id(each.trajectory, {})}
        for each in read_episodes(runs / name / "store")
    }
    new = {each.key: each.exported() for each in read_episodes(runs / "new" / "store")}
    assert new == {key: row | {"rewards": {"last_id": row["reward"]}} for key, row in old.items()}
