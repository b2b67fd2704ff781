"""The cost of a call to the Python tool, beside starting an unsandboxed interpreter for each call."""

import asyncio
import json
import statistics
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable

from agentrl.tools import PythonSandbox, Toolbox, ToolContext

CODE, OUTPUT = "print(sum(range(1000)))", "499500"
CALL = {"id": "1", "function": {"name": "python", "arguments": json.dumps({"code": CODE})}}


async def measure(name: str, run: Callable[[], Awaitable[str]], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        output = await run()
        times.append(1000 * (time.perf_counter() - start))
        assert output == OUTPUT, output
    median = statistics.median(times)
    print(f"{name:<42} median {median:6.2f} ms   slowest {max(times):6.2f} ms   ({repeats} calls)")
    return median


async def main() -> None:
    tools = await PythonSandbox().list_tools()

    async def call(context: ToolContext) -> str:
        return (await Toolbox(tools, context, Counter()).answer([CALL]))[0]["content"]

    async def episode() -> str:
        context = ToolContext()
        output = await call(context)
        await context.aclose()
        return output

    async def fresh_interpreter() -> str:
        process = await asyncio.create_subprocess_exec(sys.executable, "-S", "-c", CODE, stdout=asyncio.subprocess.PIPE)
        return (await process.communicate())[0].decode().strip()

    baseline = await measure("fresh `python -S`, no sandbox", fresh_interpreter, 30)
    await measure("sandbox: start, one call, stop", episode, 30)
    context = ToolContext()
    await call(context)
    warm = await measure("sandbox: warm call", lambda: call(context), 1000)
    await context.aclose()
    print(f"a warm call is {baseline / warm:.0f}x faster than a fresh interpreter")


if __name__ == "__main__":
    asyncio.run(main())
