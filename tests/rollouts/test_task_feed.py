"""Quick groups overtake slow ones, within a bound, and each task is trained once."""

import asyncio
import random
from collections import Counter

import pytest

import agentrl
from agentrl import Recipe, Sampling
from agentrl.rollouts.group import Group
from agentrl.rollouts.schedule import Plan
from agentrl.rollouts.task_feed import Overtaking, TaskFeed
from agentrl.store import read_episodes
from agentrl.tasks import TaskSet

PER_STEP, LAG, STEPS = 2, 2, 30
PLAN = Plan(name="train", tasks=TaskSet.load([{"prompt": "?"}]), size=1, sampling=Sampling(), episodes_at_once=1)
DONE = {"reward": 1.0, "outcome": "finished", "stop_reason": "done", "counters": {}}


class Runner:
    """A group takes so many turns of the event loop, and some have no reward. It keeps its age across a restart."""

    def __init__(self, seed):
        self.seed = seed
        self.version = 0
        self.began = {}

    async def run_group(self, job):
        position = int(job.group.rpartition("-")[2])
        self.began.setdefault(position, self.version)
        draws = random.Random(f"{self.seed} {position}")
        if draws.random() < 0.1:
            return Group(skipped="no such task")
        for _ in range(draws.choice([1, 2, 3, 400])):
            await asyncio.sleep(0)
        return Group(episodes={str(position): DONE})


@pytest.mark.parametrize("seed", range(20))
async def test_across_restarts_each_task_is_taken_once_and_in_time(seed):
    rng = random.Random(seed)
    runner = Runner(seed)
    bound = rng.choice([LAG + 1, 6, 20])
    overtaking = Overtaking(max_staleness=bound, groups_per_step=PER_STEP, version=lambda: runner.version)
    state, taken, skipped = {}, [], 0
    for stop in (*sorted(rng.sample(range(1, STEPS), 3)), STEPS):
        logged = {PLAN.group_name(position): version for position, version in runner.began.items()}
        feed = TaskFeed(PLAN, runner, {}, overtaking=overtaking, logged=logged, **state)
        feed.open(min(LAG + 1, STEPS - runner.version) * PER_STEP)
        while runner.version < stop:
            await asyncio.sleep(0)
            groups = await feed.take(PER_STEP)
            positions = [int(key) for group in groups for key in group.episodes]
            assert len(positions) == PER_STEP
            assert all(runner.version - runner.began[position] <= bound for position in positions)
            taken += positions
            skipped += len(groups) - PER_STEP
            runner.version += 1
            feed.open(PER_STEP if runner.version + LAG < STEPS else 0)
        state = {"cursor": feed.cursor, "overtaken": feed.overtaken}
        await feed.aclose()
    assert len(set(taken)) == len(taken) == feed.cursor - skipped and not feed.overtaken
    assert taken != sorted(taken)


class Scripted:
    """By position, a group never ends, cannot start or succeeds."""

    def __init__(self, stuck, failing=()):
        self.stuck, self.failing = stuck, failing

    async def run_group(self, job):
        position = int(job.group.rpartition("-")[2])
        if position in self.stuck:
            await asyncio.Event().wait()
        return Group(skipped="no such task") if position in self.failing else Group(episodes={str(position): DONE})


@pytest.mark.parametrize(("cursor", "failing"), [(0, ()), (1, range(2, 12))], ids=["first", "after failures"])
async def test_a_slow_group_holds_up_neither_the_first_step_nor_one_that_meets_failures(cursor, failing):
    overtaking = Overtaking(max_staleness=99, groups_per_step=2, version=lambda: 0)
    feed = TaskFeed(PLAN, Scripted({cursor}, failing), {}, cursor=cursor, overtaking=overtaking)
    feed.open(16)
    groups = await asyncio.wait_for(feed.take(2), 5)
    assert sum(bool(group.rewards) for group in groups) == 2 and cursor in feed.overtaken
    await feed.aclose()


async def test_while_it_waits_for_the_first_group_it_shows_the_later_ones():
    feed = TaskFeed(PLAN, Scripted({0}), {})
    feed.open(3)
    shown = asyncio.Queue()
    taking = asyncio.create_task(feed.take(3, shown.put_nowait))
    while len(groups := await asyncio.wait_for(shown.get(), 5)) < 2:
        pass
    assert [list(group.episodes) for group in groups] == [["1"], ["2"]]
    taking.cancel()
    await feed.aclose()


def test_a_run_goes_on_without_a_slow_group_and_trains_it_after_resuming(tiny_model, tmp_path):
    async def agent(session, task):
        await session.chat([{"role": "user", "content": task["prompt"]}])
        while task["prompt"] == "1" and not (tmp_path / "resumed").exists():
            await asyncio.sleep(0.05)
        return random.Random(session.sampling.seed).random()

    async def until_step_three(recipe):
        recipe = recipe.override(on_metrics=lambda row: row["step"] == 3 and loop.call_soon_threadsafe(running.cancel))
        loop = asyncio.get_running_loop()
        running = asyncio.create_task(agentrl.atrain(recipe, tmp_path))
        await asyncio.wait([running])

    tasks = ({"prompt": str(number)} for number in range(100))
    sizes = {"groups_per_step": 1, "group_size": 2, "max_new_tokens": 2, "steps": 8}
    recipe = Recipe(model=tiny_model, agent=agent, tasks=tasks, max_lag=1, **sizes)
    asyncio.run(until_step_three(recipe))
    (tmp_path / "resumed").touch()
    agentrl.train(recipe, tmp_path)
    trained = [(each.task["prompt"], each.tags["step"]) for each in read_episodes(tmp_path / "store")]
    assert Counter(prompt for prompt, _ in trained) == dict.fromkeys("01234567", 2)
    assert dict(trained)["1"] > 3
