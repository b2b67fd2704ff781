"""Workloads for timing a whole GRPO step: `staff` (multi-turn, much shared) and `math` (one turn, little shared)."""

import json
import random
from itertools import product
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUPS, GROUP_SIZE = 4, 8

GIVEN_NAMES = "Ada Ben Cleo Dev Eli Fay Gus Hana Ivan Jo Kai Lena Milo Nia Omar Pia Quin Rosa Sam Tess"
FAMILY_NAMES = "Reed Stone Park Diaz Khan Wolf Marsh Young Cole Hart"
CITIES = "Paris Tokyo Cairo Lima Oslo Delhi Rome Seoul Quito Dublin Madrid Vienna"
TEAMS = "sales design legal support finance research"
NAMES = [" ".join(pair) for pair in product(GIVEN_NAMES.split(), FAMILY_NAMES.split())]


def random_model(folder: Path, like: str = MODEL, **sizes: int) -> Path:
    """A real model's tokenizer and architecture, at other sizes and with random weights."""
    import torch
    import transformers

    from agentrl.models.pretrained import load_processor, takes_images

    config = transformers.AutoConfig.from_pretrained(like)
    config.get_text_config().update(sizes)
    auto = transformers.AutoModelForCausalLM
    if takes_images(config):
        auto = transformers.AutoModelForImageTextToText
        config.vision_config.update({"hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 1})
        config.vision_config.num_attention_heads = 1
    torch.manual_seed(0)
    auto.from_config(config).save_pretrained(folder)
    load_processor(like).save_pretrained(folder)
    return folder


def make_directory() -> dict[str, dict[str, str]]:
    rng = random.Random(0)
    choices = {"team": TEAMS.split(), "city": CITIES.split(), "manager": NAMES, "mentor": NAMES}
    return {name: {"name": name} | {key: rng.choice(values) for key, values in choices.items()} for name in NAMES}


DIRECTORY = make_directory()


def lookup(name: str) -> str:
    """Look up one employee in the staff directory.

    Args:
        name: The employee's full name.
    """
    record = DIRECTORY.get(name)
    return json.dumps(record) if record else "no such employee"


def team_size(team: str) -> str:
    """Count the employees of a team.

    Args:
        team: The team's name.
    """
    return str([record["team"] for record in DIRECTORY.values()].count(team))


TOOLS = [lookup, team_size]


def staff_tasks(count: int, seed: int) -> list[dict]:
    """Each question follows up to two links, so it takes one to three lookups: the names in `path`."""
    rng = random.Random(seed)

    def question() -> dict:
        subject = rng.choice(NAMES)
        path = [subject]
        for _ in range(rng.choice([0, 1, 1, 2])):
            link = rng.choice(["manager", "mentor"])
            subject += f"'s {link}"
            path.append(DIRECTORY[path[-1]][link])
        wanted = rng.choice(["city", "team"])
        return {"prompt": f"What is the {wanted} of {subject}?", "path": path, "answer": DIRECTORY[path[-1]][wanted]}

    return [question() for _ in range(count)]


def math_tasks(count: int, seed: int, gsm8k: Path | None) -> list[dict]:
    """Problems from the first 2,000 of GSM8K's training set (OpenAI, MIT licence): a JSONL copy, or the hub's."""
    if gsm8k:
        questions = [json.loads(line)["question"] for line in gsm8k.read_text(encoding="utf-8").splitlines()]
    else:
        from datasets import load_dataset

        questions = list(load_dataset("openai/gsm8k", "main", split="train")["question"])
    return [{"prompt": question} for question in random.Random(seed).sample(questions[:2000], count)]
