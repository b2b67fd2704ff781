"""Whole runs with branches and turn credit."""

import os
import signal

import pytest
import torch
from safetensors.torch import load_file

import agentrl
from agentrl import ConfigError
from agentrl.commands.serve import serve
from agentrl.store import read_episodes
from tests.commands.toy import toy_recipe

BRANCHING = {"turn_credit": True, "branches": 2, "group_size": 4, "groups_per_step": 2, "steps": 2, "eval_tasks": None}


async def four_turns(session, task):
    messages = []
    for _ in range(4):
        messages.append({"role": "user", "content": task["prompt"]})
        messages.append(await session.chat(messages))
    return float(sum(len(message["content"]) for message in messages))


def test_a_run_trains_what_it_sampled_and_exports_each_branchs_parent(toy, tmp_path):
    run = agentrl.train(toy_recipe(toy, agent=four_turns, reward=None, **BRANCHING), tmp_path)
    episodes = list(read_episodes(run.folder / "store"))
    turns = [turn for episode in episodes for turn in episode.trajectory.turns]
    for name, shared in (("sampled_tokens", False), ("shared_tokens", True)):
        assert sum(row[name] for row in run.metrics) == sum(t.end - t.start for t in turns if t.shared == shared) > 0
    assert sum("parent" in episode.exported() for episode in episodes) == 8
    assert all(row["grad_norm"] > 0 and row["logprob_gap"] < 1e-4 for row in run.metrics)


@pytest.mark.slow
def test_a_worker_that_is_killed_within_a_branch_leaves_the_same_run(toy, tmp_path):
    pytest.importorskip("ray")
    driver, has_died = os.getpid(), tmp_path / "died"

    async def agent(session, task):
        messages = []
        for turn in range(4):
            messages.append({"role": "user", "content": task["prompt"]})
            messages.append(await session.chat(messages))
            if turn == 3 and session.log.shared and os.getpid() != driver and not has_died.exists():
                has_died.touch()
                os.kill(os.getpid(), signal.SIGKILL)
        return float(sum(len(message["content"]) for message in messages))

    recipe = toy_recipe(toy, agent=agent, reward=None, **BRANCHING, learning_rate=1e-3)
    runs = [agentrl.train(recipe, tmp_path / "killed", workers=1), agentrl.train(recipe, tmp_path / "straight")]
    killed, straight = (
        {e.key: (e.trajectory.messages, e.tags.get("parent")) for e in read_episodes(run.folder / "store")}
        for run in runs
    )
    assert has_died.exists() and killed == straight
    torch.testing.assert_close(*(load_file(run.model / "model.safetensors") for run in runs))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"branches": 2}, "without turn_credit"),
        ({"turn_credit": True, "branches": 8}, "fewer than group_size"),
        ({"turn_credit": True, "share_results": True}, "without branches"),
        ({"turn_credit": True, "algorithm": "gspo"}, "no effect in gspo"),
        ({"turn_credit": True, "branches": 2, "algorithm": "ppo"}, "no effect in ppo"),
    ],
)
def test_settings_that_cannot_work_are_refused(toy, tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        agentrl.train(toy_recipe(toy), tmp_path, **settings)


def test_a_server_refuses_branches(toy, tmp_path):
    with pytest.raises(ConfigError, match="takes no branches"):
        serve(toy_recipe(toy, **BRANCHING), tmp_path, train=True, port=0)
