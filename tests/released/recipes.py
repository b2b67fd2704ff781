"""The recipes of the stored runs. Their folders hold hashes of this code, so add to it but do not edit it."""

import httpx
import PIL.Image

from agentrl import Recipe

PROMPTS = [{"prompt": f"{first} {second}"} for first in "ab" for second in "cde"]
SIZES = {"groups_per_step": 2, "group_size": 2, "max_new_tokens": 3, "learning_rate": 1e-2, "dtype": "float32"}


def last_tokens(trajectory, task):
    """Differs between most episodes, so that every step has a gradient."""
    return sum(trajectory.segments[0].ids[-3:]) / 30


async def two_turns(session, task):
    messages = [{"role": "user", "content": task["prompt"]}]
    messages.append(await session.chat(messages))
    await session.chat([*messages, {"role": "user", "content": "e"}])


def picture_task(colour):
    parts = [{"type": "image", "image": PIL.Image.new("RGB", (8, 8), colour)}, {"type": "text", "text": "a b"}]
    return {"messages": [{"role": "user", "content": parts}]}


def recipe(name, models):
    """The recipe of the run `name`, whose model is in the folder `models`."""
    grpo = {"steps": 3, "checkpoint_every": 2, "eval_tasks": PROMPTS[:2], "eval_every": 2}
    own = {
        "grpo": grpo,
        "killed": grpo,
        "lora": {"lora_rank": 2, "kl_coef": 0.05, "export": "adapter"},
        "ppo": {"algorithm": "ppo", "agent": two_turns, "kl_coef": 0.05, "kl_target": 0.01},
        "ranks": {"ranks": 2},
        "images": {"model": f"{models}/vision", "tasks": [picture_task(colour) for colour in ("red", "blue", "lime")]},
        "rollout": {},
        "serve": {"tasks": None, "reward": None, "groups_per_step": 1},
    }
    shared = {"model": f"{models}/text", "tasks": PROMPTS[2:], "reward": last_tokens, "steps": 2}
    return Recipe(**shared | SIZES | own[name])


async def play(url, group, reward):
    """One session of a server's client."""
    async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as http:
        session = (await http.post("/sessions", json={"group": group})).json()
        chat = {"messages": [{"role": "user", "content": "a b"}]}
        (await http.post(f"{session['base_url']}/chat/completions", json=chat)).raise_for_status()
        (await http.post(f"/sessions/{session['id']}/finish", json={"reward": reward})).raise_for_status()
