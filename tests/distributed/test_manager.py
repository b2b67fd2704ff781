"""These share one manager, since each worker takes seconds to start."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
from contextlib import aclosing
from functools import partial

import cloudpickle
import pytest
import pytest_asyncio
from transformers import AutoTokenizer

pytest.importorskip("ray")

from agentrl import AgentRLError, ChatFormat, ConfigError, Recipe, Sampling
from agentrl.cluster.shipped_code import ShippedCode
from agentrl.cluster.supervisor import Supervisor
from agentrl.engines.ray_replicas import RayReplicas
from agentrl.rewards import Rewards
from agentrl.rollouts.group import Job
from agentrl.rollouts.manager import AgentLoopManager
from agentrl.rollouts.worker import Program
from agentrl.server.session_host import SessionHost
from agentrl.settings import Settings
from agentrl.store import Episodes, ShardedStore
from tests.distributed import kit
from tests.distributed.kit import CountingEngine, Journal

on_the_shared_loop = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def cluster(ray_session, tiny_model, tmp_path_factory):
    journal = Journal(tmp_path_factory.mktemp("engines") / "journal")
    programs = {"count": Program(agent=kit.agent, rewards=Rewards.of(None))}
    parcel = ShippedCode.of((ChatFormat(AutoTokenizer.from_pretrained(tiny_model)), programs, SessionHost()))
    async with await ShardedStore.open(shards=1) as store, aclosing(Supervisor()) as supervisor:
        replicas = RayReplicas(supervisor, [partial(CountingEngine.load, journal)] * 2, [{}] * 2)
        manager = AgentLoopManager(supervisor, 2, replicas.actors, parcel, Episodes(store), Settings())
        await supervisor.started()
        yield manager, Episodes(store), journal


def job(folder, name, then="ends"):
    """Also the journal of the job's episodes."""
    task, sampling = {"journal": folder / name, "then": then}, Sampling(max_new_tokens=3, seed=0)
    return Job(group=name, task=task, source="", program="count", size=3, sampling=sampling), Journal(folder / name)


async def two_of_three_stored(manager, episodes, waiting):
    running = asyncio.create_task(manager.run_group(waiting))
    while len((await episodes.tags()).keys() & waiting.keys) < 2:
        await asyncio.sleep(0.02)
    return running


def pids(lines):
    return {int(line[-1]) for line in lines}


@on_the_shared_loop
async def test_groups_go_where_the_load_is_least_and_stay_with_one_engine(cluster, tmp_path):
    manager, episodes, engines = cluster
    slow, slow_journal = job(tmp_path, "slow", "waits")
    running = await two_of_three_stored(manager, episodes, slow)
    busy = pids(slow_journal.read("began")) | pids(engines.read("asked"))
    assert len(busy) == 2

    for number in range(4):
        quick, journal = job(tmp_path, f"quick{number}")
        assert len((await manager.run_group(quick)).rewards) == 3
        used = pids(journal.read("began")) | pids(engines.read("asked")[-6:])
        assert len(used) == 2
        assert not used & busy
    slow_journal.add("go")
    await running


@on_the_shared_loop
async def test_200_groups_leave_nothing_behind(cluster, tmp_path):
    manager, episodes, _ = cluster
    before = await episodes.store.stats()

    async def cycle(number):
        each, _ = job(tmp_path, f"cycle{number}", "ends" if number % 10 else "waits")
        if number % 10:
            await episodes.get((await manager.run_group(each)).episodes)
        else:
            (await two_of_three_stored(manager, episodes, each)).cancel()
        await episodes.delete(each.keys)

    for first in range(0, 200, 50):
        await asyncio.gather(*map(cycle, range(first, first + 50)))
    assert not any(actor.load for actor in manager.workers + manager.engines)
    for worker in manager.workers:
        while await worker.handle.__ray_call__.remote(lambda actor: len(actor._running)):
            await asyncio.sleep(0.02)
    for number in range(0, 200, 10):  # A journal outlasts a cancellation, so that a run can resume.
        await episodes.journals.delete(job(tmp_path, f"cycle{number}")[0].keys)
    assert await episodes.store.stats() == before
    assert all(Journal(tmp_path / f"cycle{number}").read("closed") for number in range(0, 200, 10))


@on_the_shared_loop
async def test_an_engines_death_costs_no_episode(cluster, tmp_path):
    manager, episodes, engines = cluster
    waiting, journal = job(tmp_path, "engine-dies", "waits")
    running = await two_of_three_stored(manager, episodes, waiting)
    os.kill(int(engines.read("asked")[-1][-1]), signal.SIGKILL)
    journal.add("go")
    assert sorted((await running).rewards.values()) == [0, 1, 2]


@on_the_shared_loop
async def test_a_dead_workers_episodes_are_reused_or_start_clean(cluster, tmp_path):
    manager, episodes, _ = cluster
    waiting, journal = job(tmp_path, "worker-dies", "waits")
    running = await two_of_three_stored(manager, episodes, waiting)
    os.kill(*pids(journal.read("began")), signal.SIGKILL)
    group = await running

    assert sorted(group.rewards.values()) == [0, 1, 3]
    kept, _, restarted = (episode.trajectory for episode in await episodes.get(group.episodes))
    assert (restarted.messages, restarted.segments) == (kept.messages, kept.segments)
    assert restarted.num_turns == 2


@on_the_shared_loop
async def test_a_group_that_keeps_killing_its_worker_ends_the_run(cluster, tmp_path, monkeypatch):
    """This ends the shared manager, so it stays the last to use it."""
    manager, episodes, _ = cluster
    monkeypatch.setattr("agentrl.cluster.supervisor.MAX_DEATHS", 2)
    bystander = await two_of_three_stored(manager, episodes, job(tmp_path, "bystander", "waits")[0])
    crashing, journal = job(tmp_path, "crashing", "crashes")
    for waiting in (manager.run_group(crashing), bystander):
        with pytest.raises(AgentRLError, match=r"worker 1 died 2 times over the same work: .*actor"):
            await waiting
    assert len(pids(journal.read("began"))) == 2


def test_code_reaches_a_machine_that_lacks_its_files(tmp_path, monkeypatch):
    files = {
        "shop_prices.py": "import threading\nLOCK = threading.Lock()\ndef price():\n    with LOCK:\n        return 7",
        "shop_space/tax.py": "RATE = 2\ndef rate():\n    return RATE",
        "shop.py": "import shop_prices\nfrom shop_space.tax import rate\nfrom agentrl import Recipe\n"
        "def total(trajectory, task):\n    return shop_prices.price() * rate()\n"
        "recipe = Recipe(model='any', tasks=[], reward=total)",
    }
    (tmp_path / "shop_space").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    pickled = cloudpickle.dumps(ShippedCode.of(Recipe.load(tmp_path / "shop.py").reward))
    (tmp_path / "shop_prices.py").write_text("raise SystemExit('edited since the run began')")
    (tmp_path / "shop_space").rename(tmp_path / "gone")
    (tmp_path / "shop.py").unlink()

    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).load()(None, None))"
    assert subprocess.check_output([sys.executable, "-c", program], input=pickled) == b"14\n"


def test_code_that_cannot_travel_is_refused():
    lock = threading.Lock()
    with pytest.raises(ConfigError, match="cannot be sent to workers: cannot pickle"):
        ShippedCode.of(lambda: lock.locked())
