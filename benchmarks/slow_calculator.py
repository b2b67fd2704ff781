"""The calculator with the waits of `stragglers`, for `python -m benchmarks.learning stragglers`."""

from agentrl import AgentLoop
from agentrl.recipes import calculator
from benchmarks.async_training import wait_for_tool


class SlowLoop(AgentLoop):
    async def __call__(self, session, task):
        reward = await super().__call__(session, task)
        if session.in_training:
            await wait_for_tool(session)
        return reward


recipe = calculator.recipe.override(agent=SlowLoop(tools=[calculator.calculator], max_turns=2), max_lag=4)
