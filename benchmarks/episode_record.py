"""What an episode's record costs: its journal for each turn, a forking episode at ten times the turns, a screenshot.

python -m benchmarks.episode_record [--turns 20] [--repeats 5] [--shards 0]
"""

import argparse
import asyncio
import tempfile
import time
import tracemalloc
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from PIL import Image
from transformers import AutoTokenizer

from agentrl import AgentLoop, Sampling, Session
from agentrl.chat import ChatFormat
from agentrl.engines.protocol import Generation, Token
from agentrl.rewards import Rewards
from agentrl.rollouts.group import Job
from agentrl.rollouts.worker import AgentLoopWorker, Program
from agentrl.settings import Settings
from agentrl.store import Episodes, LocalStore, ShardedStore
from agentrl.trainers.stored_batch import StoredBatch, episode_rows
from tests.chat.test_images import png, qwen_vl, url_part

TEXT = "The report shows that sales in every region rose after winter prices fell. " * 4
CALL = '<tool_call>\n{"name": "read", "arguments": {"page": 1}}\n</tool_call>'


class Saying:
    """An engine that takes no time, and keeps nothing."""

    def __init__(self, chat: ChatFormat, text: str) -> None:
        ids = chat.tokenizer.encode(f"<think>\n{TEXT}\n</think>\n\n{text}<|im_end|>")
        self.tokens = [Token(each, -0.123456789, 0) for each in ids]

    async def generate(self, request, on_token=None) -> Generation:
        return Generation(tokens=list(self.tokens), finish="stop")


async def read(page: int) -> str:
    """Read a page."""
    return TEXT


async def converse(session, task) -> float:
    """Qwen3's template drops the reasoning before each user message, so every turn forks."""
    messages = []
    for _ in range(task["turns"]):
        messages.append({"role": "user", "content": TEXT})
        messages.append(await session.chat(messages))
    return 1.0


async def play(chat, agent, text, episodes, turns):
    programs = {"": Program(agent=agent, rewards=Rewards.of(None), needs_reward=False)}
    worker = AgentLoopWorker(partial(Session, Saying(chat, text), chat), episodes, programs, Settings(max_tokens=10**6))
    task = {"prompt": "Go.", "turns": turns}
    group = await worker.run_group(Job(group="g", task=task, source="", program="", size=1, sampling=Sampling(seed=0)))
    assert group.episodes["g/0"]["turns"] == turns, group.explanation
    return group


async def journal_cost(chat, turns, repeats, shards) -> None:
    seconds = {False: [], True: []}
    cpu = {False: [], True: []}
    with tempfile.TemporaryDirectory() as folder:
        async with await (ShardedStore.open(folder, shards) if shards else LocalStore.open(folder)) as store:
            for logged in [False, True] * (repeats + 1):
                store.outlasts_a_kill = logged
                start = time.perf_counter(), time.process_time()
                await play(chat, AgentLoop(tools=[read], max_turns=turns), CALL, Episodes(store), turns)
                seconds[logged].append((time.perf_counter() - start[0]) / turns)
                cpu[logged].append((time.process_time() - start[1]) / turns)
    plain, logged = (median(seconds[each][1:]) for each in (False, True))
    tokens = len(Saying(chat, CALL).tokens)
    print(f"a turn of {tokens} sampled tokens and a tool call, with an engine and a tool that take no time:")
    print(f"  {plain * 1e3:.2f} ms without the journal, {logged * 1e3:.2f} ms with it")
    print(
        "  of CPU in this process: {:.2f} ms and {:.2f} ms".format(*(median(each[1:]) * 1e3 for each in cpu.values()))
    )
    print(f"  that is under 5% of any turn that takes over {(logged - plain) * 20e3:.0f} ms")


async def forking_cost(chat, turns, traced) -> tuple[float, int, int]:
    """From the session to the trainer's batch: CPU seconds, stored bytes, and peak bytes if `traced`."""
    with tempfile.TemporaryDirectory() as folder:
        async with await LocalStore.open(folder) as store:
            if traced:
                tracemalloc.start()
            start = time.process_time()
            group = await play(chat, converse, TEXT, Episodes(store), turns)
            batch = await StoredBatch(rows=episode_rows([group]), episodes=Episodes(store)).read()
            seconds = time.process_time() - start
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            assert len(batch.segments) == turns
            return seconds, (await store.stats()).bytes, peak


async def screenshot_cost(grain: int, steps: int = 80) -> None:
    """Each step's episode is shown a new screenshot, and leaves memory as it does when it has been trained on.

    Memory is read over the last 20 steps, when the bounded cache of processed images is full.
    """
    chat = ChatFormat(qwen_vl("qwen2_5_vl"))
    file_bytes = 0
    held = []
    with tempfile.TemporaryDirectory() as folder:
        async with await LocalStore.open(folder) as store:
            episodes = Episodes(store)
            tracemalloc.start()
            for step in map(str, range(steps)):
                shot = Image.effect_noise((grain, grain), 20).resize((512, 512), Image.Resampling.NEAREST)
                file_bytes += len(file := png(shot.convert("RGB")))
                session = Session(Saying(chat, "Done."), chat)
                await session.chat([{"role": "user", "content": [url_part(file)]}])
                await episodes.put(step, session.trajectory(), {}, {"group": step})
                await episodes.spill([step])
                held.append(tracemalloc.get_traced_memory()[0])
            tracemalloc.stop()
        stored = sum(path.stat().st_size for path in Path(folder).iterdir())
    print(f"an episode with a 512x512 screenshot of {file_bytes / steps / 1e3:.0f} kB:")
    print(f"  {stored / file_bytes:.2f} times that on disk, {(held[-1] - held[-21]) / 20e3:.0f} kB stay in memory")


async def main(turns: int, repeats: int, shards: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", model_max_length=10**6)
    tokenizer.chat_template = (Path(find_spec("trl").origin).parent / "chat_templates" / "qwen3.jinja").read_text()
    chat = ChatFormat(tokenizer)
    await journal_cost(chat, turns, repeats, shards)
    await forking_cost(chat, 50, traced=False)  # the template's trials
    print(f"a forking episode:\n{'turns':>7}{'CPU ms':>10}{'stored kB':>11}{'peak kB':>10}")
    rows = []
    for count in (turns, 10 * turns):
        seconds = min([(await forking_cost(chat, count, traced=False))[0] for _ in range(repeats)])
        _, stored, peak = await forking_cost(chat, count, traced=True)
        rows.append((seconds, stored, peak))
        print(f"{count:>7}{seconds * 1e3:>10.0f}{stored / 1e3:>11.0f}{peak / 1e3:>10.0f}")
    print("  ratio{:>10.1f}{:>11.1f}{:>10.1f}".format(*(long / short for short, long in zip(*rows, strict=True))))
    for grain in (128, 512):  # a plain page, and one as detailed as a photograph
        await screenshot_cost(grain)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name, default in (("turns", 20), ("repeats", 5), ("shards", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    asyncio.run(main(**vars(parser.parse_args())))
