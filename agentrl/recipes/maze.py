"""Teach SmolLM2-135M-Instruct the way through a house, when only getting out is rewarded.

Each room has one door that leads on, and it is the same door in every house. The others lead back into the room. So an
episode that gets out has still made wrong moves, and one that does not has still made right ones.
"""

import random

from agentrl import Recipe, Session, StopReason, Task

WAY_ON = {
    "kitchen": "left",
    "bathroom": "right",
    "library": "right",
    "basement": "left",
    "attic": "right",
    "garage": "left",
    "chapel": "left",
    "stable": "right",
}
ROOMS_IN_A_HOUSE = 5
MOVES = 7
EXAMPLE = "hall left porch right yard right shed left den left loft right"


async def explore(session: Session, task: Task) -> float:
    ahead = list(task["rooms"])
    messages = [{"role": "system", "content": EXAMPLE}]
    for _ in range(MOVES):
        messages.append({"role": "user", "content": f" {ahead[0]}"})
        messages.append(await session.chat(messages))
        if messages[-1]["content"].strip() == WAY_ON[ahead[0]]:
            ahead.pop(0)
        if not ahead:
            break
    session.finish(StopReason.MAX_TURNS if ahead else StopReason.DONE)
    return float(not ahead)


def houses(count: int) -> list[Task]:
    """No two have the same rooms in the same order, so the held-out ones are never trained on."""
    rng = random.Random(0)
    found: dict[tuple[str, ...], None] = {}
    while len(found) < count:
        found[tuple(rng.sample(list(WAY_ON), ROOMS_IN_A_HOUSE))] = None
    return [{"rooms": list(rooms)} for rooms in found]


HOUSES = houses(224)
HELD_OUT = 24

recipe = Recipe(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    agent=explore,
    tasks=HOUSES[HELD_OUT:],
    eval_tasks=HOUSES[:HELD_OUT],
    # With no markup, a turn is two tokens: the room and the move.
    chat_template="{% for message in messages %}{{ message.content }}{% endfor %}",
    max_new_tokens=1,
    top_k=2,
    steps=16,
    groups_per_step=1,
    group_size=16,
    freeze_layers=24,
    learning_rate=1e-4,
)
