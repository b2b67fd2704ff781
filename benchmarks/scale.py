"""The costs that bound a large run: of the driver, a shard, a vLLM replica's client and the weights."""

import argparse
import asyncio
import contextlib
import os
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import torch

import agentrl
from agentrl.cluster import ray_cluster
from agentrl.engines.vllm.client import Client
from agentrl.engines.vllm.engine import VllmEngine
from agentrl.engines.vllm.model_facts import ModelFacts
from agentrl.models.checkpoint import write_checkpoint
from agentrl.store import ShardedStore
from benchmarks.store import DTYPES, token_rows
from tests.commands.toy import toy_recipe
from tests.engines.contract import request, save_model
from tests.vllm.recording import ASKED, Playback

GROUPS, GROUP_SIZE, STEPS = 32, 8, 6


def processor_seconds() -> Counter[str]:
    seconds = Counter(driver=time.process_time())
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            for kind in ("Worker", "Shard"):
                seconds[kind.lower()] += sum(child.cpu_times()[:2]) * (f"ray::{kind}" in str(child.cmdline()))
    return seconds


def episodes(model: str, folder: Path) -> None:
    """A whole training loop on episodes of a few tokens. The first step, which warms up, is left out."""
    marks = []
    sizes = {"groups_per_step": GROUPS, "group_size": GROUP_SIZE, "steps": STEPS, "checkpoint_every": 1}
    recipe = toy_recipe(model, eval_tasks=None, on_metrics=lambda _: marks.append(processor_seconds()), **sizes)
    with contextlib.redirect_stdout(None):
        agentrl.train(recipe, folder, workers=1, ranks=1, learning_rate=0.0, device="cpu")
    count = (len(marks) - 1) * GROUPS * GROUP_SIZE
    print(*(f"{kind} {s / count * 1e3:.2f} ms" for kind, s in (marks[-1] - marks[0]).items()), "an episode")


async def store(folder: Path, rows: int = 1024, tokens: int = 8192) -> None:
    """One shard, with its log, takes rows one by one and gives them back in batches."""
    row, keys = token_rows([tokens], DTYPES), [str(number) for number in range(rows)]
    async with await ShardedStore.open(folder, shards=1) as sharded:
        await sharded.put(["warm"], row)
        before = processor_seconds()["shard"]
        for first in range(0, rows, 16):
            await asyncio.gather(*(sharded.put([key], row) for key in keys[first : first + 16]))
        for first in range(0, rows, 64):
            await sharded.get(keys[first : first + 64])
        seconds = processor_seconds()["shard"] - before
    print(f"shard: {seconds / rows * 1e3:.2f} ms to put and get a row of {tokens} tokens")


async def client(model: str, replies: int = 256) -> None:
    """Recorded tokens, as many in an event as each request asks for, from a server on another thread."""
    started, stop = asyncio.get_running_loop().create_future(), []

    async def serve() -> None:
        async with Playback.start() as playback:
            started.get_loop().call_soon_threadsafe(started.set_result, playback)
            while not stop:
                await asyncio.sleep(0.1)

    serving = asyncio.create_task(asyncio.to_thread(asyncio.run, serve()))
    playback = await started
    engine, costs = await VllmEngine.connect(Client(playback.url), ModelFacts.load(model)), {}
    for tokens in (1, 500):
        playback.exchanges["reply"]["reply"] = playback.exchanges["reply"]["reply"][:1] * tokens
        playback.pause, start = 0.02, time.thread_time()
        await asyncio.gather(*(engine.generate(request(ASKED.prompt, tokens)) for _ in range(replies)))
        costs[tokens] = (time.thread_time() - start) / replies
    print(f"vLLM client: {costs[1] * 1e3:.1f} ms a request, {(costs[500] - costs[1]) / 499 * 1e6:.0f} us a token")
    print(f"vLLM client: {500 / costs[500]:,.0f} tokens a second of one core, in replies of 500")
    stop.append(True)
    await serving


def weights(folder: Path, gigabytes: int = 3) -> None:
    tensor, start = torch.randn(2**13, 2**13).bfloat16(), time.perf_counter()
    count = gigabytes * 10**9 // tensor.nbytes
    write_checkpoint(folder, ((str(number), tensor) for number in range(count)))
    written = time.perf_counter() - start
    os.sync()
    rates = [count * tensor.nbytes / 1e9 / seconds for seconds in (written, time.perf_counter() - start)]
    print("weights: {:.2f} GB/s written, {:.2f} GB/s until they are on the disk".format(*rates))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="where the weights are written; use the run folder's storage")
    parser.add_argument("--only-client", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        toy = save_model(Path(scratch, "contract"))
        asyncio.run(client(toy))
        if not options.only_client:
            weights(Path(scratch))
            with ray_cluster():
                asyncio.run(store(Path(scratch, "store")))
                episodes(toy, Path(scratch, "run"))
