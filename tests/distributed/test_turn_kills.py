"""Seeded kills of a synchronous run: only turns in flight are redone, and the weights are those of an unbroken run.

AGENTRL_KILLS sets another number of kills, for a quick try.
"""

import os
import random
import signal
import time
from collections import Counter
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file

import agentrl
from agentrl.store import read_episodes
from tests.commands.toy import save_model
from tests.distributed.driver import Driver, wait_until
from tests.distributed.test_faults import TITLES, stop

KILLS = int(os.environ.get("AGENTRL_KILLS", "100"))
TURNS = 8
RECIPE = """
import asyncio

from agentrl import Recipe
from ledger import note

async def tool(name, text):
    await asyncio.sleep(0.2)
    note({ledger!r}, name)
    return "yes" if "a" in text else "no"

async def agent(session, task):
    messages = [{{"role": "user", "content": task["prompt"]}}]
    for turn in range({turns}):
        reply = await session.chat(messages)
        result = await session.once(tool, f"{{session.sampling.seed}}/{{turn}}", reply["content"])
        messages += [reply, {{"role": "user", "content": result}}]
    return float(sum(len(message["content"]) for message in messages))

recipe = Recipe(
    model={model!r}, agent=agent, tasks=[{{"prompt": word}} for word in "abcde"], groups_per_step=2, group_size=3,
    max_new_tokens=2, learning_rate=1e-3, checkpoint_every=3, dtype="float32",
)
"""


@pytest.mark.slow
@pytest.mark.timeout(7200)
def test_100_kills_redo_only_the_turns_in_flight_and_end_on_the_same_weights(tmp_path):
    pytest.importorskip("ray")
    draws = random.Random(0)
    victims = [victim for _ in range(KILLS) for victim in draws.sample([*TITLES, "driver"], 4)][:KILLS]
    with closing(Driver(tmp_path, model := save_model(tmp_path / "model"))) as driver:
        driver.recipe.write_text(RECIPE.format(model=model, ledger=str(driver.ledger), turns=TURNS))

        def calls():
            driver.descendants()
            return driver.ledger.read_text().split()

        flags = ["--steps", 10**6, "--workers", 1]
        driver.start(*flags)
        kills_at = []
        for victim in victims:
            # Enough new turns to show that the run has recovered, and to land anywhere within an episode.
            wanted = len(set(calls())) + draws.randint(13, 40)
            wait_until(lambda wanted=wanted: len(set(calls())) >= wanted)
            time.sleep(draws.uniform(0, 0.2))
            kills_at.append(len(calls()))
            if victim == "driver":
                driver.process.kill()
                driver.process.wait()
                driver.assert_nothing_is_left_running()
                driver.start(*flags)
            else:
                draws.choice(wait_until(lambda title=TITLES[victim]: driver.descendants(title))).kill()
        driver.wait_for_a_step()
        kills_at.append(len(calls()))
        steps = stop(driver, signal.SIGTERM) + 1
    recipe = agentrl.Recipe.load(driver.recipe)
    broken = agentrl.train(recipe, driver.out, steps=steps)

    ran = driver.ledger.read_text().split()
    seen = set()
    for start, end in zip([0, *kills_at], [*kills_at, len(ran)], strict=True):
        redone = Counter()
        for name in ran[start:end]:
            redone[name.partition("/")[0]] += name in seen
            seen.add(name)
        assert max(redone.values(), default=0) <= 1, f"after call {start}"
    assert len(seen) == steps * 6 * TURNS

    straight = agentrl.train(recipe, tmp_path / "straight", steps=steps)
    episodes = [
        {e.key: e.trajectory.messages for e in read_episodes(run.folder / "store")} for run in (broken, straight)
    ]
    assert episodes[0] == episodes[1]
    torch.testing.assert_close(*(load_file(run.model / "model.safetensors") for run in (broken, straight)))
