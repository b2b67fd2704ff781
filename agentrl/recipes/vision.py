"""Teach stock SmolVLM-256M-Instruct to open a box with a tool, and to name the colour of the smaller shape in it."""

import json
import random

from PIL import Image, ImageDraw

from agentrl import AgentLoop, Recipe, Task, ToolContext
from agentrl.rewards import exact_match

COLOURS = ["red", "green", "blue", "yellow", "purple", "orange"]
SIDE = 256


def draw(colour: str, seed: int) -> Image.Image:
    """A small polygon of this colour beside a large one of another. All else follows from the seed."""
    rng = random.Random(seed)
    picture = Image.new("RGB", (SIDE, SIDE), "white")
    distraction = rng.choice([other for other in COLOURS if other != colour])
    columns = rng.sample([SIDE // 4, 3 * SIDE // 4], 2)
    for fill, radius, column in zip(
        (colour, distraction), (rng.randint(16, 28), rng.randint(52, 64)), columns, strict=True
    ):
        centre = column, rng.randint(radius, SIDE - radius)
        ImageDraw.Draw(picture).regular_polygon((centre, radius), rng.randint(3, 8), rng.randrange(360), fill=fill)
    return picture


def open_box(box: int, context: ToolContext) -> Image.Image | str:
    """See what is in a box."""
    task = context.task
    return draw(task["answer"], task["picture"]) if box == task["box"] else "That box is empty."


def question(box: int) -> dict[str, str]:
    return {"role": "user", "content": f"What color is the smaller shape in box {box}?"}


CALL = {"name": "open_box", "arguments": json.dumps({"box": 4})}
PICTURE = {"type": "image", "image": draw("black", -1)}
WORKED_EXAMPLE = [
    question(4),
    {"role": "assistant", "content": "", "tool_calls": [{"id": "example", "type": "function", "function": CALL}]},
    {"role": "tool", "tool_call_id": "example", "name": "open_box", "content": [PICTURE]},
    {"role": "assistant", "content": "black"},
]


def puzzle(number: int) -> Task:
    """The box says nothing of the colour, so guessing is right one time in six."""
    box = random.Random(f"box {number}").randint(1, 9)
    answer = COLOURS[number % len(COLOURS)]
    return {"messages": [*WORKED_EXAMPLE, question(box)], "box": box, "picture": number, "answer": answer}


recipe = Recipe(
    model="HuggingFaceTB/SmolVLM-256M-Instruct",
    processor_kwargs={"do_image_splitting": False},
    agent=AgentLoop(tools=[open_box], max_turns=2),
    reward=exact_match,
    tasks=[puzzle(number) for number in range(24, 624)],
    eval_tasks=[puzzle(number) for number in range(24)],
    steps=12,
    max_new_tokens=20,
    learning_rate=2e-5,
)
