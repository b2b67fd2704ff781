"""`agentrl train` as a process of the test's own, on a recipe that leaves a record of what the store acknowledged."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import psutil

from agentrl.store import read_episodes

GROUPS, GROUP_SIZE = 2, 3

RECIPE = """
import asyncio, os, random
from pathlib import Path

from agentrl import Recipe
from ledger import note

async def agent(session, task):
    session.counters["stamp"] = random.SystemRandom().getrandbits(48)
    session.counters["network"] = os.stat("/proc/self/ns/net").st_ino if os.path.exists("/proc") else 0
    messages = [{{"role": "user", "content": task["prompt"]}}]
    messages += [await session.chat(messages), {{"role": "user", "content": "Go on."}}]
    await asyncio.sleep(random.uniform(0, 0.6))
    await session.chat(messages)

def reward(trajectory, task):
    # An episode is scored only after its put has returned.
    note({ledger!r}, trajectory.counters["stamp"])
    return random.random()

tasks = [{{"prompt": f"Task {{number}}."}} for number in range(7)]
recipe = Recipe(
    model={model!r}, agent=agent, reward=reward, tasks=tasks, groups_per_step={groups}, group_size={size},
    max_new_tokens=6, learning_rate=1e-3, max_lag=2, max_staleness=2, checkpoint_every=3,
)
"""
LEDGER = """
def note(path, stamp):
    with open(path, "a") as file:
        file.write(f"{stamp}\\n")
"""


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it hangs"
        time.sleep(0.05)
    return found


def _alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Driver:
    def __init__(self, folder, model):
        self.out, self.log, self.ledger = folder / "run", folder / "log", folder / "ledger"
        self.recipe = folder / "code" / "stamped.py"
        self.recipe.parent.mkdir()
        self.recipe.write_text(RECIPE.format(model=model, ledger=str(self.ledger), groups=GROUPS, size=GROUP_SIZE))
        self.recipe.with_name("ledger.py").write_text(LEDGER)
        self.ledger.touch()
        self.process, self._descendants, self._stamps = None, set(), set()

    def start(self, *flags, prefix=(), env=None):
        command = [*prefix, sys.executable, "-m", "agentrl", "train", self.recipe, "--out", self.out, *flags]
        with self.log.open("a") as log:
            # A shell's background job ignores SIGINT, and its children would too.
            before = signal.signal(signal.SIGINT, signal.default_int_handler)
            self.process = subprocess.Popen(
                list(map(str, command)), stdout=log, stderr=log, start_new_session=True, env=env
            )
            signal.signal(signal.SIGINT, before)

    def descendants(self, title=""):
        """Processes that this test's own driver started. Nothing else is ever signalled."""
        assert self.process.poll() is None, self.log.read_text()
        children, found = psutil.Process(self.process.pid).children(recursive=True), []
        self._descendants.update(children)
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [child] * (title in " ".join(child.cmdline()))
        return found

    def wait_for_a_step(self):
        def steps():
            self.descendants()
            return self.log.read_text().count("step_seconds")

        before = steps()
        wait_until(lambda: steps() > before)

    def remember_the_store(self):
        if (self.out / "store" / "store.json").exists():
            self._stamps |= {each.trajectory.counters["stamp"] for each in read_episodes(self.out / "store")}

    def signal_group(self, number):
        """As a terminal or a job scheduler does. Returns the exit status."""
        assert all(os.getpgid(ray.pid) != self.process.pid for ray in self.descendants("gcs_server"))
        os.killpg(self.process.pid, number)
        return self.process.wait(120)

    def rows(self):
        return [json.loads(line) for line in (self.out / "metrics.jsonl").read_text().splitlines()]

    def assert_nothing_is_left_running(self):
        wait_until(lambda: not any(map(_alive, self._descendants)), 30)

    def assert_whole(self, steps):
        """Returns the episodes."""
        episodes = list(read_episodes(self.out / "store"))
        acknowledged = self._stamps | set(map(int, self.ledger.read_text().split()))
        assert acknowledged <= {episode.trajectory.counters["stamp"] for episode in episodes}
        rows = self.rows()
        assert [row["step"] for row in rows] == list(range(1, steps + 1))
        assert all(row["lag"] <= 2 and not row["failed_episodes"] for row in rows)
        trained = sorted((each.key, each.tags["step"]) for each in episodes if each.tags.get("step"))
        groups = range(steps * GROUPS)
        assert trained == sorted((f"train-{n}/{i}", n // GROUPS + 1) for n in groups for i in range(GROUP_SIZE))
        return episodes

    def close(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        for process in self._descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
