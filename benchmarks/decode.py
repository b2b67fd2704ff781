"""Generation beside vLLM's CPU build, at temperature 1, with prefill included and a cold prefix cache in each round.

`decode`: 4 random prompts of 300 tokens x 8 samples, 64 new tokens each. Stop tokens are ignored. vLLM is asked over
HTTP, and spared logprobs and streaming. Ours runs in this process. An idle vLLM polls, so half of our rounds run before
it starts and half after it ends.

`--long`: 16 episodes that share nothing but the template's opening, each 6 turns of 250 new words and up to 64 sampled
tokens. Both engines run through a recipe.

vLLM gets tcmalloc if that is installed, and its threads are bound to cores.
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
from transformers import AutoTokenizer

import agentrl
from agentrl.engines.embedded.engine import EmbeddedEngine
from agentrl.engines.protocol import Request
from agentrl.engines.vllm.server import Launch, VllmServer
from agentrl.models.process import KERNEL_CACHES, tune_actor
from agentrl.sampling import Sampling
from benchmarks.limits import Machine, count_parameters
from benchmarks.workloads import GROUP_SIZE, GROUPS, MODEL

PROMPT_TOKENS, NEW_TOKENS = 300, 64
LONG_EPISODES, TURNS, TURN_WORDS = 16, 6, 250
VLLM_PYTHON = Path(".venv/vllm/bin/python")


def tuned_for_vllm():
    cores = f"0-{torch.get_num_threads() - 1}"
    tuned = {"LD_PRELOAD": find_library("tcmalloc_minimal") or "", "VLLM_CPU_OMP_THREADS_BIND": cores}
    return patch.dict(os.environ, tuned | dict.fromkeys(KERNEL_CACHES, "1024"))  # their defaults


async def short_rates(generate, rounds: int, rng: random.Random) -> list[float]:
    """Tokens a second in each round, after one that warms up."""
    rates = []
    for _ in range(rounds + 1 if rounds else 0):
        prompts = [rng.choices(range(100, 40000), k=PROMPT_TOKENS) for _ in range(GROUPS)]
        start = time.perf_counter()
        replies = await asyncio.gather(*(generate(prompt) for prompt in prompts for _ in range(GROUP_SIZE)))
        assert all(len(reply) == NEW_TOKENS for reply in replies)
        rates.append(NEW_TOKENS * len(replies) / (time.perf_counter() - start))
    return rates[1:]


async def compare_short(dtype: str, python: Path | None, rounds: int) -> tuple[float, float | None]:
    tune_actor(torch.device("cpu"))  # as a run does
    engine, rng = EmbeddedEngine.load(MODEL, device="cpu"), random.Random(0)
    engine._end_ids = frozenset()

    async def ours(prompt: list[int]) -> list[int]:
        reply = await engine.generate(Request(prompt=prompt, sampling=Sampling(max_new_tokens=NEW_TOKENS)))
        return [token.id for token in reply.tokens]

    async def theirs(prompt: list[int]) -> list[int]:
        body = {"model": MODEL, "prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 1, "ignore_eos": True}
        reply = await server.address.post("/v1/completions", body | {"return_token_ids": True})
        return reply["choices"][0]["token_ids"]

    if not python:
        return statistics.median(await short_rates(ours, rounds, rng)), None
    launch = Launch(model=MODEL, python=str(python), max_tokens=2048, threads=torch.get_num_threads(), dtype=dtype)
    before = await short_rates(ours, rounds // 2, rng)
    with tuned_for_vllm():
        async with VllmServer.start(launch) as server:
            peer = statistics.median(await short_rates(theirs, rounds, rng))
    return statistics.median(before + await short_rates(ours, rounds - len(before), rng)), peer


def long_rate(rounds: int, **engine: str) -> float:
    """The median of the rounds' tokens a second. A round is one group, and a group of single turns warms up."""
    pieces = AutoTokenizer.from_pretrained(MODEL).get_vocab()
    words = sorted(piece[1:] for piece in pieces if piece[0] == "Ġ" and piece[1:].isascii() and piece[1:].isalpha())
    rng, moments = random.Random(0), [[] for _ in range(rounds + 1)]

    async def agent(session: agentrl.Session, task: dict) -> None:
        messages = []
        moments[task["round"]].append(time.perf_counter())
        for _ in range(TURNS if task["round"] else 1):
            messages.append({"role": "user", "content": " ".join(rng.choices(words, k=TURN_WORDS))})
            messages.append(await session.chat(messages))
        moments[task["round"]].append(time.perf_counter())

    recipe = agentrl.Recipe(
        model=MODEL,
        agent=agent,
        tasks=[{"prompt": "", "round": number} for number in range(rounds + 1)],
        group_size=LONG_EPISODES,
        episodes_at_once=LONG_EPISODES,
        max_new_tokens=NEW_TOKENS,
        max_tokens=4096,
        device="cpu",
        **engine,
    )
    episodes = agentrl.rollout(recipe)
    rates = []
    for number in range(1, rounds + 1):
        assert len(moments[number]) == 2 * LONG_EPISODES, "an episode failed"
        group = episodes[number * LONG_EPISODES : (number + 1) * LONG_EPISODES]
        sampled = sum(sum(segment.mask) for episode in group for segment in episode.segments)
        seconds = max(moments[number]) - min(moments[number])
        print(f"{engine['engine']}: {sampled} tokens in {seconds:.1f} s", flush=True)
        rates.append(sampled / seconds)
    return statistics.median(rates)


def compare_long(dtype: str, python: Path | None, rounds: int) -> tuple[float, float | None]:
    own = long_rate(rounds, engine="embedded", dtype=dtype)
    if not python:
        return own, None
    with tuned_for_vllm():
        return own, long_rate(rounds, engine="vllm", dtype=dtype, vllm_python=str(python))


def limit(machine: Machine, long: bool) -> float:
    """Tokens a second, if only the weights' products took time."""
    if long:
        turns, prompts, replies = TURNS, LONG_EPISODES * TURN_WORDS, LONG_EPISODES
    else:
        turns, prompts, replies = 1, GROUPS * PROMPT_TOKENS, GROUPS * GROUP_SIZE
    sampled, parameters = turns * replies * NEW_TOKENS, count_parameters(MODEL)
    phases = (turns * prompts, turns), (sampled, turns * NEW_TOKENS)
    return sampled / sum(machine.generation_seconds(*phase, parameters) for phase in phases)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-python", type=Path, default=VLLM_PYTHON, help="`make bench` installs it here")
    parser.add_argument("--rounds", type=int, help="by default 4, or 1 with --long")
    parser.add_argument("--long", action="store_true")
    parser.add_argument("--alone", action="store_true", help="leave vLLM out")
    arguments = parser.parse_args()
    python = None if arguments.alone else arguments.vllm_python.absolute()
    if python and not python.exists():
        parser.error(f"{python} does not exist: run `make bench`, or give --vllm-python or --alone")
    with ThreadPoolExecutor(1) as thread:  # its OpenMP team ends with it; an idle one would slow the engine's
        machine = thread.submit(Machine.measure, torch.device("cpu")).result()
    print(machine, flush=True)
    dtype = str(machine.dtype).removeprefix("torch.")  # vLLM's default is bfloat16 even where that is emulated
    if arguments.long:
        own, peer = compare_long(dtype, python, arguments.rounds or 1)
    else:
        own, peer = asyncio.run(compare_short(dtype, python, arguments.rounds or 4))
    name = "long decode" if arguments.long else "decode"
    ratio = f", vLLM {peer:.0f}: {own / peer:.2f}x" if peer else ""
    print(f"{name}: {own:.0f} tokens/s{ratio} (limit {limit(machine, arguments.long):.0f})")


if __name__ == "__main__":
    main()
