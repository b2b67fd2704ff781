"""How many episodes one Ray worker holds at once, and whether any process of a run grows over 200 steps."""

import argparse
import asyncio
import contextlib
import io
import tempfile
import time
from contextlib import aclosing
from pathlib import Path

import psutil
from transformers import AutoTokenizer

import agentrl
from agentrl.cluster import ray_cluster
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
from agentrl.testing import ScriptedEngine
from benchmarks.async_training import workload
from benchmarks.workloads import MODEL

GROUP_SIZE = 8


class Gathering:
    """A two-turn agent. No episode takes its second turn until all of them are alive in the same worker."""

    def __init__(self, episodes: int) -> None:
        self.barrier = asyncio.Barrier(episodes)

    async def __call__(self, session, task):
        messages = [{"role": "user", "content": task["prompt"]}]
        messages += [await session.chat(messages), {"role": "user", "content": "Go on."}]
        await self.barrier.wait()
        await session.chat(messages)
        return 1.0


def megabytes() -> dict[str, float]:
    """The resident memory of this process and of its actors."""
    found = {"driver": psutil.Process()}
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found |= {kind: child for kind in ("Worker", "Engine", "Shard") if f"ray::{kind}" in str(child.cmdline())}
    return {kind.lower(): process.memory_info().rss / 1e6 for kind, process in sorted(found.items())}


async def hold(count: int, folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    reply = [*tokenizer.encode("Here is what I found, in a reply of ordinary length. " * 4), tokenizer.eos_token_id]

    async def load_engine():
        return ScriptedEngine(lambda request: reply)

    programs = {"": Program(agent=Gathering(count), rewards=Rewards.of(None))}
    parcel = ShippedCode.of((agentrl.ChatFormat(tokenizer), programs, SessionHost()))
    same = {"source": "", "program": "", "size": GROUP_SIZE, "sampling": agentrl.Sampling(seed=0)}
    jobs = [Job(group=f"g{n}", task={"prompt": f"Look up record {n}."}, **same) for n in range(count // GROUP_SIZE)]
    async with await ShardedStore.open(folder, shards=1) as store, aclosing(Supervisor()) as supervisor:
        engines = RayReplicas(supervisor, [load_engine], [{}])
        manager = AgentLoopManager(supervisor, 1, engines.actors, parcel, Episodes(store), Settings())
        await supervisor.started()
        before, start = megabytes()["worker"], time.perf_counter()
        groups = await asyncio.gather(*map(manager.run_group, jobs))
        seconds, finished = time.perf_counter() - start, sum(len(group.rewards) for group in groups)
        stored = (await store.stats()).rows
        print(
            f"{count} episodes at once: {finished} finished and {stored} stored in {seconds:.1f} s; "
            f"the worker went from {before:.0f} to {megabytes()['worker']:.0f} MB"
        )


async def train(steps: int, folder: Path) -> None:
    """Real training of a tiny model, with tools that hardly wait."""
    recipe, metrics, samples = workload(folder, median=0.001), folder / "run" / "metrics.jsonl", {}
    with contextlib.redirect_stdout(io.StringIO()):
        # A few more steps keep the actors alive for the last sample.
        run = asyncio.create_task(agentrl.atrain(recipe, metrics.parent, steps=steps + 10, workers=1, max_lag=2))
        for step in range(steps // 8, steps + 1, steps // 8):
            while not run.done() and not (metrics.exists() and metrics.read_text().count("\n") >= step):
                await asyncio.sleep(0.2)
            samples[step] = megabytes()
        await run
    for step, sizes in samples.items():
        print(f"step {step}: " + ", ".join(f"{kind} {size:.0f} MB" for kind, size in sizes.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=2000, help="0 skips this part")
    parser.add_argument("--steps", type=int, default=200, help="0 skips this part")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ray_cluster():
        if arguments.episodes:
            asyncio.run(hold(arguments.episodes // GROUP_SIZE * GROUP_SIZE, Path(scratch, "store")))
        if arguments.steps:
            asyncio.run(train(arguments.steps, Path(scratch)))


if __name__ == "__main__":
    main()
