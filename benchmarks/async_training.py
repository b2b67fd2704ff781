"""The `stragglers` workload: steps an hour with a lag, against the same recipe with `max_lag=0`.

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
from collections import Counter
from pathlib import Path

import agentrl
from agentrl.store import read_episodes
from agentrl.trainers import loop
from benchmarks.workloads import random_model

MEDIAN, SIGMA, STRAGGLER, UPDATE = 0.4, 0.3, 20.0, 0.4


def tiny_model(folder: Path) -> Path:
    sizes = {"hidden_size": 16, "intermediate_size": 32, "head_dim": 8, "num_hidden_layers": 2}
    return random_model(folder, num_attention_heads=2, num_key_value_heads=1, **sizes)


async def wait_for_tool(session, median: float = MEDIAN) -> None:
    draws = random.Random(session.sampling.seed)
    is_slow = draws.random() < 0.01
    session.counters["slow"] += is_slow
    wait = STRAGGLER if is_slow else MEDIAN * draws.lognormvariate(0, SIGMA)
    await asyncio.sleep(wait * median / MEDIAN)


async def agent(session, task):
    """A random model calls no tools, so each reply counts as a call. Rewards are random: no group can be skipped."""
    await session.chat([{"role": "user", "content": task["prompt"]}])
    await wait_for_tool(session, task["median"])
    return random.Random(f"reward {session.sampling.seed}").random()


def workload(folder: Path, median: float = MEDIAN) -> agentrl.Recipe:
    tasks = [{"prompt": f"Look up record {number}.", "median": median} for number in range(1000)]
    return agentrl.Recipe(model=tiny_model(folder / "model"), agent=agent, tasks=tasks, max_new_tokens=2)


async def padded_update(*arguments, update=loop.update) -> None:
    start = time.perf_counter()
    await update(*arguments)
    await asyncio.sleep(UPDATE - (time.perf_counter() - start))


def timed_run(recipe: agentrl.Recipe, folder: Path) -> tuple[agentrl.Run, float]:
    """By the clock. The sum of `step_seconds` would leave out the time between steps, in which episodes run on."""
    ends = []
    with contextlib.redirect_stdout(io.StringIO()):
        # The padding stands for the whole update, so none of it may run early.
        run = agentrl.train(recipe, folder, overlap=False, on_metrics=lambda row: ends.append(time.perf_counter()))
    return run, run.metrics[0]["step_seconds"] + ends[-1] - ends[0]


def trained_shares(folder: Path, group_size: int) -> str:
    """Of the tasks that were begun, how many were trained whole. A slow task is one with a slow episode."""
    episodes = [episode.tags for episode in read_episodes(folder / "store")]
    trained = Counter(tags["group"] for tags in episodes if tags.get("step"))
    slow = {tags["group"] for tags in episodes if tags["counters"].get("slow")}
    quick = {tags["group"] for tags in episodes} - slow
    return " and ".join(
        f"{sum(trained[group] == group_size for group in groups)} of {len(groups)} {name} tasks"
        for name, groups in (("slow", slow), ("quick", quick))
    )


def main() -> None:
    loop.update = padded_update
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--lags", type=int, nargs="+", default=[4, 0], help="each is compared with the last")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0, help="draws other waits")
    arguments = parser.parse_args()
    rates = {}
    with tempfile.TemporaryDirectory() as scratch:
        recipe = workload(Path(scratch)).override(steps=arguments.steps, workers=arguments.workers, seed=arguments.seed)
        for lag in arguments.lags:
            run, seconds = timed_run(recipe.override(max_lag=lag), Path(scratch, f"lag-{lag}"))
            rows = run.metrics
            rates[lag] = 3600 * len(rows) / seconds
            print(
                f"max_lag={lag}: {rates[lag]:.0f} steps an hour, lag up to {max(row['lag'] for row in rows)}, "
                f"{statistics.fmean(row['seconds/update'] for row in rows):.2f} s an update; "
                f"trained {trained_shares(run.folder, recipe.group_size)}",
                flush=True,
            )
    *others, last = arguments.lags
    for lag in others:
        print(f"max_lag={lag} gives {rates[lag] / rates[last]:.1f}x the steps an hour of max_lag={last}")


if __name__ == "__main__":
    main()
