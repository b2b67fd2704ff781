"""Runs that are really trained, each to bring about something that the viewer must show."""

import itertools
import json
import math
import re
from unittest import mock

import httpx
import transformers

import agentrl
from agentrl.engines.embedded.engine import EmbeddedEngine
from agentrl.testing import ScriptedEngine
from agentrl.tools.workspace_handle import reply_of
from tests.chat.kit import TEMPLATES, tokenizer_for
from tests.commands.test_branching import four_turns
from tests.commands.toy import SIZES, toy_recipe

DIP = 199
TURNS = 30
COMPACTED_AFTER = (11, 22)
FAILING_TURN = 5


def dips(trajectory, task):
    return 0.1 if task["step"] == DIP else 0.9


def train_long(model, folder):
    """300 steps at 0.9, with 0.1 at one. No group's rewards differ, so it also has no signal."""
    tasks = ({"prompt": "a", "step": step} for step in itertools.count(1))
    sizes = {"steps": 300, "groups_per_step": 1, "group_size": 2, "max_new_tokens": 1, "checkpoint_every": 150}
    agentrl.train(toy_recipe(model, tasks=tasks, eval_tasks=None, reward=dips, **sizes), folder)


async def troubled(session, task):
    if task["trouble"] == "cannot start":
        raise OSError("the fixture is missing")
    await session.chat([{"role": "user", "content": task["prompt"]}])
    if task["trouble"] == "agent":
        raise ValueError("the agent crashed")


def fussy(trajectory, task):
    if task["trouble"] == "reward":
        raise KeyError("the verdict is unreadable")
    return -1500.4 if task["trouble"] == "costly" else trajectory.final_answer.count("yes")


def train_messy(model, folder):
    """One step that takes each kind of trouble, and drops the groups whose rewards are equal."""
    troubles = ["none", "agent", "reward", "cannot start", "costly"]
    tasks = [{"prompt": f"{word} 12 f\ng", "trouble": each} for word, each in zip("abcde", troubles, strict=True)]
    tasks[0]["prompt"] = "a 120"
    sizes = {"steps": 1, "groups_per_step": 4, "group_size": 8, "eval_samples": 1, "max_new_tokens": 6}
    recipe = toy_recipe(model, tasks=tasks, eval_tasks=tasks, agent=troubled, reward=fussy, **sizes)
    agentrl.train(recipe, folder, algorithm="dapo", refill_rounds=1)


BASH = {"type": "function", "function": {"name": "bash", "parameters": {"properties": {"command": {"type": "string"}}}}}


async def coder(session, task):
    """Each turn ends in a user's message, for which the template drops the reasoning before it."""
    opening = {"role": "user", "content": task["prompt"]}
    messages = [opening, {"role": "user", "content": "Step 1."}]
    for turn in range(1, TURNS + 1):
        reply = await session.chat(messages, [BASH])
        output = reply_of("No such file", 1) if turn == FAILING_TURN else reply_of(f"note {turn} read", 0)
        messages += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": output}]
        if task["compacts"] and turn in COMPACTED_AFTER:
            messages = [opening, {"role": "user", "content": f"Summary of {turn} steps."}]
        messages.append({"role": "user", "content": f"Step {turn + 1}."})
    return session.sampling.seed % 1000 / 1000


def train_thinking(folder):
    """Episodes of 30 scripted turns under Qwen3's template. Those of one task are compacted twice."""
    tokenizer = tokenizer_for(TEMPLATES["qwen3"])
    model = folder.with_name("thinker")
    tokenizer.save_pretrained(model)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=8192, **SIZES)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(model)

    def script(request):
        turn = re.findall(r"Step (\d+)", tokenizer.decode(request.prompt[-60:]))[-1]
        call = json.dumps({"name": "bash", "arguments": {"command": f'cat "{turn}.md"'}})
        return tokenizer.encode(f"<think>\nOn to {turn}.\n</think>\n\n<tool_call>\n{call}\n</tool_call><|im_end|>")

    tasks = [{"prompt": "Read on.", "compacts": False}, {"prompt": "Read and sum up.", "compacts": True}]
    recipe = agentrl.Recipe(model=model, tasks=tasks, agent=coder, steps=1, groups_per_step=2, group_size=2)
    with (
        mock.patch.object(EmbeddedEngine, "generate", staticmethod(ScriptedEngine(script).generate)),
        mock.patch("agentrl.commands.train.gap_limit", return_value=math.inf),  # a script's logprobs are no model's
    ):
        agentrl.train(recipe, folder, token_budget=8192)


def train_branching(model, folder):
    """One group of three episodes of four turns, and six branches of those."""
    sizes = {"steps": 1, "groups_per_step": 1, "group_size": 9, "branches": 6}
    recipe = toy_recipe(model, agent=four_turns, reward=None, eval_tasks=None, turn_credit=True, **sizes)
    agentrl.train(recipe, folder)


async def debate(session, task):
    """Two trained seats talk for three turns, and a third is not trained."""
    await session.role("host", train=False).chat([{"role": "user", "content": "c"}])
    rewards = {}
    for role, word in (("pro", "yes"), ("anti", "no")):
        messages = []
        for prompt in (task["prompt"], "m", "n"):
            messages.append({"role": "user", "content": prompt})
            messages.append(await session.role(role).chat(messages))
        rewards[role] = sum(message["content"].split().count(word) for message in messages)
    return rewards


def train_on_ray(model, folder):
    sizes = {"steps": 2, "groups_per_step": 2, "group_size": 4, "max_new_tokens": 6}
    agentrl.train(toy_recipe(model, agent=debate, reward=None, eval_tasks=None, **sizes), folder, workers=1, shards=2)


async def serve_one_group_id(model, folder):
    """Two steps of two groups of two, which all have the id `same`."""
    recipe = toy_recipe(model, steps=2, groups_per_step=2, group_size=2, eval_tasks=None)
    async with agentrl.serving(recipe, folder, port=0, train=True) as server, httpx.AsyncClient(timeout=60) as http:
        for reward in range(8):
            session = (await http.post(f"{server.url}/sessions", json={"group": "same"})).json()
            question = {"model": "any", "messages": [{"role": "user", "content": "a"}]}
            (await http.post(f"{session['base_url']}/chat/completions", json=question)).raise_for_status()
            await http.post(f"{server.url}/sessions/{session['id']}/finish", json={"reward": reward})
        await server.training
