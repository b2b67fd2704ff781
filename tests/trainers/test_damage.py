"""Damage to a run folder ends in the uninterrupted run's weights, or in a message that names the file."""

import asyncio
import json
import random
import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

import agentrl
from agentrl import AgentRLError, ConfigError
from agentrl.models.policy import Policy
from agentrl.runs.checksums import write_record
from agentrl.store import read_episodes
from agentrl.trainers.backend import Needs
from agentrl.trainers.torch.backend import TorchBackend
from tests.released import recipes as released
from tests.released.test_released import STORED, runs  # noqa: F401 (a fixture)
from tests.trainers.test_resume import crash, during_step

STEPS = 8
MODELS = STORED / "models"
RECIPE = released.recipe("grpo", MODELS).override(steps=STEPS, kl_coef=0.05, kl_target=0.01, replay_steps=1)


def flip(file, rng):
    data = bytearray(file.read_bytes())
    data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    file.write_bytes(data)


def zero(file, rng):
    data = bytearray(file.read_bytes())
    start = rng.randrange(len(data))
    end = min(len(data), start + rng.choice([16, 512, 16384]))
    data[start:end] = bytes(end - start)
    file.write_bytes(data)


def truncate(file, rng):
    data = file.read_bytes()
    file.write_bytes(data[: rng.randrange(len(data))])


def delete(file, rng):
    file.unlink()


DAMAGES = [flip, zero, truncate, delete]


def replace_in(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new, 1))


def assert_same_weights(model, expected):
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (model, expected)))


def checkpoints(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def contents(folder):
    files = [folder / "metrics.jsonl", *folder.glob("model/*"), *folder.glob("checkpoints/*/*")]
    return {file: file.read_bytes() for file in files}


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    return agentrl.train(RECIPE, tmp_path_factory.mktemp("straight"))


@pytest.fixture(scope="module")
def crashed_once(tmp_path_factory):
    """It finished at step 4, went on, and crashed in step 8. Steps 4 and 6 have checkpoints."""
    folder = tmp_path_factory.mktemp("crashed")
    agentrl.train(RECIPE, folder, steps=4)
    with during_step(4, crash), pytest.raises(MemoryError):
        agentrl.train(RECIPE, folder)
    return folder


@pytest.fixture
def crashed(crashed_once, tmp_path):
    return shutil.copytree(crashed_once, tmp_path / "run")


@pytest.fixture
def finished(straight, tmp_path):
    return shutil.copytree(straight.folder, tmp_path / "run")


@pytest.fixture
def sampled(monkeypatch):
    """Counts the episodes that are started, held-out ones included."""
    started, real = Counter(), agentrl.AgentLoopWorker.run_episode

    def run_episode(self, job, *arguments):
        started[job.group.partition("-")[0]] += 1
        return real(self, job, *arguments)

    monkeypatch.setattr(agentrl.AgentLoopWorker, "run_episode", run_episode)
    return started


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(each, marks=pytest.mark.slow) for each in range(12, 200))])
def test_any_single_damage(crashed, straight, seed, caplog, record_property):
    rng = random.Random(seed)
    parts = [*crashed.glob("[!.]*"), *crashed.glob("checkpoints/*"), *crashed.glob("store/*.log")]
    part = rng.choice(sorted(parts))
    file = rng.choice(sorted(each for each in (part, *part.rglob("*")) if each.is_file() and each.stat().st_size))
    DAMAGES[seed % 4](file, rng)
    record_property("file", str(file.relative_to(crashed)))
    try:
        run = agentrl.train(RECIPE, crashed)
    except AgentRLError as error:
        assert file.name in str(error)
        record_property("outcome", "refused")
        return
    is_named = file.name in caplog.text
    if "may not repeat those steps exactly" in caplog.text:
        # The live log has the only copy of the episodes that replay draws on.
        assert is_named and file.name.startswith("live-")
        record_property("outcome", "episodes lost, and reported")
    else:
        assert_same_weights(run.model, straight.model)
        record_property("outcome", "same weights, reported" if is_named else "same weights")


@pytest.mark.parametrize("name", ["backend.safetensors", "progress.json"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(crashed, straight, name, damage, sampled, caplog):
    file = crashed / "checkpoints/step-6" / name
    damage(file, random.Random(0))
    run = agentrl.train(RECIPE, crashed)
    assert str(file) in caplog.text
    assert_same_weights(run.model, straight.model)
    assert sampled["train"] == 0
    assert [row["step"] for row in run.metrics] == list(range(STEPS + 1))
    assert Counter(each.tags["step"] for each in read_episodes(crashed / "store")) == dict.fromkeys(range(1, 9), 4)


def test_the_good_checkpoint_outlives_the_damaged_one(crashed):
    flip(crashed / "checkpoints/step-6/backend.safetensors", random.Random(0))
    agentrl.train(RECIPE, crashed, steps=5)
    assert checkpoints(crashed) == ["step-4", "step-5"]


@pytest.mark.parametrize("flags", [{}, pytest.param({"shards": 2}, marks=pytest.mark.slow)])
def test_pictures_come_back_with_their_episodes(tmp_path, sampled, flags):
    recipe = released.recipe("images", MODELS).override(checkpoint_every=1, **flags)
    model = shutil.copytree(agentrl.train(recipe, tmp_path / "run").model, tmp_path / "expected")
    shutil.rmtree(tmp_path / "run/checkpoints/step-2")
    sampled.clear()
    assert_same_weights(agentrl.train(recipe, tmp_path / "run").model, model)
    assert not sampled


def test_episodes_that_cannot_come_back_are_reported_and_sampled_again(finished, straight, sampled, caplog):
    shutil.rmtree(finished / "checkpoints/step-8")
    sorted(finished.glob("store/archive-*.log"))[-1].unlink()
    agentrl.train(RECIPE, finished)
    assert "has lost 8 episodes of steps 6 to 7" in caplog.text
    assert sampled["train"] == 4


@pytest.mark.parametrize("steps", [2, 4])
async def test_a_server_trains_the_sessions_of_a_removed_checkpoint_again(tmp_path, steps):
    recipe = released.recipe("serve", MODELS).override(steps=steps, checkpoint_every=2)
    async with agentrl.serving(recipe, tmp_path / "run", train=True, port=0) as server:
        for number in range(2 * steps):
            await released.play(server.url, str(number // 2), number % 2)
        await asyncio.wait_for(server.training, 60)
    expected = (tmp_path / "run/model").rename(tmp_path / "expected")
    shutil.rmtree(tmp_path / f"run/checkpoints/step-{steps}")
    async with agentrl.serving(recipe, tmp_path / "run", train=True, port=0) as server:
        await asyncio.wait_for(server.training, 60)
    assert_same_weights(tmp_path / "run/model", expected)


class NotingBackend(TorchBackend):
    def save(self, folder):
        super().save(folder)
        (folder / "own").mkdir()
        (folder / "own/notes.txt").write_text("all is well")


def noting_backend(model, settings):
    return NotingBackend.of(Policy.load(model, torch.device("cpu")), settings, Needs(reference=settings.kl_coef > 0))


def test_the_files_of_a_users_backend_are_checked_too(tmp_path, caplog):
    agentrl.train(RECIPE, tmp_path, steps=3, backend=noting_backend)
    notes = tmp_path / "checkpoints/step-3/own/notes.txt"
    replace_in(notes, "well", "wall")
    agentrl.train(RECIPE, tmp_path, steps=3, backend=noting_backend)
    assert f"{notes} is damaged" in caplog.text
    assert notes.read_text() == "all is well"


@pytest.mark.parametrize(
    ("old", "new"),
    [('"cursor"', '"curser"'), ('"cursor": 12', '"cursor": 13'), ('"checksum"', '"checksun"'), ('t": 2', 't": 1')],
)
def test_a_progress_file_that_is_still_json_is_noticed(crashed, straight, old, new, caplog):
    replace_in(crashed / "checkpoints/step-6/progress.json", old, new)
    assert_same_weights(agentrl.train(RECIPE, crashed).model, straight.model)
    assert "step-6/progress.json is damaged" in caplog.text


def test_a_checkpoint_of_a_later_version_is_not_taken_for_damage(finished):
    write_record(finished / "checkpoints/step-8/progress.json", {"format": 3})
    with pytest.raises(ConfigError, match=r"has format 3.*upgrade"):
        agentrl.train(RECIPE, finished)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("backend.safetensors", lambda file: truncate(file, random.Random(0))),
        ("backend.safetensors", lambda file: file.unlink()),
        ("progress.json", lambda file: replace_in(file, '"cursor"', '"curser"')),
    ],
)
def test_a_released_checkpoint_without_checksums_falls_back_too(runs, name, damage, caplog):  # noqa: F811
    damage(runs / "grpo/checkpoints/step-3" / name)
    run = agentrl.train(released.recipe("grpo", runs / "models"), runs / "grpo")
    assert "checkpoints/step-3" in caplog.text
    assert_same_weights(run.model, STORED / "grpo/model")


def test_a_damaged_name_in_a_released_checkpoint_gets_a_message(runs):  # noqa: F811
    file = runs / "grpo/checkpoints/step-3/backend.safetensors"
    file.write_bytes(file.read_bytes().replace(b"exp_avg/", b"exp_avf/", 1))
    with pytest.raises(ConfigError, match=r"step-3/backend\.safetensors is damaged"):
        agentrl.train(released.recipe("grpo", runs / "models"), runs / "grpo", steps=4)


@pytest.mark.parametrize(
    ("removed", "steps", "message"),
    [
        (["checkpoints"], 2, "holds a finished model, but .*checkpoints has no checkpoint"),
        (["checkpoints"], 9, "holds a finished model"),
        (["checkpoints/step-8"], 7, "model has trained 8 steps already"),
        (["checkpoints", "model"], 8, "No whole checkpoint is left"),
    ],
)
def test_trained_work_is_not_overwritten(finished, removed, steps, message):
    for name in removed:
        shutil.rmtree(finished / name)
    before = contents(finished)
    with pytest.raises(ConfigError, match=message):
        agentrl.train(RECIPE, finished, steps=steps)
    assert contents(finished) == before


def test_other_names_among_the_checkpoints_are_left_alone(crashed, straight):
    for name in ("step-6.bak", "step-best", "step-007"):
        shutil.copytree(crashed / "checkpoints/step-4", crashed / "checkpoints" / name)
    assert_same_weights(agentrl.train(RECIPE, crashed).model, straight.model)
    assert checkpoints(crashed) == ["step-007", "step-6", "step-6.bak", "step-8", "step-best"]


@pytest.mark.parametrize(
    ("table", "old", "new", "lost"),
    [
        ("metrics", '"step": 2', '"stap": 2', 1),
        ("metrics", '"kl_coef": 0', '"kl_coef": 8', 0),
        ("completions", "2,", "3,", 0),
    ],
)
def test_a_damaged_row_costs_only_itself(finished, straight, table, old, new, lost, caplog):
    replace_in(finished / f"{table}.jsonl", old, new)
    agentrl.train(RECIPE, finished)
    assert f"{table}.jsonl is damaged" in caplog.text
    assert len(agentrl.dataframe(finished, table)) == len(agentrl.dataframe(straight, table)) - lost


@pytest.mark.parametrize("name", ["metrics.jsonl", "completions.jsonl"])
@pytest.mark.parametrize("damage", [truncate, delete])
def test_lost_rows_are_reported(finished, name, damage, caplog):
    damage(finished / name, random.Random(0))
    agentrl.train(RECIPE, finished)
    assert f"{name} has lost rows" in caplog.text


def test_a_changed_row_does_not_steer_training(crashed, straight):
    rows = [row | {"kl_coef": 8.0} for row in agentrl.Run.load(crashed).metrics]
    (crashed / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert_same_weights(agentrl.train(RECIPE, crashed).model, straight.model)


@pytest.mark.parametrize("damage", [lambda file: replace_in(file, '"seed"', '"seem"'), lambda file: file.unlink()])
def test_run_json_is_repaired_as_the_message_says(crashed, straight, damage):
    damage(crashed / "run.json")
    with pytest.raises(ConfigError, match=r"run\.json.*To repair the run, copy") as raised:
        agentrl.train(RECIPE, crashed)
    shutil.copyfile(*str(raised.value).rpartition(", copy ")[2].split(" to "))
    assert_same_weights(agentrl.train(RECIPE, crashed).model, straight.model)


def test_a_damaged_model_is_not_handed_out_and_is_written_again(finished, straight):
    flip(finished / "model/model.safetensors", random.Random(0))
    with pytest.raises(ConfigError, match=r"model/model\.safetensors is damaged"):
        _ = agentrl.Run.load(finished).model
    assert_same_weights(agentrl.train(RECIPE, finished).model, straight.model)


@pytest.mark.parametrize("name", ["model.safetensors", "best.json"])
@pytest.mark.parametrize("damage", [flip, delete])
def test_a_damaged_best_model_is_set_aside(finished, name, damage, caplog):
    damage(finished / "best" / name, random.Random(0))
    agentrl.train(RECIPE, finished, steps=9)
    assert f"best/{name}" in caplog.text
    assert json.loads((finished / "best/best.json").read_text())["step"] == 9
    assert len(list(finished.glob("best.damaged-*"))) == 1


def test_a_deleted_store_is_named(tmp_path, caplog):
    recipe = RECIPE.override(replay_steps=0)
    agentrl.train(recipe, tmp_path, steps=1)
    agentrl.train(recipe, tmp_path, steps=2)
    assert "is missing" not in caplog.text
    shutil.rmtree(tmp_path / "store")
    assert agentrl.train(recipe, tmp_path, steps=3).metrics[-1]["step"] == 3
    assert f"{tmp_path / 'store'} is missing" in caplog.text
