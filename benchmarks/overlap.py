"""How much of a synchronous update is hidden behind the rollouts, when episodes are uneven.

A step is 8 tasks x 8 episodes, which share a system prompt. An episode is one short reply, and then a tool that sleeps
for a log-normal time. Both runs meet the same waits in the same episodes. The engine has a process of its own, and it
and the trainer get one thread each.

The update is all that lies between a step's last group and the sending of its weights, optimizer included. The hidden
share is how much of that time with `overlap=False` the default saves. If the rollouts become slower, that counts
against it. If they become quicker, that is noise, and earns nothing.
"""

import argparse
import asyncio
import contextlib
import io
import random
import statistics
import tempfile
from pathlib import Path

import torch

import agentrl
from benchmarks.workloads import CITIES, random_model

SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 6, "head_dim": 64}
WARM_UP_STEPS = 2
"""They pay for new memory, and the default overlaps only from the second."""


async def agent(session, task):
    """Rewards are random, so that no group can be skipped."""
    draws = random.Random(session.sampling.seed)
    await session.chat(task["messages"])
    await asyncio.sleep(task["median"] * draws.lognormvariate(0, task["sigma"]))
    return draws.random()


def workload(folder: Path, median: float, sigma: float, seed: int) -> agentrl.Recipe:
    draws = random.Random(seed)

    def message(role: str, words: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(draws.choices(CITIES.split(), k=words))}

    system = message("system", 50)
    tasks = [{"messages": [system, message("user", 100)], "median": median, "sigma": sigma} for _ in range(200)]
    model = random_model(folder / "model", num_attention_heads=4, num_key_value_heads=2, **SIZES)
    return agentrl.Recipe(model=model, agent=agent, tasks=tasks, groups_per_step=8, max_new_tokens=8, seed=seed)


def mean(rows: list[dict], name: str) -> float:
    return statistics.fmean(row.get(name, 0) for row in rows)


def after_rollouts(rows: list[dict]) -> float:
    return mean(rows, "step_seconds") - mean(rows, "seconds/rollout") - mean(rows, "seconds/weights")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6, help="that are timed")
    parser.add_argument("--median", type=float, default=0.6, help="seconds that a tool takes")
    parser.add_argument("--sigma", type=float, default=0.8)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=1, help="for the trainer, and for the engine")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    runs = {}
    with tempfile.TemporaryDirectory() as scratch:
        recipe = workload(Path(scratch), arguments.median, arguments.sigma, arguments.seed)
        recipe = recipe.override(steps=WARM_UP_STEPS + arguments.steps, workers=1)
        for name, overlap in (("overlap=False", False), ("default", None)):
            with contextlib.redirect_stdout(io.StringIO()):
                rows = runs[name] = agentrl.train(recipe, Path(scratch, name), overlap=overlap).metrics[WARM_UP_STEPS:]
            step, rollout = mean(rows, "step_seconds"), mean(rows, "seconds/rollout")
            print(
                f"{name}: {step:.2f} s a step, {rollout:.2f} s of rollouts, {mean(rows, 'seconds/update'):.2f} s of "
                f"update, {mean(rows, 'computed_tokens'):.0f} computed tokens, "
                f"{mean(rows, 'overlapped_groups'):.1f} groups begun early",
                flush=True,
            )
    whole, overlapped = runs.values()
    update, left = after_rollouts(whole), after_rollouts(overlapped)
    delay = max(0.0, mean(overlapped, "seconds/rollout") - mean(whole, "seconds/rollout"))
    print(
        f"{1 - (left + delay) / update:.0%} of the update is hidden: of {update:.2f} s, {left:.2f} s are left after "
        f"the last group, and the rollouts take {delay:.2f} s longer"
    )


if __name__ == "__main__":
    main()
