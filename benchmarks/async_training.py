"""Steps per hour of asynchronous training, against the same recipe with `max_lag=0`, when tools have a long tail.

A step is 4 tasks x 8 episodes. An episode is two replies of 8 tokens, each followed by a tool that sleeps for a
log-normal time: a median of 50 ms, one call in a hundred over 1.6 s, none over 10 s. Every run meets the same
latencies in the same episodes. The model is tiny, so that compute is short beside the tools, as it is on a GPU.
"""

import argparse
import asyncio
import contextlib
import io
import math
import random
import statistics
import tempfile
from pathlib import Path

import agentrl
from benchmarks.workloads import random_model

MEDIAN, SIGMA, LONGEST = 0.05, 1.5, 10.0


def tiny_model(folder: Path) -> Path:
    sizes = {"hidden_size": 16, "intermediate_size": 32, "head_dim": 8, "num_hidden_layers": 2}
    return random_model(folder, num_attention_heads=2, num_key_value_heads=1, **sizes)


async def agent(session, task):
    """A random model calls no tools, so each reply counts as a call. Rewards are random: no group can be skipped."""
    draws, messages = random.Random(session.sampling.seed), [{"role": "user", "content": task["prompt"]}]
    for _ in range(2):
        messages += [await session.chat(messages), {"role": "user", "content": "Go on."}]
        await asyncio.sleep(min(LONGEST, draws.lognormvariate(math.log(task["median"]), SIGMA)))
    return draws.random()


def workload(folder: Path, median: float = MEDIAN) -> agentrl.Recipe:
    tasks = [{"prompt": f"Look up record {number}.", "median": median} for number in range(1000)]
    return agentrl.Recipe(model=tiny_model(folder / "model"), agent=agent, tasks=tasks, max_new_tokens=8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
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
