"""A game with state and a reward on every turn: agentrl train examples/guessing_game.py --out runs/game"""

import random
import re

from agentrl import AgentLoop, Recipe
from agentrl.envs import Step


class GuessingGame:
    def reset(self, task, seed):
        # Episodes of a group share the seed, so they are compared on the same secret.
        self.secret = random.Random(seed).randint(1, task["highest"])
        return f"I am thinking of a number from 1 to {task['highest']}. Reply with one guess."

    def step(self, message):
        guess = re.search(r"\d{1,9}", message["content"])
        if guess is None:
            return Step("Reply with a number.", reward=-0.2)
        if int(guess[0]) == self.secret:
            return Step(reward=1.0, done=True)
        return Step("Higher." if int(guess[0]) < self.secret else "Lower.", reward=-0.1)


recipe = Recipe(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    agent=AgentLoop(env=GuessingGame, max_turns=5),
    tasks=[{"highest": highest} for highest in range(4, 20)],
)
