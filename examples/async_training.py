"""Keep training while a slow tool runs: agentrl train examples/async_training.py --out runs/async

This is the bundled calculator recipe with a calculator that now and then takes seconds. Stop it with Ctrl-C, or kill
any of its processes, and the same command goes on. It needs the `ray` extra, or `--workers 0 --shards 0`.
"""

import asyncio
import random

from agentrl import AgentLoop, tool
from agentrl.recipes import calculator


@tool(name="calculator", timeout=30)
async def slow_calculator(expression: str) -> str:
    """Do arithmetic."""
    await asyncio.sleep(min(20, random.lognormvariate(-1, 1.5)))
    return calculator.calculator(expression)


recipe = calculator.recipe.override(
    agent=AgentLoop(tools=[slow_calculator], max_turns=2),
    max_lag=2,  # sampling runs up to two steps ahead of training, and a slow group joins a later step
    workers=2,
    shards=2,
)
