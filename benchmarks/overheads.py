"""What agentrl itself costs around an agent, at a usual size and at ten times that: in Python, over HTTP, as a command.

The engine is scripted and takes no time, and the template is Qwen3.5's. A coding agent has 20 tools and a long system
prompt, and its prompt reaches 30,000 tokens at turn 50. Its client is in the server's process, and is timed with it.
The commands run on a random model of 2 layers and width 32.
"""

import argparse
import asyncio
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from functools import cache, partial
from importlib.resources import files
from pathlib import Path
from statistics import median

from transformers import AutoTokenizer

from agentrl import AgentLoop, ChatFormat, Sampling, Session, tool
from agentrl.engines.protocol import Generation, Token
from agentrl.envs import HarborEnv
from agentrl.rewards import Rewards
from agentrl.rollouts.constraints import grammar_for
from agentrl.rollouts.group import Job
from agentrl.rollouts.worker import AgentLoopWorker, Program
from agentrl.server.dispatcher import Dispatcher
from agentrl.server.limits import Limits
from agentrl.server.listener import Listener
from agentrl.server.standalone import run_standalone
from agentrl.settings import Settings
from agentrl.store import Episodes, LocalStore
from agentrl.store.journal import JOURNALS
from benchmarks.server import Client
from benchmarks.workloads import MODEL, random_model

TEMPLATE = (files("trl") / "chat_templates/qwen3_5_think.jinja").read_text()
WORDS = ["return", "value", "file", "the", "test", "self", "error", "line", "import", "name", "(", ")", "=", "in"]
RECIPE = """import random
import agentrl
tasks = [{"prompt": f"What is {number} + 1?"} for number in range(100)]
recipe = agentrl.Recipe(model=%r, tasks=tasks, reward=lambda *_: random.random(), steps=1, max_new_tokens=8)
"""

rng = random.Random(0)


def text(words: int) -> str:
    return " ".join(rng.choices(WORDS, k=words))


def schema(fields: int) -> dict:
    """Its names are new, so no cache has it."""
    kinds = [{"type": "string"}, {"type": "integer", "minimum": 0}, {"type": "array", "items": {"enum": WORDS[:4]}}]
    named = {f"field{rng.getrandbits(20)}": kinds[at % 3] | {"description": text(20)} for at in range(fields)}
    return {"type": "object", "properties": named, "required": [*named], "additionalProperties": False}


def functions(count: int) -> list[dict]:
    """The first is the one that the engine calls."""
    write = {"name": "write", "description": text(80), "parameters": {"properties": {"text": {"type": "string"}}}}
    return [write] + [{"name": f"tool{n}", "description": text(80), "parameters": schema(4)} for n in range(count - 1)]


@cache
def chat_format() -> ChatFormat:
    tokenizer = AutoTokenizer.from_pretrained(MODEL, model_max_length=10**7)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"])
    return ChatFormat(tokenizer, chat_template=TEMPLATE)


class Engine:
    """It always thinks, and then calls `write` with a text of so many words. A streamed token comes alone."""

    def __init__(self, words: int = 60) -> None:
        self.arguments = {"text": text(words)}
        call = f"<function=write>\n<parameter=text>\n{self.arguments['text']}\n</parameter>\n</function>"
        reply = f"{text(30)}\n</think>\n\n<tool_call>\n{call}\n</tool_call><|im_end|>"
        self.tokens = [Token(each, -0.123456789, 0) for each in chat_format().tokenizer.encode(reply)]
        self.calls = 0

    async def generate(self, request, on_token) -> Generation:
        self.calls += 1
        for token in self.tokens:
            on_token(token)
            if request.streamed:
                await asyncio.sleep(0)
        return Generation(tokens=list(self.tokens), finish="stop")


async def timed(work: Awaitable) -> float:
    start = time.perf_counter()
    await work
    return time.perf_counter() - start


@asynccontextmanager
async def working(folder: Path, engine: Engine, agent=None) -> AsyncIterator[AgentLoopWorker]:
    programs = {"": Program(agent=agent, rewards=Rewards.of(None), needs_reward=False)}
    settings = Settings(max_tokens=10**6, max_new_tokens=10**5)
    async with await LocalStore.open(folder / "store") as store:
        yield AgentLoopWorker(partial(Session, engine, chat_format()), Episodes(store), programs, settings)


def job(size: int = 1) -> Job:
    return Job(group="g", task={"prompt": "Go."}, source="", program="", size=size, sampling=Sampling(seed=0))


@asynccontextmanager
async def serving(folder: Path, engine: Engine):
    """Gives the port and the sessions."""
    listener = Listener.bind("127.0.0.1", 0)
    dispatcher = Dispatcher(model=MODEL, limits=Limits())
    async with working(folder, engine) as worker, run_standalone(listener, dispatcher, worker, jobs={}) as sessions:
        yield int(listener.url.rpartition(":")[2]), sessions


async def coding_session(port: int, engine: Engine, api: str, turns: int, *, stream: bool = False) -> list[float]:
    """The seconds of each call. The session stays open."""
    client = Client("coder", api, stream, functions(20))
    client.history[0]["content"] = text(2000)
    await client.open(port)
    seconds = [await timed(client.exchange("write", engine.arguments, text(320))) for _ in range(turns)]
    client.writer.close()
    return seconds


async def load_template(folder: Path, tools: int) -> float:
    chat = ChatFormat(chat_format().tokenizer, chat_template=f"{TEMPLATE}{{# compiled afresh for {folder} #}}")
    return await timed(asyncio.to_thread(chat.check, functions(tools)))


async def compile_grammar(folder: Path, size: int, *, strict_tools: bool, again: bool = False) -> float:
    tools = [{"function": each | {"strict": True}} for each in functions(size + 1)[1:]] if strict_tools else []
    sampling = Sampling(json_schema=None if strict_tools else schema(size))
    seconds = [await timed(grammar_for(chat_format(), sampling, tools, "auto", "<think>\n")) for _ in range(2)]
    return seconds[again]


async def late_call(folder: Path, turns: int, api: str) -> float:
    async with serving(folder, engine := Engine()) as (port, sessions):
        seconds = await coding_session(port, engine, api, turns)
        [conversation] = sessions.directory.open.values()
        assert len(conversation.session.trajectory().segments) == 1
    return median(seconds[-5:])


async def streamed_call(folder: Path, words: int, api: str) -> float:
    async with serving(folder, engine := Engine(words)) as (port, _):
        return (await coding_session(port, engine, api, 2, stream=True))[-1]


async def restart(folder: Path, count: int) -> float:
    """Until the port answers. The sessions are copies of one."""
    async with serving(folder, engine := Engine()) as (port, sessions):
        await coding_session(port, engine, "chat/completions", 20)
    async with await LocalStore.open(folder / "store") as store:
        [cells] = await store.get_cells(list(sessions.directory.open), None, partition=JOURNALS)
        for number in range(1, count):
            await store.put_cells([f"{number:032}"], [cells], partition=JOURNALS, tags=None)
    start = time.perf_counter()
    async with serving(folder, engine) as (_, sessions):
        assert len(sessions.directory.open) == count
        return time.perf_counter() - start


async def long_episode(folder: Path, turns: int, *, resumed: bool) -> float:
    output = text(320)

    async def write(**_: object) -> str:
        return output

    agent = AgentLoop(tools=[tool(write, schema=each) for each in functions(20)], max_turns=turns)
    async with working(folder, engine := Engine(), agent) as worker:
        seconds = [await timed(worker.run_episode(job(), 0)) for _ in range(1 + resumed)]
    assert engine.calls == turns
    return seconds[-1]


async def roles(folder: Path, seats: int) -> float:
    async def agent(session, task) -> dict[int, float]:
        for seat in range(seats):
            messages = []
            for _ in range(5):
                messages.append({"role": "user", "content": text(50)})
                messages.append(await session.role(seat).chat(messages))
        return {seat: rng.random() for seat in range(seats)}

    async with working(folder, Engine(), agent) as worker:
        seconds = await timed(worker.run_group(job(8)))
        assert len(await worker.episodes.tags()) == 8 * seats
    return seconds


def write_harbor_task(folder: Path, file_count: int) -> None:
    contents = {"task.toml": "[environment]\ncpus = 1\n", "instruction.md": text(200)}
    contents["tests/test.sh"] = "#!/bin/bash\ntest -e done && echo 1 > /logs/verifier/reward.txt\n"
    for name, content in (contents | {f"environment/{n}.py": text(500) for n in range(file_count)}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


async def list_harbor_tasks(folder: Path, count: int) -> float:
    for number in range(count):
        write_harbor_task(folder / str(number), 1)
    return await timed(asyncio.to_thread(HarborEnv.tasks, folder))


async def play_harbor_task(folder: Path, file_count: int) -> float:
    async def play() -> None:
        async with HarborEnv() as env:
            await env.reset(task)
            await env.bash("touch done")
            assert await env.score() == 1

    write_harbor_task(folder, file_count)
    [task] = HarborEnv.tasks(folder)
    return median([await timed(play()) for _ in range(3)])


APIS = ("chat/completions", "responses", "messages")
CASES = {
    "load a template, with 10 tools": (load_template, 10),
    "compile a schema of 10 fields": (partial(compile_grammar, strict_tools=False), 10),
    "compile 10 strict tools": (partial(compile_grammar, strict_tools=True), 10),
    "a later call with 10 strict tools": (partial(compile_grammar, strict_tools=True, again=True), 10),
    **{f"a call to {api} at turn 50": (partial(late_call, api=api), 50) for api in APIS},
    **{f"stream a tool call of 1000 tokens on {api}": (partial(streamed_call, api=api), 1000) for api in APIS},
    "restart a server with 10 sessions of 20 turns": (restart, 10),
    "play an episode of 50 turns": (partial(long_episode, resumed=False), 50),
    "resume an episode of 50 turns": (partial(long_episode, resumed=True), 50),
    "a group of 8 with 2 roles of 5 turns": (roles, 2),
    "list 100 Harbor tasks": (list_harbor_tasks, 100),
    "start and score a Harbor task of 100 files": (play_harbor_task, 100),
}


async def time_cases(only: str) -> None:
    for name, (case, usual) in CASES.items():
        if only in name:
            seconds = []
            for size in (max(2, usual // 5), usual, 10 * usual):  # the first warms up
                with tempfile.TemporaryDirectory() as folder:
                    seconds.append(await case(Path(folder), size))
            print(f"{name:52}{1e3 * seconds[1]:10.1f} ms{1e3 * seconds[2]:10.1f} ms", flush=True)


def time_command(*words: object) -> float:
    """Until it ends. A server is timed until it says that it serves."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "agentrl", *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        lines = []
        for line in process.stdout:
            lines.append(line)
            if line.startswith("serving"):
                process.kill()
                return time.perf_counter() - start
    assert process.returncode == 0, "".join(lines)
    return time.perf_counter() - start


def time_commands(folder: Path) -> None:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
    model = random_model(folder / "model", **sizes, num_attention_heads=2, num_key_value_heads=1)
    recipe = folder / "recipe.py"
    recipe.write_text(RECIPE % str(model))
    runs = {groups: folder / f"run{groups}" for groups in (4, 40)}
    train = [("train", recipe, "--out", run, "--groups-per-step", groups) for groups, run in runs.items()]
    checkpoint = runs[4] / "checkpoints" / "step-1"
    commands = {
        "--help": [("--help",)],
        "plan": [("plan", recipe, "--gpus", 1, "--gpu-gb", 80)],
        "check": [("check", recipe)],
        "train one step of 32 episodes": train,
        "train again, with nothing left": train[:1],
        "rescore 32 episodes": [("rescore", recipe, run, "--out", f"{run}-rescored") for run in runs.values()],
        "export 32 episodes": [("export", run, f"{run}.parquet") for run in runs.values()],
        "serve": [("serve", "--model", model, "--port", 0, "--out", folder / "served")],
        "serve a checkpoint": [("serve", "--model", checkpoint, "--port", 0, "--out", folder / "served-step")],
    }
    for name, each in commands.items():
        print(f"{'agentrl ' + name:52}" + "".join(f"{time_command(*words):10.2f} s " for words in each), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="the cases whose names hold this, or `commands`")
    only = parser.parse_args().only
    print(f"{'':52}{'usual':>13}{'ten times':>13}")
    asyncio.run(time_cases(only))
    if only in "commands":
        with tempfile.TemporaryDirectory() as scratch:
            time_commands(Path(scratch))
