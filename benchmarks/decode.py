"""Generation beside vLLM's CPU build: 4 random prompts of 300 tokens x 8 samples, 64 new tokens each, temperature 1.

With `--long`: 16 episodes that share nothing, each 6 turns of 250 new tokens and 64 sampled ones.

Stop tokens are ignored and prefill is included. Each round has new prompts, so the prefix cache is cold. An idle vLLM
polls, so half of our rounds run before it starts and half after it ends. vLLM is asked over HTTP, and ours in this
process. It is spared logprobs and streaming, and gets tcmalloc if that is installed.
"""

import argparse
import asyncio
import os
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes.util import find_library
from pathlib import Path
from unittest.mock import patch

import torch

from agentrl.engines.embedded.engine import EmbeddedEngine
from agentrl.engines.protocol import Request
from agentrl.engines.vllm.server import Launch, VllmServer
from agentrl.models.process import KERNEL_CACHES, tune_actor
from agentrl.sampling import Sampling
from benchmarks.limits import Machine, count_parameters
from benchmarks.workloads import GROUP_SIZE, GROUPS, MODEL

PROMPT_TOKENS, NEW_TOKENS = 300, 64
LONG_EPISODES, TURNS, TURN_TOKENS = 16, 6, 250
VLLM_PYTHON = Path(".venv/vllm/bin/python")


def draw_episodes(rng: random.Random, long: bool) -> list[list[list[int]]]:
    """For each episode, the new tokens of each turn."""
    if long:
        return [[rng.choices(range(100, 40000), k=TURN_TOKENS) for _ in range(TURNS)] for _ in range(LONG_EPISODES)]
    prompts = [[rng.randrange(100, 40000) for _ in range(PROMPT_TOKENS)] for _ in range(GROUPS)]
    return [[prompt] for prompt in prompts for _ in range(GROUP_SIZE)]


async def tokens_per_second(generate, episodes: list[list[list[int]]]) -> float:
    async def play(turns: list[list[int]]) -> None:
        context: list[int] = []
        for new in turns:
            reply = await generate(context + new)
            assert len(reply) == NEW_TOKENS
            context += new + reply

    start = time.perf_counter()
    await asyncio.gather(*map(play, episodes))
    return NEW_TOKENS * sum(map(len, episodes)) / (time.perf_counter() - start)


async def compare(machine: Machine, python: Path, rounds: int, long: bool) -> None:
    tune_actor(torch.device("cpu"))  # as a run does
    engine, threads, rng = EmbeddedEngine.load(MODEL, device="cpu"), torch.get_num_threads(), random.Random(0)
    engine._end_ids = frozenset()

    async def rates(generate, count: int) -> list[float]:
        found = [await tokens_per_second(generate, draw_episodes(rng, long)) for _ in range(count + 1)]
        return found[1:]  # the first warms up

    async def ours(prompt: list[int]) -> list[int]:
        reply = await engine.generate(Request(prompt=prompt, sampling=Sampling(max_new_tokens=NEW_TOKENS)))
        return [token.id for token in reply.tokens]

    async def theirs(prompt: list[int]) -> list[int]:
        body = {"model": MODEL, "prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 1, "ignore_eos": True}
        reply = await server.address.post("/v1/completions", body | {"return_token_ids": True})
        return reply["choices"][0]["token_ids"]

    dtype = str(machine.dtype).removeprefix("torch.")
    launch = Launch(model=MODEL, python=str(python.absolute()), max_tokens=2048, threads=threads, dtype=dtype)
    tuned = {"LD_PRELOAD": find_library("tcmalloc_minimal") or "", "VLLM_CPU_OMP_THREADS_BIND": f"0-{threads - 1}"}
    tuned |= dict.fromkeys(KERNEL_CACHES, "1024")  # their defaults
    before = await rates(ours, rounds // 2)
    with patch.dict(os.environ, tuned):
        async with VllmServer.start(launch) as server:
            peer = statistics.median(await rates(theirs, rounds))
    own = statistics.median(before + await rates(ours, rounds - len(before)))
    if long:
        print(f"long decode: {own:.0f} tokens/s, vLLM {peer:.0f}: {own / peer:.2f}x")
        return
    sampled = GROUPS * GROUP_SIZE * NEW_TOKENS
    phases = (GROUPS * PROMPT_TOKENS, 1), (sampled, NEW_TOKENS)
    least = sum(machine.generation_seconds(*phase, count_parameters(MODEL)) for phase in phases)
    print(f"decode: {own:.0f} tokens/s, vLLM {peer:.0f}: {own / peer:.2f}x (limit {sampled / least:.0f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-python", type=Path, default=VLLM_PYTHON, help="`make bench` installs it here")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--long", action="store_true")
    arguments = parser.parse_args()
    with ThreadPoolExecutor(1) as thread:  # its OpenMP team ends with it; an idle one would slow the engine's
        machine = thread.submit(Machine.measure, torch.device("cpu")).result()
    print(machine)
    asyncio.run(compare(machine, arguments.vllm_python, arguments.rounds, arguments.long))


if __name__ == "__main__":
    main()
