"""Metric sinks on the real libraries, and a run as DataFrames and HTML."""

import copy
import json
import pickle
import sys
import threading

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import agentrl
from agentrl import ConfigError
from agentrl.runs import sinks
from agentrl.store.atomic import discard
from tests.commands.toy import toy_recipe


@pytest.fixture
def recipe(toy):
    return toy_recipe(toy, steps=2, group_size=4, eval_samples=1, reward=lambda each, _: each.segments[0].ids[-1])


def test_tensorboard_agrees_with_metrics_jsonl_after_steps_were_done_again(recipe, tmp_path):
    options = {"tensorboard": True, "checkpoint_every": 1, "keep_checkpoints": 3, "steps": 3}
    agentrl.train(recipe, tmp_path, **options)
    for step in (2, 3):
        discard(tmp_path / "checkpoints" / f"step-{step}")
    rows = agentrl.train(recipe, tmp_path, **options).metrics
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name in ("reward", "eval_reward", "step_seconds"):
        expected = [(row["step"], pytest.approx(row[name])) for row in rows if name in row]
        assert [(event.step, event.value) for event in events.Scalars(name)] == expected


def wandb_records(file):
    """The file is LevelDB's log format: after a header, blocks of fragments, each with a checksum, length and kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record, block = file.read_bytes(), 7, b"", 32768
    while at < len(data):
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        at += -at % block if -at % block < 7 else 0
        if kind in (1, 4):  # whole, or last
            yield Record.FromString(record)
            record = b""


def test_wandb_gets_the_settings_and_rows_under_one_id(recipe, tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    import wandb

    try:
        agentrl.train(recipe, tmp_path / "run", wandb=True, steps=1)
        rows = agentrl.train(recipe, tmp_path / "run", wandb=True).metrics
    finally:
        wandb.teardown()
    records = [
        record for file in sorted(tmp_path.glob("run/wandb/offline-*/*.wandb")) for record in wandb_records(file)
    ]
    first, second = (record.run for record in records if record.HasField("run"))
    assert (first.run_id, first.project, first.display_name) == (second.run_id, "agentrl", "run")
    assert {item.key: item.value_json for item in first.config.update}["group_size"] == "4"
    histories = (record.history.item for record in records if record.HasField("history"))
    logged = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in items} for items in histories]
    assert {row["step"]: row.get("reward") for row in logged} == {row["step"]: row.get("reward") for row in rows}


def test_a_callback_that_fails_and_changes_its_row_costs_nothing(recipe, tmp_path, caplog):
    seen = []

    def careless(row):
        seen.append(dict(row))
        row.clear()
        raise OSError("the dashboard is down")

    (tmp_path / "tensorboard").touch()  # in the way of its folder
    run = agentrl.train(recipe, tmp_path, on_metrics=careless, tensorboard=True)
    assert seen == run.metrics and len(seen) == 3 and (run.model / "config.json").exists()
    assert caplog.text.count("the dashboard is down") == caplog.text.count("tensorboard failed") == 1


def test_a_callback_that_hangs_holds_up_no_step(recipe, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(sinks, "CLOSE_SECONDS", 0.01)
    released = threading.Event()
    run = agentrl.train(recipe, tmp_path, on_metrics=lambda row: released.wait())
    released.set()
    assert len(run.metrics) == 3 and "on_metrics did not get the last rows" in caplog.text


def test_a_missing_library_is_found_before_the_run(recipe, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ConfigError, match=r"run: pip install 'wandb>="):
        agentrl.train(recipe, tmp_path / "run", wandb=True)
    assert not (tmp_path / "run").exists()


def test_a_run_as_dataframes_and_as_html(recipe, tmp_path):
    steps = []

    async def note(row):
        steps.append(row["step"])

    run = agentrl.train(recipe, tmp_path / "<img>", on_metrics=note)
    metrics = agentrl.dataframe(run, "metrics")
    assert list(metrics["step"]) == steps == [0, 1, 2] and agentrl.Run.load(run.folder) == run
    by_step = agentrl.dataframe(str(run.folder)).groupby("step")["reward"].mean()
    assert list(by_step) == pytest.approx(list(metrics["reward"][1:]))
    assert list(agentrl.dataframe(run, "completions")["step"]) == [0] * 4 + [2] * 4
    assert "<svg" in run._repr_html_() and "<img>" not in run._repr_html_() and "&lt;img&gt;" in run._repr_html_()
    with pytest.raises(ConfigError, match="not a run folder"):
        agentrl.dataframe(tmp_path)
    with pytest.raises(ConfigError, match="table must be one of"):
        agentrl.dataframe(run, "steps")


def test_a_trajectory_shows_its_tokens_as_text_but_carries_no_tokenizer_along(recipe):
    episode, *_ = agentrl.rollout(recipe, group_size=1)
    assert "&lt;bot&gt;" in episode._repr_html_()
    assert len(pickle.dumps(episode)) < 1000 and copy.deepcopy(episode) == episode
