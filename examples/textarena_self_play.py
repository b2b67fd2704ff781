"""One model plays both sides of a TextArena game, and is evaluated against a player that moves at random.

pip install textarena
agentrl train examples/textarena_self_play.py --out runs/nim
"""

import random
from collections import defaultdict

import textarena

from agentrl import Recipe, Source

OPENINGS = [[1, 2], [2, 1], [2, 2]]
# A good player never leaves its opponent a single pile, so self-play alone would forget how to win from there.
POSITIONS = [*OPENINGS, [0, 2], [2, 0]]


class Game:
    """A game of Nim, with a conversation for each player."""

    def __init__(self, task):
        # A raw env gives a player only what is new, so each conversation just grows.
        self.env = textarena.wrappers.ActionFormattingWrapper(textarena.make("Nim-v0-raw", piles=task["piles"]))
        self.env.reset(num_players=2)
        self.conversations = defaultdict(list)
        self.is_over = False

    @property
    def player(self):
        return self.env.state.current_player_id

    async def model_moves(self, seat):
        player, news = self.env.get_observation()
        messages = self.conversations[player]
        told = [text for sender, text, _ in news if sender == textarena.GAME_ID]
        messages.append({"role": "user", "content": "\n".join(told)})
        messages.append(await seat.chat(messages))
        self.is_over, _ = self.env.step(messages[-1]["content"] or "")

    def legal_moves(self):
        piles = self.env.state.game_state["piles"]
        return [f"{pile} {count}" for pile, size in enumerate(piles) for count in range(1, size + 1)]

    def random_player_moves(self, rng):
        self.is_over, _ = self.env.step(rng.choice(self.legal_moves()))

    def rewards(self):
        """By player: 1 for the winner, and -1 for the loser. Two invalid moves in a row lose."""
        return self.env.close()[0]


async def self_play(session, task):
    game = Game(task)
    while not game.is_over:
        await game.model_moves(session.role(game.player))
    return game.rewards()


async def against_random(session, task):
    """In self-play the mean reward is 0 however well the model plays. Here it is the win rate."""
    game = Game(task)
    rng = random.Random(session.sampling.seed)
    while not game.is_over:
        if game.player == task["player"]:
            await game.model_moves(session)
        else:
            game.random_player_moves(rng)
    return float(game.rewards()[task["player"]] == 1)


matches = [{"piles": piles, "player": player} for piles in OPENINGS for player in (0, 1)]
recipe = Recipe(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    agent=self_play,
    tasks=[{"piles": piles} for piles in POSITIONS],
    eval_tasks=Source(matches, name="random", agent=against_random),
    eval_samples=64,
    groups_per_step=5,
    group_size=16,
    max_new_tokens=16,
)
