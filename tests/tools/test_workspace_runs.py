"""Workspaces in a worker's episodes: what rewards see, and when everything ends."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

import agentrl
from agentrl import AgentLoop, ConfigError, Recipe, Reward
from agentrl.recipes import shell
from agentrl.testing import ScriptedEngine
from agentrl.tools import Workspace
from tests.envs.kit import encode
from tests.rollouts.test_outcomes import ASK, job, rewards, worker_for
from tests.tools.workspace_kit import call, marked, sleeper

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
ROOT = Path(__file__).parents[2]


def keepers():
    return [each for each in psutil.Process().children() if "keeper.main" in str(each.cmdline())]


def long_job(size, **task):
    plain = job(size, **task)
    return replace(plain, sampling=replace(plain.sampling, max_new_tokens=100))


async def test_each_reward_sees_its_own_episodes_files_and_none_of_its_processes():
    workspace, background = Workspace(), sleeper()
    replies = [*(call(f"echo {number} >> n; {background} &") for number in (1, 2)), "No command."]

    def by_reading(trajectory, task):
        said = trajectory.messages[1].get("tool_calls")
        assert not marked(background)
        lines = workspace.of(trajectory).read("n").split()
        assert lines == (["0", json.loads(said[0]["function"]["arguments"])["command"][5]] if said else ["0"])
        return int(lines[-1])

    async def by_running(trajectory, task):
        return 10 * int((await Workspace().of(trajectory).arun("tail -1 n")).output)

    agent = AgentLoop(tools=[workspace], max_turns=1)
    worker = await worker_for(agent, ScriptedEngine(map(encode, replies)), [by_reading, by_running])
    group = await worker.run_group(long_job(3, prompt="Go.", files={"n": "0\n"}))
    assert group.problem is None and sorted(rewards(group)) == [0, 11, 22] and not keepers()


async def test_the_workspace_starts_from_the_task_that_the_loop_was_given():
    workspace = Workspace(files=lambda task: {"n": task["number"]})

    async def agent(session, task):
        await AgentLoop(tools=[workspace])(session, {**task, "number": "7"})

    worker = await worker_for(agent, reward=lambda trajectory, task: int(workspace.of(trajectory).read("n")))
    assert rewards(await worker.run_group(job(1, prompt="Go."))) == [7]


async def test_two_workspaces_in_one_episode_are_apart_and_one_is_shared_by_its_seats():
    solver, checker = Workspace(files={"n": "s"}), Workspace(files={"n": "c"})

    async def agent(session, task):
        for name, workspace in (("first", solver), ("checker", checker), ("second", solver)):
            await AgentLoop(tools=[workspace], max_turns=1)(session.role(name), task)

    def reward(trajectory, task):
        return solver.of(trajectory).read("n") == "s.." and checker.of(trajectory).read("n") == "c."

    worker = await worker_for(agent, ScriptedEngine([encode(call("printf . >> n"))] * 3), reward)
    assert rewards(await worker.run_group(long_job(1, prompt="Go."))) == [1, 1, 1]


async def test_a_rewards_bash_gives_only_the_commands_output_and_starts_in_the_working_folder():
    workspace = Workspace()
    engine = ScriptedEngine([encode(call("echo 7 > n; cd /tmp; exit"))])
    worker = await worker_for(
        AgentLoop(tools=[workspace], max_turns=1),
        engine,
        lambda trajectory, task: workspace.of(trajectory).bash("cat n") == "7",
    )
    assert rewards(await worker.run_group(long_job(1, prompt="Go."))) == [1]


@pytest.mark.parametrize(("setup", "outcome"), [(None, "finished"), ("sleep 60", "failed")])
async def test_an_episode_that_ends_while_its_workspace_starts_does_not_stop_the_run(setup, outcome):
    workspace = Workspace(files={"n": "1"}, setup=setup)

    async def agent(session, task):
        await session.chat(ASK)
        opened = workspace.open(task)
        if setup:
            async with opened:
                pass

    def reward(trajectory, task):
        return int(workspace.of(trajectory).read("n"))

    worker = await worker_for(agent, reward=reward, episode_timeout=0.5 if setup else 60)
    group = await worker.run_group(job(1, prompt="Go."))
    assert list(group.outcomes.values()) == [outcome] and not keepers()


def test_a_class_or_a_schema_in_place_of_a_tool_is_refused():
    with pytest.raises(ConfigError, match=r"tool\(function, schema="):
        AgentLoop(tools=[{"type": "function", "function": {"name": "bash"}}])
    with pytest.raises(ConfigError, match="Workspace is a class"):
        AgentLoop(tools=[Workspace])


async def test_a_task_whose_workspace_cannot_start_is_skipped():
    worker = await worker_for(AgentLoop(tools=[Workspace()]), reward=lambda trajectory, task: 1)
    group = await worker.run_group(job(2, prompt="Go.", files={"a": 1}))
    assert "text or bytes" in group.skipped and not keepers()


async def test_episodes_that_were_stored_but_not_scored_are_played_again():
    workspace, played = Workspace(), []

    def agent(session, task):
        played.append(asyncio.run_coroutine_threadsafe(session.chat(ASK), loop).result())
        with workspace.open(task) as files:
            files.write("n", "1")

    loop = asyncio.get_running_loop()
    worker = await worker_for(agent, reward=lambda trajectory, task: int(workspace.of(trajectory).read("n")))
    scored = (await worker.run_group(job(2))).episodes
    assert rewards(await worker.run_group(job(2, scored))) == [1, 1] and len(played) == 2
    unscored = {key: summary | {"reward": None} for key, summary in scored.items()}
    assert rewards(await worker.run_group(job(2, unscored))) == [1, 1] and len(played) == 4


@pytest.mark.slow
async def test_a_reward_in_another_process_is_told_why_it_has_no_workspace():
    reward = Reward(lambda trajectory, task: len(Workspace().of(trajectory).read("n")), process=True)
    worker = await worker_for(AgentLoop(tools=[Workspace()]), reward=reward)
    try:
        problem = (await worker.run_group(job(1, prompt="Go."))).problem
    except ConfigError as error:
        problem = str(error)
    await worker.programs[""].aclose()
    assert "process=True" in problem


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("reward", [None, lambda trajectory, task: 1])
async def test_an_agents_command_ends_with_its_episode(is_async, reward):
    command, began = sleeper(), []
    loop = asyncio.get_running_loop()

    def blocking(session, task):
        asyncio.run_coroutine_threadsafe(session.chat(ASK), loop).result()
        Workspace().open().run(f"(setsid {command} &); {command}", timeout=100)

    async def waiting(session, task):
        await session.chat(ASK)
        async with Workspace().open() as files:
            await files.arun(f"(setsid {command} &); {command}", timeout=100)

    worker = await worker_for(waiting if is_async else blocking, reward=reward, episode_timeout=1.5)
    running = asyncio.ensure_future(worker.run_group(job(1)))
    while not running.done():
        began += marked(command)
        await asyncio.sleep(0.2)
    [summary] = running.result().episodes.values()
    assert began and summary["stop_reason"] == "timeout" and not marked(command) and not keepers()


@pytest.mark.parametrize("kind", shell.KINDS)
def test_the_shell_recipes_tests_pass_a_solution_and_nothing_else(kind):
    task = shell.JOBS[kind][0]
    with shell.workspace.open(task) as files:
        assert files.run(task["test"]).exit_code == 1
        files.bash(task["solution"])
        assert files.run(task["test"]).exit_code == 0
        files.bash("touch stray")
        assert files.run(task["test"]).exit_code == 1


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_the_shell_recipe_trains_and_resumes(tiny_model, tmp_path, workers):
    small = {"groups_per_step": 1, "group_size": 2, "max_new_tokens": 2, "eval_tasks": None, "workers": workers}
    for steps in (1, 2):
        row = agentrl.train(Recipe.load("shell"), tmp_path, model=tiny_model, steps=steps, **small).metrics[-1]
        assert (row["step"], row["episodes"], row["failed_episodes"], row["reward"]) == (steps, 2, 0, 0)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_shell_recipe_learns(tmp_path):
    metrics = agentrl.train(Recipe.load("shell"), tmp_path).metrics
    first, *_, last = (row["eval_reward"] for row in metrics if "eval_reward" in row)
    assert last - first >= 0.3


@pytest.mark.skipif(os.geteuid() != 0, reason="the other tests already run as an ordinary user")
@pytest.mark.parametrize(
    "chosen", ["lasts or never_changed or processes", pytest.param("test_", marks=pytest.mark.slow)]
)
def test_it_works_for_an_ordinary_user(chosen):
    """In a mount namespace of its own, where that user can reach this Python and these tests."""
    needed = [Path(each).resolve() for each in (sys.base_prefix, sys.prefix, ROOT)]
    closed = {parent for each in needed for parent in each.parents if not parent.stat().st_mode & 0o001}
    mounts = [word for folder in (*closed, "/tmp") for word in ("--perms", "1777", "--tmpfs", folder)]
    mounts += [word for each in needed for folder in reversed(each.parents) for word in ("--dir", folder)]
    mounts += [word for folder in needed for word in ("--ro-bind", folder, folder)]
    user = ["setpriv", "--reuid=4321", "--regid=4321", "--clear-groups", "--inh-caps=-all", "--ambient-caps=-all"]
    # Without the top conftest.py, which loads torch.
    tests = ["-q", "-p", "no:cacheprovider", "--confcutdir=tests/tools", "tests/tools/test_workspace.py", "-k", chosen]
    tests += ["--disable-plugin-autoload", "-p", "asyncio", "-p", "timeout"]
    command = ["bwrap", "--dev-bind", "/", "/", "--cap-add", "ALL", *mounts, *user, sys.executable, "-m", "pytest"]
    result = subprocess.run([*command, *tests], cwd=ROOT, env={**os.environ, "HOME": "/tmp"}, capture_output=True)
    assert result.returncode == 0, (result.stdout + result.stderr).decode()
