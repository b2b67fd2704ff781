"""SFT imitates only good episodes and rows, as their authors meant them."""

import csv
import json
from itertools import compress

import pytest

import agentrl
from agentrl import StopReason
from agentrl.commands.inputs import TrainingInputs
from agentrl.commands.setup import Setup
from agentrl.commands.trainable import check_trainable
from agentrl.errors import ConfigError
from agentrl.store.export import export_episodes
from tests.commands.toy import TEMPLATE, save_model, toy_recipe

REWARDS = {"a": 1.1, "b": 1.0, "c": 0.1, "d": 0.0, "crashes": 1.0, "cut": 1.0, "unscored": None}
FORMS = ["run", "export.jsonl", "export.parquet"]


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("toy"))


async def agent(session, task):
    await session.chat([{"role": "user", "content": task["prompt"]}])
    if task["prompt"] == "crashes":
        raise RuntimeError("crashed")
    session.finish(StopReason.MAX_NEW_TOKENS if task["prompt"] == "cut" else StopReason.DONE)


def reward(trajectory, task):
    if REWARDS[task["prompt"]] is None:
        raise agentrl.errors.TaskError("no reference")
    return REWARDS[task["prompt"]]


def stored(toy, folder, reward):
    tasks = [{"prompt": prompt} for prompt in REWARDS]
    agentrl.rollout(toy_recipe(toy, agent=agent, tasks=tasks, reward=reward, group_size=1), folder / "run")
    for name in FORMS[1:]:
        export_episodes(folder / "run/store", folder / name)
    return folder


@pytest.fixture(scope="module")
def scored(toy, tmp_path_factory):
    return stored(toy, tmp_path_factory.mktemp("scored"), reward)


def sft(data, model="model", **fields):
    return toy_recipe(model, algorithm="sft", data=data, eval_tasks=None, steps=1, **fields)


def imitated(data, **fields):
    return sorted(draw.task["messages"][0]["content"] for draw in TrainingInputs.load(sft(data, **fields)).data.once())


@pytest.mark.parametrize("form", FORMS)
def test_only_passing_episodes_are_imitated(scored, form):
    assert imitated(scored / form) == ["a", "b"]
    assert imitated([scored / form] * 2) == ["a", "a", "b", "b"]
    assert imitated(scored / form, pass_reward=0.1) == ["a", "b", "c"]
    assert imitated(scored / form, keep_episode=lambda episode: episode["task"]["prompt"] == "d") == ["d"]
    assert "crashes" not in imitated(scored / form, keep_episode=lambda episode: episode["reward"] > -99)
    with pytest.raises(ConfigError, match=r"kept 0 of 7 .*pass_reward"):
        imitated(scored / form, pass_reward=2)


def test_without_a_reward_function_the_episodes_that_ended_well_are_imitated(toy, tmp_path):
    stored(toy, tmp_path, None)
    for form in FORMS:
        assert imitated(tmp_path / form) == ["a", "b", "c", "d", "unscored"]


@pytest.mark.parametrize("others", [[], [1.0]])
def test_an_episode_whose_reward_failed_is_never_imitated(others):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "yes"}]
    rows = [{"messages": messages, "stop_reason": "done", "reward": each, "rewards": {}} for each in [None, *others]]
    with pytest.raises(ConfigError, match="kept 0 of"):
        imitated(rows, keep_episode=lambda episode: episode["reward"] is None)


def test_training_prints_what_it_kept_and_does_not_resume_on_other_episodes(toy, scored, tmp_path, capsys):
    recipe = sft(scored / "export.jsonl", toy)
    agentrl.train(recipe, tmp_path)
    assert "kept 2 of 7 episodes" in capsys.readouterr().out
    with pytest.raises(ConfigError, match="its data changed"):
        agentrl.train(recipe, tmp_path, steps=2, pass_reward=0.1)
    assert agentrl.train(recipe, tmp_path, steps=2, pass_reward=0.9).metrics[-1]["step"] == 2


def test_keep_episode_without_data_is_refused():
    with pytest.raises(ConfigError, match="keep_episode has no effect without data"):
        check_trainable(toy_recipe("model", keep_episode=bool))


async def encoded(recipe):
    """The whole text and the trained text of each row that is used."""
    async with Setup.load(recipe, [], needs_reward=False) as setup:
        data = await setup.demonstrations(TrainingInputs.load(recipe).data)
        segments, _ = await data.segments(range(data.rows.size or 2))
        decode = setup.chat_format.tokenizer.decode
        return sorted((decode(each.ids), decode(list(compress(each.ids, each.mask)))) for each in segments)


@pytest.mark.parametrize("form", ["list", "generator", "csv"])
async def test_kto_rows_labelled_false_are_not_trained_on(toy, tmp_path, form):
    rows = [{"prompt": "a", "completion": "no", "label": False}, {"prompt": "a", "completion": "yes", "label": True}]
    with (tmp_path / "kto.csv").open("w") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    data = {"list": rows, "generator": iter(rows), "csv": tmp_path / "kto.csv"}[form]
    assert [trained for _, trained in await encoded(sft(data, toy))] == ["yes <end>"]


async def test_a_rows_template_variables_and_system_prompt_are_used(toy):
    row = {"prompt": "a", "completion": "yes"}
    rows = [row, row | {"chat_template_kwargs": json.dumps({"mark": "k"})}, row | {"system": "n"}]
    recipe = sft(rows, toy, chat_template="{{ mark }} " + TEMPLATE, template_kwargs={"mark": "j"})
    openings = ["j <user> a", "j <user> n <end> <user> a", "k <user> a"]
    assert await encoded(recipe) == [(f"{opening} <end> <bot> yes <end>", "yes <end>") for opening in openings]


async def test_a_rows_tools_are_shown(tiny_model):
    turns = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    [(whole, _)] = await encoded(sft([{"conversations": turns, "tools": '[{"name": "get_tide"}]'}], tiny_model))
    assert "get_tide" in whole
