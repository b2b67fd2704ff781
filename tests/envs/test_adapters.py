import asyncio
import shutil
from fractions import Fraction
from functools import partial

import gymnasium
import numpy as np
import pytest

from agentrl.envs import GymnasiumEnv, OpenEnv, ReasoningGymEnv
from agentrl.errors import ConfigError, OutageError
from agentrl.rollouts.agent_loop import AgentLoop
from tests.envs.kit import contents, play
from tests.envs.openenv_server import serving


async def test_frozen_lake_is_won_by_its_known_route():
    agent = AgentLoop(env=partial(GymnasiumEnv, "FrozenLake-v1", is_slippery=False, render_mode="ansi"))
    reward, trajectory = await play(agent, "north", "4", "Not 3 but 1.", *"12122", task={"prompt": "Rules."})
    assert (reward, [turn.reward for turn in trajectory.turns]) == (-1, [-1, -1, 0, 0, 0, 0, 0, 1])
    assert contents(trajectory)[0].startswith("Rules.\n\n")
    assert "FHFH" in contents(trajectory)[0]
    assert "from 0 to 3" in contents(trajectory)[2]


async def test_a_continuous_env_matches_direct_play_and_ends_when_truncated():
    direct = gymnasium.make("Pendulum-v1")
    direct.reset(seed=5)
    expected = [direct.step(np.array([0.5], dtype=np.float32))[1] for _ in range(2)]
    agent = AgentLoop(env=partial(GymnasiumEnv, "Pendulum-v1", invalid_reward=-1, max_episode_steps=2))
    _, trajectory = await play(agent, "[9]", "[0.5]", "[0.5]", task={}, group_seed=5)
    assert [turn.reward for turn in trajectory.turns] == [-1, *expected]


class Parrot:
    def reset(self, seed):
        return f"Say {seed}", {}

    def step(self, action):
        return "Heard", float(action == "3"), True, False, {}


async def test_a_text_env_gets_the_reply_and_a_task_can_fix_the_seed():
    reward, trajectory = await play(AgentLoop(env=partial(GymnasiumEnv, Parrot)), "3", task={"seed": 3}, group_seed=9)
    assert (reward, contents(trajectory)) == (1, ["Say 3", "3", "Heard"])


def test_composite_actions_and_rendered_frames():
    class Painter(Parrot):
        render_mode = "rgb_array"
        action_space = gymnasium.spaces.Dict(
            at=gymnasium.spaces.MultiDiscrete([2, 2]), ink=gymnasium.spaces.Discrete(9)
        )

        def render(self):
            return np.zeros((2, 3, 3), np.uint8)

        def step(self, action):
            return None, action["ink"] + action["at"].sum(), False, False, {}

    env = GymnasiumEnv(Painter)
    text, image = env.reset({"prompt": "Paint."}, 0)[0]["content"]
    assert (text["text"], image["image"].size) == ("Paint.", (3, 2))
    replies = ['{"at": [1, 1], "ink": 5}', '{"at": [1, 2], "ink": 5}', "{}", "7"]
    assert [env.step({"content": reply}).reward for reply in replies] == [7, -1, -1, -1]


async def test_openenv_episodes_queue_for_the_one_session_of_a_real_server(openenv_url):
    agent, task = AgentLoop(env=partial(OpenEnv, openenv_url)), {"prompt": "Talk.", "reset": {"topic": "cats"}}
    results = await asyncio.gather(*(play(agent, "x", "ab", "c" * n, task=task, group_seed=4) for n in range(2, 6)))
    for n, (_, trajectory) in enumerate(results, 2):
        assert [turn.reward for turn in trajectory.turns] == [-1, 2, n]
        assert contents(trajectory)[0] == "Talk.\n\ncats 4"
        assert contents(trajectory)[2].startswith("Invalid action")
    task = {"messages": [{"role": "system", "content": "Be kind."}], "reset": {"topic": "dogs"}}
    assert contents((await play(agent, "ab", "cd", task=task, group_seed=4))[1])[:2] == ["Be kind.", "dogs 4"]


@pytest.mark.slow
async def test_only_our_deadline_ends_a_slow_openenv_step(openenv_url):
    reward, _ = await play(AgentLoop(env=partial(OpenEnv, openenv_url), env_timeout=90), "sleep 62", "ab")
    assert reward == 10


async def test_openenv_tells_a_failed_step_from_a_server_that_is_down():
    with serving() as url:
        env = OpenEnv(url)
        await env.reset({}, 0)
        with pytest.raises(RuntimeError, match="no such move"):
            await env.step({"content": "raise"})
        assert (await env.step({"content": "ab"})).reward == 2
    with pytest.raises(OutageError, match="was lost"):
        await env.step({"content": "ab"})
    for address in (url, f"{url}/never-asked"):
        with pytest.raises(OutageError, match="cannot be reached"):
            await OpenEnv(address).reset({}, 0)


def problem(name):
    import reasoning_gym

    task = ReasoningGymEnv.tasks(name, 3)[2]
    return task, reasoning_gym.create_dataset(**task["dataset"])[2]


async def test_reasoning_gym_scores_only_the_last_tagged_answer():
    task, entry = problem("leg_counting")
    right = entry["answer"]
    replies = {f"<answer>0</answer> no, <answer> {right} </answer>": 1, f"{right} <answer>x</answer>": 0, right: 0}
    for reply, expected in replies.items():
        reward, trajectory = await play(AgentLoop(env=ReasoningGymEnv), reply, task=task)
        assert reward == expected
        assert contents(trajectory)[0].startswith(entry["question"].rstrip())


def test_reasoning_gym_seeds_give_separate_problems_and_a_bad_name_is_refused():
    first, second = (
        {ReasoningGymEnv().reset(t) for t in ReasoningGymEnv.tasks("leg_counting", 20, seed=s)} for s in (0, 1)
    )
    assert not first & second
    with pytest.raises(ConfigError, match="leg_count"):
        ReasoningGymEnv.tasks("leg_count", 1)


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
@pytest.mark.parametrize("name", ["countdown", "n_queens"])
async def test_a_scorer_that_evaluates_the_answer_cannot_touch_this_machine(name, tmp_path):
    task, entry = problem(name)
    agent, marker = AgentLoop(env=ReasoningGymEnv), tmp_path / "marker"
    respelled = f"({entry['answer']})" if name == "countdown" else entry["answer"]
    assert (await play(agent, f"<answer>{respelled}</answer>", task=task))[0] == 1
    assert (await play(agent, f"<answer>open({str(marker)!r}, 'w')</answer>", task=task))[0] < 0.1
    assert not marker.exists()


JUNK = ["nan", "NaN + nani", "inf", "banana", "", "None", "[]", "{}", "2 * 3", "?"]


async def marks(task, answer):
    env = ReasoningGymEnv()
    env.reset(task)
    return (await env.step({"role": "assistant", "content": f"<answer>{answer}</answer>"})).reward


@pytest.mark.parametrize(
    "name",
    ["complex_arithmetic", "game_of_life_halting", "prime_factorization", "coin_flip", "spell_backward", "gcd"],
)
async def test_reasoning_gym_pays_nothing_for_junk(name):
    task, entry = problem(name)
    wrong = {*JUNK, "0", "True", "False", f"{entry['answer']} banana"} - {entry["answer"]}
    assert [answer for answer in wrong if await marks(task, answer)] == []
    assert await marks(task, entry["answer"]) == 1


async def test_reasoning_gym_accepts_other_spellings_that_its_scorer_knows():
    task, entry = problem("coin_flip")
    assert await marks(task, Fraction(entry["answer"])) == 1
    task, entry = problem("complex_arithmetic")
    assert await marks(task, entry["answer"].replace(" ", "")) == 1


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
async def test_no_reasoning_gym_data_set_pays_for_junk():
    from reasoning_gym.factory import DATASETS

    faults = []
    for name in sorted(set(DATASETS) - {"composite"}):
        np.random.seed(0)
        task, entry = problem(name)
        right = entry["answer"]
        faults += [(name, answer) for answer in JUNK if answer != right and await marks(task, answer)]
        np.random.seed(0)  # some of codeio's programs draw their answer from it
        if right is not None and await marks(task, right) != 1:
            faults.append((name, right))
    assert faults == []
