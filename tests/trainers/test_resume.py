"""Stopping, crashing and resuming, in one process."""

import asyncio
import contextlib
import json
import os
import resource
import shutil
import subprocess
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

import agentrl
from agentrl import AgentRLError, ConfigError, Recipe
from agentrl.commands.inputs import plan
from agentrl.identity.run_identity import identity
from agentrl.runs.folder import RunFolder
from agentrl.runs.state import TrainerState
from agentrl.store import read_episodes
from agentrl.trainers import loop

STEPS = 6


class Agent:
    """Counts how often each episode ran to its end."""

    def __init__(self):
        self.ended = Counter()

    async def __call__(self, session, task):
        reply = await session.chat([{"role": "user", "content": task["prompt"]}])
        self.ended[session.sampling.seed] += 1
        return float(len(reply["content"]))


@pytest.fixture(scope="module")
def recipe(tiny_model):
    """Three tasks, two in a step: epochs end both within a step and between two."""
    tasks = [{"prompt": f"Task {number}."} for number in range(3)]
    sizes = {"steps": STEPS, "groups_per_step": 2, "group_size": 2, "max_new_tokens": 3, "checkpoint_every": 2}
    return Recipe(model=tiny_model, agent=Agent(), tasks=tasks, learning_rate=1e-2, dtype="float32", **sizes)


@pytest.fixture(scope="module")
def straight(recipe, tmp_path_factory):
    return agentrl.train(recipe, tmp_path_factory.mktemp("straight"))


def trained(folder):
    episodes = sorted(read_episodes(folder / "store"), key=lambda episode: episode.key)
    return [(each.key, each.task["prompt"], each.exported()["step"]) for each in episodes if each.tags.get("step")]


def assert_same_run(run, straight, same_weights=True):
    assert [row["step"] for row in run.metrics] == list(range(1, STEPS + 1))
    assert trained(run.folder) == trained(straight.folder)
    assert len(trained(run.folder)) == STEPS * 4
    if same_weights:
        assert [row["reward"] for row in run.metrics] == [row["reward"] for row in straight.metrics]
        torch.testing.assert_close(*(load_file(each.model / "model.safetensors") for each in (run, straight)))


@contextlib.contextmanager
def during_step(number, action):
    real, calls = loop.update, iter(range(1, STEPS + 1))

    async def run(*arguments):
        await real(*arguments)
        if next(calls) == number:
            action()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "update", run)
        yield


def crash():
    raise MemoryError


def test_continuing_after_every_step_gives_the_same_model(recipe, straight, tmp_path):
    """Equal weights need the optimizer, the task order, the seeds and the engine's weights to be restored."""
    for steps in range(1, STEPS + 1):
        run = agentrl.train(recipe, tmp_path, steps=steps)
    assert_same_run(run, straight)
    assert max(row["logprob_gap"] for row in run.metrics) < 1e-4
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-5", "step-6"]


@pytest.mark.parametrize(("max_lag", "step"), [(0, 1), (0, 4), (2, 2), (2, 4)])
def test_a_crash_after_a_checkpoint_repeats_steps_but_no_episode(recipe, straight, tmp_path, max_lag, step):
    recipe = recipe.override(agent=Agent(), max_lag=max_lag, max_staleness=max_lag or None)
    with during_step(step, crash), pytest.raises(MemoryError):
        agentrl.train(recipe, tmp_path)
    stored = len(list(read_episodes(tmp_path / "store")))
    recipe.agent.ended.clear()
    run = agentrl.train(recipe, tmp_path)

    assert_same_run(run, straight, same_weights=not max_lag)
    assert recipe.agent.ended.total() == STEPS * 4 - stored
    assert stored >= step * 4
    assert max(row["lag"] for row in run.metrics) <= max_lag


async def test_cancelling_finishes_the_step_and_saves_it(recipe, straight, tmp_path):
    with during_step(3, lambda: running.cancel()), pytest.raises(asyncio.CancelledError):
        await (running := asyncio.create_task(agentrl.atrain(recipe, tmp_path)))
    assert (tmp_path / "checkpoints" / "step-3").is_dir()
    assert_same_run(await agentrl.atrain(recipe, tmp_path), straight)


def test_a_crash_while_saving_leaves_the_previous_checkpoint_whole(tmp_path):
    folder = RunFolder(tmp_path / "run", {})
    folder.path.mkdir()
    folder.save_checkpoint(
        TrainerState(step=1, metrics={"step": 1}), lambda draft: (draft / "state").write_text("one"), keep=1
    )

    def save(draft):
        (draft / "state").write_text("tw")
        shutil.copytree(folder.path, tmp_path / "as-a-kill-leaves-it")

    folder.save_checkpoint(TrainerState(step=2), save, keep=1)
    crashed = RunFolder(tmp_path / "as-a-kill-leaves-it", {})
    assert (crashed.state().step, (crashed.checkpoint(1) / "state").read_text()) == (1, "one")
    crashed.save_checkpoint(TrainerState(step=2), lambda draft: (draft / "state").write_text("two"), keep=1)
    assert [path.name for path in (crashed.path / "checkpoints").iterdir()] == ["step-2"]


@pytest.mark.parametrize(("room", "fills"), [(2**20, "checkpoints/step-4"), (0, "store")])
def test_a_file_that_cannot_grow_stops_the_run_and_spoils_nothing(recipe, straight, tmp_path, room, fills):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with (
            during_step(3, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))),
            pytest.raises(AgentRLError, match=f"cannot write.*{fills}.*too large"),
        ):
            agentrl.train(recipe, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same_run(agentrl.train(recipe, tmp_path), straight)


@pytest.mark.slow
def test_a_full_disk_stops_the_run_and_spoils_nothing(recipe, straight, tmp_path):
    if os.geteuid() or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=48m", "tmpfs", tmp_path]).returncode:
        pytest.skip("needs the right to mount")

    def fill():
        with contextlib.suppress(OSError):
            (tmp_path / "ballast").write_bytes(bytes(48 * 2**20))

    try:
        with during_step(3, fill), pytest.raises(AgentRLError, match="No space left"):
            agentrl.train(recipe, tmp_path / "run")
        (tmp_path / "ballast").unlink()
        assert_same_run(agentrl.train(recipe, tmp_path / "run"), straight)
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_live_folder_is_refused(recipe, straight):
    held = json.loads((straight.folder / "run.json").read_text())["recipe"]
    with RunFolder.claim(straight.folder, held), pytest.raises(ConfigError, match="another run is using"):
        agentrl.train(recipe, straight.folder)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"learning_rate": 0.5}, "learning_rate was 0.01 and is now 0.5"),
        ({"tasks": [{"prompt": "Another."}]}, "its tasks changed"),
        ({"reward": lambda trajectory, task: 1.0}, "its reward changed"),
        ({"steps": 2}, "has trained 6 steps already"),
    ],
)
def test_a_changed_recipe_is_refused(recipe, straight, change, reason):
    before = (straight.folder / "metrics.jsonl").read_bytes()
    with pytest.raises(ConfigError, match=reason):
        agentrl.train(recipe, straight.folder, **change)
    assert (straight.folder / "metrics.jsonl").read_bytes() == before


SCRIPT = """
from agentrl import AgentLoop, Recipe, tool

def rounded(value):
    return round(value, 2)

@tool(timeout=5, concurrency=4)
def halve(value: float) -> float:
    "Halve a number."
    return rounded(value / 2)  # exactly

agent = AgentLoop(tools=[halve], max_turns=3)
recipe = Recipe(model="any", tasks=[{"prompt": "Hi."}], agent=agent, reward=lambda trajectory, task: 0.25, steps=7)
"""


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("value / 2", "value / 3", ["agent"]),
        ("value, 2", "value, 1", ["agent"]),
        ("Halve a", "Split a", ["agent"]),
        ("max_turns=3", "max_turns=4", ["agent"]),
        ("0.25", "0.5", ["reward"]),
        ("# exactly", "\n\n", []),
        ("timeout=5, concurrency=4", "timeout=9, concurrency=2", []),
        ("steps=7", "steps=9, workers=2", []),
    ],
)
def test_which_edits_make_another_recipe(tmp_path, old, new, changed):
    found = []
    for name, text in (("before.py", SCRIPT), ("after.py", SCRIPT.replace(old, new))):
        (tmp_path / name).write_text(text)
        loaded = Recipe.load(tmp_path / name)
        found.append(identity("train", loaded, plan(loaded, "train", loaded.tasks).tasks))
    assert [name for name in found[0] if found[0][name] != found[1][name]] == changed
