"""Steps per hour of asynchronous training, against the same recipe with `max_lag=0`, when tools have a long tail.

A step is 4 tasks x 8 episodes. An episode is one short reply, and then a tool that sleeps: 0.4 s at the median, and
20 s for one episode in a hundred. Every run meets the same waits in the same episodes. The model is tiny, and each
update is padded to 0.4 s, so that compute is short beside the tools, as it is on a GPU.
"""

import argparse
import asyncio
import contextlib
import io
import random
import statistics
import tempfile
import time
from pathlib import Path

import agentrl
from agentrl.trainers import loop
from benchmarks.workloads import random_model

MEDIAN, SIGMA, STRAGGLER, UPDATE = 0.4, 0.3, 20.0, 0.4


def tiny_model(folder: Path) -> Path:
    sizes = {"hidden_size": 16, "intermediate_size": 32, "head_dim": 8, "num_hidden_layers": 2}
    return random_model(folder, num_attention_heads=2, num_key_value_heads=1, **sizes)


async def agent(session, task):
    """A random model calls no tools, so each reply counts as a call. Rewards are random: no group can be skipped."""
    draws = random.Random(session.sampling.seed)
    await session.chat([{"role": "user", "content": task["prompt"]}])
    wait = STRAGGLER if draws.random() < 0.01 else MEDIAN * draws.lognormvariate(0, SIGMA)
    await asyncio.sleep(wait * task["median"] / MEDIAN)
    return draws.random()


def workload(folder: Path, median: float = MEDIAN) -> agentrl.Recipe:
    tasks = [{"prompt": f"Look up record {number}.", "median": median} for number in range(1000)]
    return agentrl.Recipe(model=tiny_model(folder / "model"), agent=agent, tasks=tasks, max_new_tokens=2)


async def padded_update(*arguments, update=loop.update) -> None:
    start = time.perf_counter()
    await update(*arguments)
    await asyncio.sleep(UPDATE - (time.perf_counter() - start))


def main() -> None:
    loop.update = padded_update
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--lags", type=int, nargs="+", default=[4], help="compared with 0")
    parser.add_argument("--workers", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        recipe, rates = workload(Path(scratch)).override(steps=arguments.steps, workers=arguments.workers), {}
        for lag in (0, *arguments.lags):
            with contextlib.redirect_stdout(io.StringIO()):
                rows = agentrl.train(recipe, Path(scratch, f"lag-{lag}"), max_lag=lag).metrics
            rates[lag] = 3600 * len(rows) / sum(row["step_seconds"] for row in rows)
            largest, update = max(row["lag"] for row in rows), statistics.fmean(row["seconds/update"] for row in rows)
            details = f"lag up to {largest}, {update:.2f} s an update"
            print(f"max_lag={lag}: {rates[lag]:.0f} steps/h, {rates[lag] / rates[0]:.2f}x ({details})", flush=True)


if __name__ == "__main__":
    main()
