"""Tasks that give no signal are drawn less often."""

import asyncio
import itertools
import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

import agentrl
from agentrl import Sampling
from agentrl.rollouts.group import Group
from agentrl.rollouts.schedule import Plan
from agentrl.rollouts.task_feed import MOST_PASSED, Overtaking, TaskFeed
from agentrl.rollouts.task_rests import TaskRests
from agentrl.store import read_episodes
from agentrl.tasks import TaskSet
from tests.commands.toy import save_model, toy_recipe

REWARDS = {"always": [1, 1], "never": [0, 0], "mixed": [0, 1], "down": [1, None]}


def group_of(rewards):
    return Group(episodes={str(at): {"reward": reward, "counters": {}} for at, reward in enumerate(rewards)})


class Runner:
    def __init__(self):
        self.played = {}

    async def run_group(self, job):
        assert job.group not in self.played
        self.played[job.group] = job.task["prompt"]
        for _ in range(job.sampling.seed % 9):
            await asyncio.sleep(0)
        return group_of(REWARDS.get(job.task["prompt"], [1, 1]))


def feed_of(tasks, runner, rests, stored=None, **options):
    plan = Plan(name="train", tasks=TaskSet.load(tasks), size=2, sampling=Sampling(seed=0), episodes_at_once=1)
    return TaskFeed(plan, runner, stored or {}, rests=rests, **options)


@pytest.mark.parametrize("lag", [0, 2])
@pytest.mark.parametrize("kind", [list, iter])
async def test_settled_tasks_rest_but_always_come_back(kind, lag):
    runner = Runner()
    overtaking = Overtaking(max_staleness=99, groups_per_step=1, version=lambda: 0) if lag else None
    feed = feed_of(kind([{"prompt": name} for name in REWARDS]), runner, TaskRests(7, {}), overtaking=overtaking)
    feed.open(lag)
    for _ in range(200):
        feed.open(1)
        await feed.take(1)
    await feed.aclose()
    counts = Counter(runner.played.values())
    assert abs(counts["down"] - counts["mixed"]) <= 1
    draws_between_rests = 2 if lag else 1  # under a lag, its next turn may come before its group is taken
    for name in ("always", "never"):
        assert counts[name] <= 3 + draws_between_rests * counts["mixed"] / 8
        epochs = [int(group.split("-")[1]) // 4 for group, task in runner.played.items() if task == name]
        assert max(b - a for a, b in itertools.pairwise([*epochs, feed.cursor // 4])) <= 9


def test_one_group_with_signal_ends_the_rest():
    rests = TaskRests(7, {})
    for rewards in ([1, 1], [1, 1], [0, 1]):
        rests.see("task", group_of(rewards))
    assert not rests.sits_out("task")
    assert rests.counts == {}


async def test_passing_is_bounded_and_spares_a_group_that_was_begun():
    tasks = [{"prompt": "always"}]
    name = f"0/{TaskSet.load(tasks).draw(0).id}"
    finished = {"stored": {"train-5/0": {"group": "train-5", "version": 0}}}
    for begun, position in [({}, MOST_PASSED), (finished, 5), ({"logged": {"train-7": 0}}, 7)]:
        feed = feed_of(tasks, Runner(), TaskRests(10**9, {name: (10**9, 10**9)}), **begun)
        feed.open(1)
        await feed.take(1)
        assert feed.cursor == position + 1


def only_for_a(trajectory, task):
    return trajectory.segments[0].ids[-1] if task["prompt"] == "a" else 1.0


def test_a_resumed_run_draws_the_same_tasks_and_reaches_the_same_weights(tmp_path):
    given = {"tasks": [{"prompt": word} for word in "abc"], "eval_tasks": None, "reward": only_for_a}
    sizes = {"steps": 6, "groups_per_step": 2, "group_size": 4, "checkpoint_every": 1, "max_task_rest": 3}
    recipe = toy_recipe(save_model(tmp_path / "toy"), **given, **sizes)
    whole = agentrl.train(recipe, tmp_path / "whole")
    agentrl.train(recipe, tmp_path / "parts", steps=4)
    shutil.rmtree(tmp_path / "parts" / "checkpoints" / "step-4")  # so that stored groups are met again too
    parts = agentrl.train(recipe, tmp_path / "parts")
    drawn, again = ({e.key: e.task["prompt"] for e in read_episodes(run.folder / "store")} for run in (whole, parts))
    assert drawn == again
    assert Counter(drawn.values())["a"] > len(drawn) / 3
    assert whole.metrics[-1]["settled_tasks"] == 2
    torch.testing.assert_close(*(load_file(run.model / "model.safetensors") for run in (whole, parts)), rtol=0, atol=0)
    with pytest.raises(agentrl.ConfigError, match="group_size must be at least 2"):
        agentrl.train(recipe, tmp_path / "single", algorithm="ppo", group_size=1)
