"""Rollouts of the `long` workload on the embedded engine: the tokens that it computes, over those that it must.

Each prompt ends by opening a thought. The next prompt drops that opening and the reasoning, and keeps the answer.
"""

import argparse
import asyncio
import random
import time

from agentrl.engines.embedded.engine import EmbeddedEngine
from agentrl.engines.protocol import Request
from agentrl.models.hardware import pick_device, pick_dtype
from agentrl.models.policy import Policy
from agentrl.models.process import tune_actor
from agentrl.sampling import Sampling
from benchmarks.long import ANSWER, OBSERVATION, PROMPT, REASONING, VOCABULARY, long_model

OPENING = [1, 2]


async def roll_out(engine: EmbeddedEngine, tasks: int, episodes: int, turns: int) -> int:
    """Returns how many distinct tokens the model had to read."""
    rng = random.Random(0)
    prefixes = set()

    async def play(context: list[int], seed: int) -> None:
        for _ in range(turns):
            sampling = Sampling(max_new_tokens=REASONING + ANSWER, seed=seed)
            generation = await engine.generate(Request(prompt=context + OPENING, sampling=sampling))
            reply = [token.id for token in generation.tokens]
            prefix = 0
            for token in context + OPENING + reply[:-1]:
                prefix = hash((prefix, token))
                prefixes.add(prefix)
            context = context + reply[REASONING:] + rng.choices(range(VOCABULARY), k=OBSERVATION)

    prompts = [rng.choices(range(VOCABULARY), k=PROMPT) for _ in range(tasks)]
    await asyncio.gather(*(play(prompt, seed) for prompt in prompts for seed in range(episodes)))
    return len(prefixes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", default=["dense", "hybrid"], choices=["dense", "hybrid"])
    for name, default in {"tasks": 2, "episodes": 4, "turns": 30}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    device = pick_device()
    tune_actor(device)
    for kind in options.kinds:
        policy = Policy.adopt(long_model(kind).to(device))
        policy.cast(pick_dtype(device))
        engine = EmbeddedEngine(policy)
        start = time.perf_counter()
        needed = asyncio.run(roll_out(engine, options.tasks, options.episodes, options.turns))
        seconds = time.perf_counter() - start
        ratio = engine.decoder.computed_tokens / needed
        print(f"{kind}: {seconds:.1f} s on {device}, {ratio:.3f} times the {needed} tokens needed")


if __name__ == "__main__":
    main()
