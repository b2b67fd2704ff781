import asyncio
import functools
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import psutil
import pytest

from agentrl.errors import ConfigError
from agentrl.rewards import Reward, Rewards, Score, exact_match, math_match


async def score(spec, trajectories, task=None):
    rewards = Rewards.of(spec)
    try:
        return await rewards.score(trajectories, task or {})
    finally:
        await rewards.aclose()


def length(trajectory, task):
    return len(trajectory.final_answer)


async def constant(trajectory, task):
    return np.float32(0.5)


def shortest(trajectories, task):
    lengths = np.array([len(trajectory.final_answer) for trajectory in trajectories])
    return lengths == lengths.min()


async def test_the_total_is_the_weighted_sum_plus_the_envs_reward(episode):
    spec = [Reward(length, weight=-0.25), constant, Reward(shortest, group=True, weight=2, name="short")]
    assert await score(spec, [episode("ab", reward=10), episode("abcd")]) == [
        Score(total=12.0, parts={"length": 2, "constant": 0.5, "short": 1, "env": 10}),
        Score(total=-0.5, parts={"length": 4, "constant": 0.5, "short": 0}),
    ]


async def test_names(episode):
    (listed,) = await score([length, functools.partial(length), lambda trajectory, task: 0], [episode()])
    (keyed,) = await score({"a": length, "b": Reward(length, weight=2)}, [episode()])
    assert list(listed.parts) == ["length", "length_2", "reward"]
    assert keyed == Score(total=6, parts={"a": 2, "b": 2})


async def test_no_reward_is_an_error_but_an_envs_zero_is_a_score(episode):
    missing, zero, infinite = await score(None, [episode(), episode(reward=0), episode(reward=float("inf"))])
    assert missing.total is None and "no reward" in missing.error
    assert zero == Score(total=0, parts={"env": 0})
    assert infinite.total is None and "'env' gave inf" in infinite.error


@pytest.mark.parametrize("value", [None, float("nan"), float("-inf"), "1.0", [1.0], 10**400], ids=lambda v: str(v)[:5])
async def test_an_invalid_value_is_an_error_and_never_zero(episode, value):
    (result,) = await score({"bad": lambda trajectory, task: value, "good": length}, [episode()])
    assert (result.total, result.parts) == (None, {"good": 2})
    assert "'bad' gave" in result.error


@pytest.mark.parametrize("process", [False, True])
async def test_an_exception_is_an_error_that_says_where_and_spares_the_rest_of_the_group(episode, process):
    def inverse(trajectory, task):
        return 1 / int(trajectory.final_answer)

    bad, good = await score(Reward(inverse, process=process), [episode("0"), episode("2")])
    assert (bad.total, good.total) == (None, 0.5)
    assert "ZeroDivisionError: division by zero" in bad.error
    assert process or "test_scoring.py:" in bad.error  # cloudpickle drops the names of files
    assert f":{inverse.__code__.co_firstlineno + 1} in inverse" in bad.error


@pytest.mark.parametrize(
    ("fn", "totals"),
    [
        (lambda group, task: [1, None], [1, None]),
        (lambda group, task: [1], [None, None]),
        (lambda group, task: 1.0, [None, None]),
        (lambda group, task: task["missing"], [None, None]),
    ],
)
async def test_a_group_function_must_give_a_number_for_each_episode(episode, fn, totals):
    scores = await score(Reward(fn, group=True), [episode(), episode()])
    assert [result.total for result in scores] == totals
    assert scores[1].error


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("exact_match", "must be a function"),
        ([length, None], "must be a function"),
        (dict, "must be a function"),
        (lambda trajectory: 1, r"must take \(trajectory, task\)"),
        (lambda task, trajectory: 1, "must take"),
        (lambda prompts, completions, **columns: [], "must take"),
        (shortest, "group=True"),
        ({"env": length}, "names"),
        ([Reward(length, name="a"), Reward(constant, name="a")], "names"),
        (Reward(length, weight=float("nan")), "finite weight"),
        (Reward(length, timeout=0), "timeout"),
        (Reward(constant, process=True), "sync"),
        (Reward(functools.partial(lambda lock, a, b: 1, threading.Lock()), process=True), "another process"),
    ],
)
def test_bad_specs_are_refused(spec, message):
    with pytest.raises(ConfigError, match=message):
        Rewards.of(spec)


def test_a_missing_extra_is_reported_before_any_scoring(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(ConfigError, match=r"\[math\]"):
        Rewards.of(math_match)


async def test_a_blocking_closure_keeps_its_state_and_leaves_the_loop_free(episode):
    seen, release = [], threading.Event()

    def blocking(trajectory, task):
        seen.append(trajectory.final_answer)
        return release.wait(30)

    scoring = asyncio.create_task(score(blocking, [episode("a"), episode("b")]))
    while len(seen) < 2:
        await asyncio.sleep(0.001)
    release.set()
    assert [result.total for result in await scoring] == [1, 1]


def test_used_rewards_can_be_pickled_and_run_outside_the_main_thread(episode):
    rewards = Rewards.of([exact_match, Reward(lambda trajectory, task: 2, process=True)])
    before = asyncio.run(rewards.score([episode()], {"answer": "42"}))
    copy = cloudpickle.loads(cloudpickle.dumps(rewards))
    asyncio.run(rewards.aclose())
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(asyncio.run, score(copy, [episode()], {"answer": "42"})).result() == before
    assert before[0].total == 3


@pytest.mark.parametrize("swallows", [False, True])
async def test_a_scorer_that_uses_signals_fails_visibly_on_a_thread_and_works_in_a_process(episode, swallows):
    def alarmed(trajectory, task):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            return 1.0
        except ValueError:
            if swallows:
                return 0.0
            raise

    rewards = Rewards.of(alarmed)
    for _ in range(2):
        (result,) = await rewards.score([episode()], {})
        assert result.total is None and "process=True" in result.error
    assert (await score(Reward(alarmed, process=True), [episode()]))[0].total == 1


@pytest.mark.parametrize("kind", ["thread", "async", "process"])
async def test_a_scorer_that_never_finishes_frees_its_worker(episode, kind):
    threads = []

    def spin(trajectory, task):
        if kind == "thread":
            threads.append(threading.current_thread())
        while task["hang"]:
            if kind == "process":
                sum(range(10**18))  # one call into C, which no interrupt reaches
        return 1

    async def wait(trajectory, task):
        return await asyncio.sleep(1e6 * task["hang"], 1)

    children = set(psutil.Process().children())
    rewards = Rewards.of(Reward(wait if kind == "async" else spin, timeout=0.5, process=kind == "process"))
    (result,) = await rewards.score([episode()], {"hang": True})
    assert result.total is None and "no result after 0.5 s" in result.error
    assert set(psutil.Process().children()) <= children
    for thread in threads:
        thread.join(20)
        assert not thread.is_alive()
    assert (await rewards.score([episode()], {"hang": False}))[0].total == 1
    await rewards.aclose()
    assert set(psutil.Process().children()) <= children


async def test_a_worker_that_dies_is_an_error_and_is_replaced(episode):
    rewards = Rewards.of(Reward(lambda trajectory, task: task["value"] or os._exit(7), process=True))
    assert "status 7" in (await rewards.score([episode()], {"value": 0}))[0].error
    assert (await rewards.score([episode()], {"value": 1}))[0].total == 1
    await rewards.aclose()


ENDLESS_PROGRAM = """
import asyncio, sys, threading, types
from agentrl.rewards import Reward, Rewards

def endless(trajectory, task):
    print("started", flush=True)
    sum(range(10**18))

rewards = Rewards.of([Reward(endless, process=True, timeout=float(sys.argv[1])), lambda *_: threading.Event().wait()])
threading.Thread(target=asyncio.run, args=(rewards.score([types.SimpleNamespace()], {}),), daemon=True).start()
input()
"""


@pytest.mark.parametrize("killed", [False, True])
def test_endless_scorers_neither_block_an_exit_nor_outlive_it(killed):
    command = [sys.executable, "-c", ENDLESS_PROGRAM, "1" if killed else "100"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        assert program.stdout.readline() == b"started\n"
        if killed:
            program.kill()
        program.communicate(b"\n", timeout=30)  # returns once the worker too has let go of the pipe
    assert program.returncode == (-signal.SIGKILL if killed else 0)
