"""Train an agent that knows only the openai client. Start the server, and then this program:

agentrl serve calculator --train --port 8000 --out runs/served
python examples/openai_agent.py http://127.0.0.1:8000
"""

import asyncio
import json
import sys

from openai import AsyncOpenAI

from agentrl.recipes.calculator import calculator, recipe

GROUPS, GROUP_SIZE = 8, 8  # the server's --groups-per-step and --group-size
PARAMETERS = {"type": "object", "properties": {"expression": {"type": "string"}}, "required": ["expression"]}
TOOLS = [
    {"type": "function", "function": {"name": "calculator", "description": "Do arithmetic.", "parameters": PARAMETERS}}
]


async def solve(client: AsyncOpenAI, messages: list) -> str | None:
    """The agent, as it would be written for any OpenAI model."""
    messages = list(messages)
    for _ in range(2):
        completion = await client.chat.completions.create(model="any", messages=messages, tools=TOOLS)
        reply = completion.choices[0].message
        if not reply.tool_calls:
            return reply.content
        messages.append(reply)
        for call in reply.tool_calls:
            try:
                result = calculator(**json.loads(call.function.arguments))
            except Exception as error:
                result = f"Error: {error}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return None


async def episode(server: AsyncOpenAI, group: int, task: dict) -> float:
    """All that training adds: a session before the agent runs, and a reward after."""
    session = await server.post("/sessions", body={"group": str(group), "task": task}, cast_to=object)
    answer = await solve(server.with_options(base_url=session["base_url"]), task["messages"])
    reward = float(answer == task["answer"])
    await server.post(f"/sessions/{session['id']}/finish", body={"reward": reward}, cast_to=object)
    return reward


def task_of(group: int) -> dict:
    """Each step mixes the three operations, since one that is seldom seen gets unlearned."""
    tasks = recipe.tasks[group % GROUPS % 3].tasks
    return tasks[group % len(tasks)]


async def main(url: str) -> None:
    async with AsyncOpenAI(base_url=url, api_key="none") as server:
        first = GROUPS * (await server.get("/health", cast_to=object))["step"]
        while (await server.get("/health", cast_to=object))["training"]:
            groups = [group for group in range(first, first + GROUPS) for _ in range(GROUP_SIZE)]
            rewards = await asyncio.gather(*(episode(server, group, task_of(group)) for group in groups))
            print(f"reward {sum(rewards) / len(rewards):.2f}", flush=True)
            first += GROUPS


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
