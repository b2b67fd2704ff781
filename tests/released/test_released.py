"""Run folders that a release wrote open whole and train on. Only what the manual names is used here."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import httpx
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import agentrl
from agentrl.store import export_episodes
from tests.released.recipes import play, recipe

STORED = Path(__file__).parent / "0.1.0"
EPISODES_BY_STEP = {
    "grpo": {1: 4, 2: 4, 3: 4},
    "killed": {1: 4, 2: 4, 3: 4},
    "lora": {1: 4, 2: 4},
    "ppo": {1: 4, 2: 4},
    "ranks": {1: 4, 2: 4},
    "images": {1: 4, 2: 4},
    "rollout": {None: 8},
    "serve": {1: 2, 2: 2, None: 1},
}


@pytest.fixture
def runs(tmp_path):
    """A copy of the stored runs, as if they had been trained here."""
    folder = shutil.copytree(STORED, tmp_path.resolve() / "runs")
    for file in folder.glob("*/run.json"):
        file.write_text(file.read_text().replace("{models}", str(folder / "models")))
    return folder


def exported(folder):
    file = folder.with_suffix(".jsonl")
    export_episodes(folder / "store", file)
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    file.unlink()
    return {row["id"]: row for row in rows}


def episodes_by_step(folder):
    return Counter(row["step"] for row in exported(folder).values())


def weights(model):
    [file] = model.glob("*.safetensors")
    return load_file(file)


@pytest.mark.parametrize("name", EPISODES_BY_STEP)
def test_the_metrics_and_every_episode_are_read(runs, name):
    expected = EPISODES_BY_STEP[name]
    assert episodes_by_step(runs / name) == expected
    for row in exported(runs / name).values():
        assert row["messages"][-1]["role"] == "assistant"
        assert row["reward"] is not None
        assert any(row["segments"][0]["mask"])
    trained = [row["step"] for row in agentrl.Run.load(runs / name).metrics if "reward" in row]
    assert trained == [step for step in expected if step]


def test_held_out_episodes_and_pictures_are_read(runs):
    assert list(agentrl.dataframe(runs / "grpo", "completions")["step"]) == [0, 0, 2, 2, 3, 3]
    for row in exported(runs / "images").values():
        assert "data:image/png;base64," in json.dumps(row["messages"])


def test_the_viewer_lists_every_episode(runs):
    command = [sys.executable, "-m", "agentrl", "view", runs, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as viewer:
        try:
            url = re.search(r"http://[\d.:]+", viewer.stdout.readline())[0]
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
                assert http.get("/curves").status_code == 200
                for name in EPISODES_BY_STEP:
                    keys = sorted(exported(runs / name))
                    listed = re.findall(r"data-row>([^<]+)<", http.get("/episodes", params={"run": name}).text)
                    assert sorted(listed) == keys
                    assert http.get("/episode", params={"run": name, "id": keys[0]}).status_code == 200
        finally:
            viewer.terminate()


@pytest.mark.parametrize("name", ["grpo", "lora", "ppo", "ranks", "images"])
def test_the_model_loads(runs, name):
    folder = agentrl.Run.load(runs / name).model
    if name == "lora":
        base = transformers.AutoModelForCausalLM.from_pretrained(runs / "models/text")
        model = peft.PeftModel.from_pretrained(base, folder)
    elif name == "images":
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = transformers.AutoTokenizer.from_pretrained(folder)("a b", return_tensors="pt")["input_ids"]
    assert model(input_ids=ids).logits.isfinite().all()


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("grpo", {}),
        ("lora", {}),
        ("ppo", {}),
        ("images", {}),
        ("ranks", {"ranks": 0}),
        pytest.param("ranks", {}, marks=pytest.mark.slow),
    ],
)
def test_a_finished_run_trains_on(runs, name, flags):
    same = recipe(name, runs / "models").override(**flags)
    before = agentrl.Run.load(runs / name)
    trained = weights(before.model)

    # With no step left to train, the model is exported from the checkpoint.
    shutil.rmtree(before.model)
    torch.testing.assert_close(weights(agentrl.train(same, before.folder).model), trained, rtol=0, atol=0)

    after = agentrl.train(same, before.folder, steps=same.steps + 1)
    assert after.metrics[:-1] == before.metrics
    assert after.metrics[-1]["grad_norm"] > 0
    assert after.metrics[-1]["logprob_gap"] < 1e-4
    assert episodes_by_step(after.folder) == EPISODES_BY_STEP[name] | {same.steps + 1: 4}


def test_a_killed_run_ends_in_the_weights_that_the_release_reached(runs):
    before = exported(runs / "killed")
    run = agentrl.train(recipe("killed", runs / "models"), runs / "killed")
    torch.testing.assert_close(weights(run.model), weights(runs / "grpo/model"))
    assert [row["step"] for row in run.metrics] == [0, 1, 2, 3]
    assert exported(run.folder) == before


def test_a_rollout_gives_its_stored_episodes(runs):
    before = exported(runs / "rollout")
    trajectories = agentrl.rollout(recipe("rollout", runs / "models"), runs / "rollout")
    assert [each.segments[0].ids for each in trajectories] == [before[k]["segments"][0]["ids"] for k in sorted(before)]
    assert exported(runs / "rollout") == before


async def test_a_server_trains_on_the_session_that_was_waiting(runs):
    async with agentrl.serving(recipe("serve", runs / "models"), runs / "serve", train=True, port=0, steps=3) as server:
        await play(server.url, "c", 1)
        await asyncio.wait_for(server.training, 60)
    assert episodes_by_step(runs / "serve") == {1: 2, 2: 2, 3: 2}


def test_no_stored_file_holds_an_absolute_path():
    for file in filter(Path.is_file, STORED.rglob("*")):
        assert not re.search(rb"[\"' ]/\w+/\w+", file.read_bytes()), file
