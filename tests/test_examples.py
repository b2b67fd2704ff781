"""Each example and adapter plays a scripted episode that earns its reward, and trains for a step on a real engine."""

import json
import math
import shutil
from functools import partial
from pathlib import Path

import pytest

import agentrl
from agentrl import AgentLoop, Recipe
from agentrl.envs import GymnasiumEnv, OpenEnv, ReasoningGymEnv
from tests.envs.kit import contents, play
from tests.envs.openenv_server import serving

EXAMPLES = Path(__file__).parents[1] / "examples"
WORD_PROBLEM = {"question": "A crate holds 40 eggs. How many are in 30 crates?", "answer": "40 * 30 = 1200\n#### 1,200"}


def assert_trains(recipe, model, folder, **overrides):
    settings = {"steps": 1, "groups_per_step": 2, "group_size": 2, "max_new_tokens": 6}
    row = agentrl.train(recipe, out=folder / "run", model=model, **settings, **overrides).metrics[-1]
    assert (row["step"], row["episodes"], row["failed_episodes"], row["skipped_tasks"]) == (1, 4, 0, 0)
    assert math.isfinite(row["reward"])


async def solve(recipe, task, *replies):
    """What the tool said, and the reward."""
    try:
        _, trajectory = await play(recipe.agent, *replies, task=task)
    finally:
        await recipe.agent.aclose()
    return contents(trajectory)[-2], recipe.reward(trajectory, task)


async def test_custom_tool(tiny_model, tmp_path):
    recipe = Recipe.load(EXAMPLES / "custom_tool.py")
    task = recipe.eval_tasks[0]
    assert await solve(recipe, task, 'CALL find_room {"name": "Ada Ito"}', task["answer"]) == (task["answer"], 1)
    assert_trains(recipe, tiny_model, tmp_path)


async def test_guessing_game(tiny_model, tmp_path):
    recipe = Recipe.load(EXAMPLES / "guessing_game.py")
    reward, trajectory = await play(recipe.agent, *"1234", task={"highest": 4})
    assert set(contents(trajectory)[2::2]) == {"Higher."}
    assert reward == pytest.approx(1 - 0.1 * (trajectory.num_turns - 1))
    assert_trains(recipe, tiny_model, tmp_path)


async def test_simulated_user(tiny_model, tmp_path):
    recipe = Recipe.load(EXAMPLES / "simulated_user.py")
    replies = "What would you like?", "A large tea.", 'CALL order {"drink": "tea", "size": "large"}', "Coming up."
    reward, trajectory = await play(recipe.agent, *replies, task={"drink": "tea", "size": "large"})
    assert (reward, trajectory.num_turns, trajectory.messages[3]) == (1, 3, {"role": "user", "content": "A large tea."})
    assert "You are a customer" not in json.dumps(trajectory.messages)
    assert trajectory.untrained["customer"][0]["content"].startswith("You are a customer who wants a large tea")
    assert (await play(recipe.agent, *replies, task={"drink": "tea", "size": "small"}))[0] == 0
    assert_trains(recipe, tiny_model, tmp_path)


async def test_mcp_tools(tiny_model, tmp_path):
    recipe = Recipe.load(EXAMPLES / "mcp_tools.py")
    assert await solve(recipe, recipe.tasks[2], 'CALL stock {"part": "P2"}', "74") == ("74", 1)
    assert_trains(recipe, tiny_model, tmp_path)


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
async def test_gsm8k_code(tiny_model, tmp_path):
    recipe, call = Recipe.load(EXAMPLES / "gsm8k_code.py"), 'CALL python {"code": "40 * 30"}'
    task = {"prompt": WORD_PROBLEM["question"], **WORD_PROBLEM}
    assert await solve(recipe, task, call, "30 crates hold 1,200.") == ("1200", 1)
    assert await solve(recipe, task, call, "Not 1200 but 70.") == ("1200", 0)
    (tmp_path / "train.jsonl").write_text(json.dumps(WORD_PROBLEM) + "\n")
    assert_trains(recipe, tiny_model, tmp_path, tasks=tmp_path / "train.jsonl")


def test_gymnasium(tiny_model, tmp_path):
    agent = AgentLoop(env=partial(GymnasiumEnv, "FrozenLake-v1", render_mode="ansi"))
    assert_trains(Recipe(model=tiny_model, agent=agent, tasks=[{"seed": 1}, {"seed": 2}]), tiny_model, tmp_path)


def test_openenv(tiny_model, tmp_path):
    with serving() as url:
        recipe = Recipe(model=tiny_model, agent=AgentLoop(env=partial(OpenEnv, url)), tasks=[{"prompt": "Talk."}])
        assert_trains(recipe, tiny_model, tmp_path)


def test_reasoning_gym(tiny_model, tmp_path):
    recipe = Recipe(
        model=tiny_model, agent=AgentLoop(env=ReasoningGymEnv), tasks=ReasoningGymEnv.tasks("leg_counting", 4)
    )
    assert_trains(recipe, tiny_model, tmp_path)
