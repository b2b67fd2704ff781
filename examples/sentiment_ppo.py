"""PPO against a reward model: teach distilgpt2, which has no chat template, to continue reviews warmly.

Run it with `agentrl train examples/sentiment_ppo.py --out runs/sentiment`.
"""

import random

from agentrl import Recipe

SUBJECTS = ["film", "book", "album", "meal", "hotel", "show", "game", "play", "trip", "concert", "ending", "acting"]
OPENINGS = ["The {} was", "I thought the {}", "This {} is", "Overall, the {}", "After the {}, I", "Honestly, this {}"]
tasks = [{"prompt": opening.format(subject)} for opening in OPENINGS for subject in SUBJECTS]
random.Random(0).shuffle(tasks)

recipe = Recipe(
    model="distilbert/distilgpt2",
    reward_model="distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    tasks=tasks[16:],
    eval_tasks=tasks[:16],
    eval_samples=4,
    algorithm="ppo",
    steps=20,
    groups_per_step=16,
    group_size=2,
    max_new_tokens=12,
    learning_rate=5e-5,
    critic_learning_rate=1e-4,
    kl_coef=0.02,
)
