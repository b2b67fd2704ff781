"""What a workspace costs: starting on a large repository, a warm call of its tool, and many at once."""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from agentrl.tools import Tool, Toolbox, ToolContext, Workspace

FILE_BYTES = 20 * 2**10
FILES_PER_FOLDER = 50


def make_repository(folder: Path, megabytes: int) -> None:
    rng = random.Random(0)
    for number in range(megabytes * 2**20 // FILE_BYTES):
        path = folder / f"package{number // FILES_PER_FOLDER}" / f"module{number}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(rng.randbytes(FILE_BYTES))


async def bash(tools: list[Tool], context: ToolContext, command: str) -> str:
    call = {"id": "1", "function": {"name": "bash", "arguments": json.dumps({"command": command})}}
    return (await Toolbox(tools, context, Counter()).answer([call]))[0]["content"]


async def timed(tools: list[Tool], context: ToolContext, command: str, output: str) -> float:
    start = time.perf_counter()
    reply = await bash(tools, context, command)
    assert reply == output, reply
    return 1000 * (time.perf_counter() - start)


def report(name: str, times: list[float]) -> None:
    print(f"{name:<36} median {statistics.median(times):7.2f} ms   slowest {max(times):7.2f} ms   ({len(times)} times)")


async def many_at_once(tools: list[Tool], count: int) -> None:
    """Each changes the same file and leaves a job running. All are alive before any is checked."""
    contexts = [ToolContext() for _ in range(count)]
    start = time.perf_counter()
    change = "echo {} > package0/module0.py; sleep 600 &"
    await asyncio.gather(*(bash(tools, each, change.format(at)) for at, each in enumerate(contexts)))
    started = time.perf_counter()
    replies = await asyncio.gather(
        *(bash(tools, each, "cat package0/module0.py; jobs -r | wc -l") for each in contexts)
    )
    answered = time.perf_counter()
    assert replies == [f"{at}\n1" for at in range(count)], replies
    processes = psutil.Process().children(recursive=True)
    megabytes = sum(each.memory_full_info().pss for each in processes) / count / 2**20
    closing = time.perf_counter()
    await asyncio.gather(*(each.aclose() for each in contexts))
    assert not psutil.Process().children(recursive=True)
    print(
        f"{count} at once: started in {started - start:.1f} s, all answered in {answered - started:.2f} s, "
        f"closed in {time.perf_counter() - closing:.1f} s, {megabytes:.1f} MB each"
    )


async def main(megabytes: int, count: int, repeats: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        make_repository(Path(folder), megabytes)
        tools = await Workspace(folder=folder).list_tools()
        size = ("wc -c < package0/module0.py", str(FILE_BYTES))
        starts = []
        for _ in range(repeats):
            context = ToolContext()
            starts.append(await timed(tools, context, *size))
            await context.aclose()
        report(f"start on {megabytes} MB, and one command", starts)

        context = ToolContext()
        await bash(tools, context, "true")
        for name, command in (("a builtin", ("echo hi", "hi")), ("a program", size)):
            report(f"warm command, {name}", [await timed(tools, context, *command) for _ in range(20 * repeats)])
        await context.aclose()
        await many_at_once(tools, count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--at-once", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=30)
    options = parser.parse_args()
    asyncio.run(main(options.megabytes, options.at_once, options.repeats))
