"""A waiter learns to ask what a customer wants. The same model plays the customer, in a seat that is not trained.

agentrl train examples/simulated_user.py --out runs/waiter
"""

from functools import partial
from itertools import product

from agentrl import AgentLoop, Recipe, Step

WAITER = "You are a waiter. Find out the customer's drink and its size, and then place the order."
CUSTOMER = "You are a customer who wants a {size} {drink}. Answer the waiter in a few words. Say only what is asked."
GREETING = "Hello, I would like something to drink."


class Cafe:
    def __init__(self, customer):
        self.customer = customer
        self.ordered = None
        self.tools = [self.order]

    def reset(self, task):
        self.wanted = task["drink"], task["size"]
        # The customer's own conversation, in which the waiter is the user. The waiter never sees it.
        self.heard = [{"role": "system", "content": CUSTOMER.format(**task)}]
        return GREETING

    def order(self, drink: str, size: str) -> str:
        """Place the order. The size is small or large."""
        self.ordered = drink.lower(), size.lower()
        return "Ordered."

    async def step(self, message):
        if self.ordered:
            return Step(reward=self.out_of_turns(), done=True)
        self.heard.append({"role": "user", "content": message["content"] or "..."})
        self.heard.append(await self.customer.chat(self.heard))
        return Step(self.heard[-1]["content"] or "...", reward=0)

    def out_of_turns(self):
        return float(self.ordered == self.wanted)


async def agent(session, task):
    cafe = partial(Cafe, session.role("customer", train=False))
    # A step waits for the model here, so the episode's own deadline is the only one that it needs.
    return await AgentLoop(env=cafe, system=WAITER, max_turns=6, env_timeout=1800)(session, task)


recipe = Recipe(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    agent=agent,
    tasks=[{"drink": drink, "size": size} for drink, size in product(("tea", "coffee", "juice"), ("small", "large"))],
    max_new_tokens=48,
)
