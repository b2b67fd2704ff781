"""A training step with each feature, at a usual size and at ten times that.

The model is a random one of 11M parameters with a real tokenizer, so that agentrl's own costs show beside the model's.
`work` is what the tree needs: the weights' products for each distinct token, and attention to each one's ancestors.
"""

import argparse
import contextlib
import io
import random
import tempfile
from importlib.resources import files
from pathlib import Path

from PIL import Image

import agentrl
from agentrl.store import read_episodes
from benchmarks.limits import count_parameters, distinct_depths
from benchmarks.workloads import MODEL, random_model

WIDTH, LAYERS = 192, 4
SIZES = {"hidden_size": WIDTH, "intermediate_size": 512, "num_hidden_layers": LAYERS, "head_dim": 64}
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
THINKING = {"chat_template": (files("trl") / "chat_templates/qwen3.jinja").read_text()}
CASES = {
    "episodes, 32 and 320": ({}, {"groups_per_step": 40}),
    "turns with long outputs, 3 and 32": ({"groups_per_step": 1, "turns": 3, "words": 150}, {"turns": 32}),
    "turns that fork, 3 and 32": ({"groups_per_step": 1, "turns": 3, **THINKING}, {"turns": 32}),
    "images, 32 and 320 episodes": ({"pictures": True}, {"groups_per_step": 40}),
    "ppo, 32 and 320 episodes": ({"algorithm": "ppo", "kl_coef": 0.01}, {"groups_per_step": 40}),
    "lora, 32 and 320 episodes": ({"lora_rank": 16}, {"groups_per_step": 40}),
}


def text(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(["red", "lake", "seven", "under", "paper", "north", "slow", "glass"], k=words))


async def agent(session, task):
    """A random model calls no tools, so each reply gets an output of its own. No group can be skipped."""
    rng, content = random.Random(session.sampling.seed), task["prompt"]
    if task["pictures"]:
        picture = Image.new("RGB", (64, 64), task["colour"])
        content = [{"type": "image", "image": picture}, {"type": "text", "text": content}]
    messages = [{"role": "user", "content": content}]
    for _ in range(task["turns"]):
        messages += [await session.chat(messages), {"role": "user", "content": text(rng, task["words"])}]
    return rng.random()


def make_recipe(folder: Path, turns: int = 2, words: int = 20, pictures: bool = False, **settings) -> agentrl.Recipe:
    rng, shape = random.Random(0), {"turns": turns, "words": words, "pictures": pictures}
    tasks = [{"prompt": text(rng, 200), "colour": rng.randrange(2**24), **shape} for _ in range(100)]
    model, heads = folder / f"model-{pictures}", {"num_attention_heads": 3, "num_key_value_heads": 1}
    if not model.exists():
        random_model(model, VISION_MODEL if pictures else MODEL, **SIZES, **heads)
    options = {"processor_kwargs": {"do_image_splitting": False}} if pictures else {}
    return agentrl.Recipe(model=model, agent=agent, tasks=tasks, steps=2, max_new_tokens=16, **options, **settings)


def time_step(recipe: agentrl.Recipe, out: Path) -> tuple[float, float]:
    """The second step's seconds, and its work."""
    with contextlib.redirect_stdout(io.StringIO()):
        row = agentrl.train(recipe, out).metrics[-1]
    assert not row["failed_episodes"]
    trajectories = [each.trajectory for each in read_episodes(out / "store") if each.tags["step"] == 2]
    depths, embeddings = distinct_depths(trajectories), 49152 * WIDTH
    layers = count_parameters(str(recipe.model)) - embeddings * (1 + (recipe.processor_kwargs is not None))
    work = layers * len(depths) + embeddings * row["sampled_tokens"] + 2 * WIDTH * LAYERS * int(depths.sum())
    return row["step_seconds"], work


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="the cases whose names hold this")
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, (usual, more) in CASES.items():
            if only in name:
                recipes = make_recipe(folder, **usual), make_recipe(folder, **usual | more)
                (small, little), (large, much) = (time_step(r, folder / f"{name}-{n}") for n, r in enumerate(recipes))
                growth = f"{large / small:.1f}x the time for {much / little:.1f}x the work"
                print(f"{name}: {small:.2f} s and {large:.2f} s a step, {growth}", flush=True)


if __name__ == "__main__":
    main()
