"""Teach a model to look things up with your own function: agentrl train examples/custom_tool.py --out runs/staff"""

import random

from agentrl import AgentLoop, Recipe, tool
from agentrl.rewards import exact_match

NAMES = [
    f"{first} {last}" for first in ("Ada", "Ben", "Cleo", "Dev", "Eva") for last in ("Ito", "Khan", "Lund", "Moss")
]
ROOMS = dict(zip(NAMES, random.Random(0).sample(range(100, 999), len(NAMES)), strict=True))


@tool(timeout=5)
def find_room(name: str) -> int:
    """Find an employee's room.

    Args:
        name: First and last name.
    """
    return ROOMS[name]


tasks = [{"prompt": f"Which room is {name} in?", "answer": str(room)} for name, room in ROOMS.items()]

recipe = Recipe(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    agent=AgentLoop(tools=[find_room], max_turns=3, system="Look the room up, then reply with only its number."),
    reward=exact_match,
    tasks=tasks[4:],
    eval_tasks=tasks[:4],
)
