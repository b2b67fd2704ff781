"""Train an agent that is written on the OpenAI Agents SDK: agentrl train examples/agents_sdk.py --out runs/sdk"""

from agents import Agent, MaxTurnsExceeded, ModelBehaviorError, OpenAIResponsesModel, RunConfig, Runner, function_tool
from openai import AsyncOpenAI

from agentrl import Recipe
from agentrl.recipes.calculator import HELD_OUT, TASKS, calculator

INSTRUCTIONS = "Use the calculator, then answer with the number only."
WORKED_EXAMPLE = [
    {"role": "user", "content": "A hall has 37 rows of 52 seats. How many seats are there?"},
    {"type": "function_call", "call_id": "example", "name": "calculator", "arguments": '{"expression": "37 * 52"}'},
    {"type": "function_call_output", "call_id": "example", "output": "1924"},
    {"role": "assistant", "content": "1924"},
]


async def agent(session, task) -> float:
    async with AsyncOpenAI(base_url=session.base_url, api_key="none") as client:
        model = OpenAIResponsesModel("any", client)
        solver = Agent(name="solver", instructions=INSTRUCTIONS, tools=[function_tool(calculator)], model=model)
        private = RunConfig(tracing_disabled=True)  # or the SDK uploads every episode to OpenAI
        try:
            result = await Runner.run(solver, [*WORKED_EXAMPLE, task["messages"][-1]], max_turns=2, run_config=private)
        except (MaxTurnsExceeded, ModelBehaviorError):
            return 0.0  # The model's own mistakes are scored. Any other error leaves the episode out of training.
    return float(result.final_output == task["answer"])


recipe = Recipe(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    agent=agent,
    tasks=TASKS[HELD_OUT:],
    eval_tasks=TASKS[:HELD_OUT],
    steps=16,
    max_new_tokens=32,
    learning_rate=2e-5,
)
