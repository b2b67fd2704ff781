"""Held-out rows are held out, and a run notices when its tasks are not those that it began with."""

import json

import datasets
import pytest

import agentrl
from agentrl import AgentLoop
from agentrl.commands.inputs import TrainingInputs, plan
from agentrl.errors import ConfigError
from agentrl.tasks import Source, TaskSet
from tests.commands.toy import save_model, toy_recipe

QUICK = {"steps": 1, "group_size": 2, "eval_samples": 1}


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("toy"))


@pytest.fixture(params=["DatasetDict", "folder", "hub name"])
def with_splits(request, tmp_path, monkeypatch):
    """Makes a source whose splits each hold one row, which names its split."""

    def make(*names):
        rows = {name: {"prompt": name, "completion": "yes"} for name in names}
        splits = datasets.DatasetDict({name: datasets.Dataset.from_list([row]) for name, row in rows.items()})
        if request.param == "DatasetDict":
            return splits
        if request.param == "hub name":
            monkeypatch.setattr(datasets, "load_dataset", lambda _, config, split: splits[split] if split else splits)
            return "org/name"
        for name, row in rows.items():
            (tmp_path / f"{name}-00.jsonl").write_text(json.dumps(row))
        return tmp_path

    return make


def prompts(tasks):
    return [draw.task["prompt"] for draw in tasks.once()]


@pytest.mark.parametrize("others", [["test"], ["validation"], ["validation", "test"]])
def test_one_source_for_both_gives_its_held_out_split(with_splits, others):
    both = with_splits("train", *others)
    recipe = toy_recipe("model", tasks=both, eval_tasks=both, data=both, eval_data=both)
    material = TrainingInputs.load(recipe)
    assert prompts(plan(recipe, "train", both).tasks) == prompts(material.data) == ["train"]
    assert prompts(material.held_out.tasks) == prompts(material.eval_data) == others[:1]
    sft = TrainingInputs.load(toy_recipe("model", algorithm="sft", tasks=both, eval_tasks=both))
    assert prompts(sft.eval_data) == others[:1]


def test_a_source_with_only_a_train_split_is_held_out_only_if_it_is_not_trained_on(with_splits):
    only = with_splits("train")
    for fields in ({"tasks": only, "eval_tasks": Source(only)}, {"data": only, "eval_data": only}):
        with pytest.raises(ConfigError, match="no single validation or test split"):
            TrainingInputs.load(toy_recipe("model", **fields))
    with pytest.raises(ConfigError, match="no single validation or test split"):
        agentrl.evaluate(toy_recipe("model", tasks=only, eval_tasks=None))
    for fields in ({"eval_tasks": only}, {"tasks": only, "eval_tasks": Source(only, split="train")}):
        assert prompts(TrainingInputs.load(toy_recipe("model", **fields)).held_out.tasks) == ["train"]


def test_evaluate_runs_the_test_split(with_splits, toy):
    recipe = toy_recipe(toy, tasks=with_splits("train", "test"), eval_tasks=None, **QUICK)
    assert agentrl.evaluate(recipe, reward=lambda _, task: float(task["prompt"] == "test"))["reward"] == 1


@pytest.mark.parametrize(("wrap", "shared"), [(list, "ij"), (iter, "ij"), (list, "mn")])
def test_overlap_is_reported_with_its_count(toy, tmp_path, capsys, wrap, shared):
    tasks = wrap([{"prompt": letter, "id": 1} for letter in "abcdefghij"])
    held_out = [{"Question": letter, "id": 2} for letter in f"{shared}k"]
    agentrl.train(toy_recipe(toy, tasks=tasks, eval_tasks=held_out, groups_per_step=10, **QUICK), tmp_path)
    printed = capsys.readouterr().out
    assert (
        ("2 of the 3 rows of eval_tasks are also trained on" in printed)
        == ("trained on" in printed)
        == (shared == "ij")
    )


def letters(text):
    return ({"prompt": letter} for letter in text)


@pytest.mark.parametrize(("first", "changed"), [("abcdefghijklmn", "abcdefghiaklmn"), ("abcdefghi", "abcdefghij")])
def test_a_generator_that_changed_after_its_first_rows_is_noticed(toy, tmp_path, first, changed):
    recipe = toy_recipe(toy, eval_tasks=None, groups_per_step=11, **QUICK)
    agentrl.train(recipe, tmp_path, tasks=letters(first))
    with pytest.raises(ConfigError, match="gives other tasks than it gave before"):
        agentrl.train(recipe, tmp_path, tasks=letters(changed), steps=2)
    assert agentrl.train(recipe, tmp_path, tasks=letters(first), steps=2).metrics[-1]["step"] == 2
    (tmp_path / "generators/taken.json").write_text("{")
    with pytest.raises(ConfigError, match=r"cannot read .*taken\.json"):
        agentrl.train(recipe, tmp_path, tasks=letters(first), steps=3)


def test_a_run_that_version_0_1_began_on_a_folder_resumes(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks/train.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b"}\n')
    recipe = toy_recipe(toy, tasks=tmp_path / "tasks", eval_tasks=None, **QUICK)
    as_it_was_read = datasets.load_dataset(str(tmp_path / "tasks"), split="train")
    assert TaskSet.load(as_it_was_read).fingerprint() != TaskSet.load(recipe.tasks).fingerprint()
    agentrl.train(recipe, tmp_path / "run", tasks=as_it_was_read)
    assert agentrl.train(recipe, tmp_path / "run", steps=2).metrics[-1]["step"] == 2
    (tmp_path / "tasks/train.jsonl").write_text('{"prompt": "a"}\n{"prompt": "c d"}\n')
    with pytest.raises(ConfigError, match="its tasks changed"):
        agentrl.train(recipe, tmp_path / "run", steps=3)


def add(a: int) -> int:
    """Add one."""
    return a + 1


ADD = [{"type": "function", "function": {"name": "add"}}]


@pytest.mark.parametrize(
    ("row", "agreeing"),
    [
        ({"prompt": "a", "chat_template_kwargs": {"think": False}}, {"template_kwargs": {"think": False}}),
        ({"prompt": "a", "tools": json.dumps(ADD)}, {"agent": AgentLoop(tools=[add])}),
        ({"responses_create_params": {"input": "a", "tools": [{"name": "add"}]}}, {"agent": AgentLoop(tools=[add])}),
    ],
)
def test_a_task_that_asks_for_what_the_recipe_does_not_give_is_refused(toy, row, agreeing):
    recipe = toy_recipe(toy, tasks=[row], **QUICK)
    with pytest.raises(ConfigError, match=r"row 1: its `(tools|chat_template_kwargs)` are"):
        agentrl.rollout(recipe)
    assert len(agentrl.rollout(recipe, **agreeing)) == 2
