"""Whole runs in which episodes fail, rewards do not differ, or the engine ignores the trainer."""

import asyncio
import json
from types import SimpleNamespace

import pytest
import torch

import agentrl
from agentrl import AgentLoop, AgentRLError, EmbeddedEngine, OutageError, Segment
from agentrl.commands.check import check
from agentrl.trainers.guards import Gap, gap_limit
from tests.commands.toy import says_yes, toy_recipe


async def says(session, task):
    return (await session.chat([{"role": "user", "content": task["prompt"]}]))["content"]


def test_an_agent_that_raises_on_a_bad_reply_learns_like_a_twin_that_returns_zero(toy, tmp_path):
    async def raising(session, task):
        return {True: 1.0}[await says(session, task) < "c"]

    async def twin(session, task):
        return float(await says(session, task) < "c")

    runs = [
        agentrl.train(toy_recipe(toy, agent=agent, reward=None, steps=8), tmp_path / agent.__name__)
        for agent in (raising, twin)
    ]
    curves = [[(row.get("reward"), row.get("eval_reward")) for row in run.metrics] for run in runs]
    assert curves[0] == curves[1] and curves[0][0][1] < 0.5 and curves[0][-1][1] > 0.8
    assert runs[0].metrics[0]["eval_failed_episodes"] == round(32 * (1 - curves[0][0][1]))


def test_a_reward_that_fails_on_some_replies_counts_them_as_zero_in_every_mean(toy, tmp_path):
    def flaky(trajectory, task):
        return [1.0, float("inf"), None][trajectory.segments[0].ids[-1] % 3]

    [row] = agentrl.train(toy_recipe(toy, reward=flaky, eval_tasks=None, steps=1), tmp_path).metrics
    assert 0 < row["reward"] == row["reward/flaky"] == 1 - row["failed_episodes"] / 32 < 1


@pytest.mark.parametrize("where", ["reward", "agent", "reset"])
def test_a_broken_recipe_stops_before_its_first_update_with_its_traceback(where, toy, tmp_path):
    def divide(*_):
        return 1 / 0

    async def agent(session, task):
        if where != "reset":
            await says(session, task)
        return None if where == "reward" else divide()

    recipe = toy_recipe(toy, agent=agent, reward=divide, steps=1)
    for command in (lambda: agentrl.train(recipe, tmp_path), lambda: agentrl.evaluate(recipe)):
        with pytest.raises(AgentRLError, match=r"(?s)Traceback.*return 1 / 0.*ZeroDivisionError"):
            command()
    assert not (tmp_path / "checkpoints").exists()


def test_the_best_model_is_never_chosen_on_an_evaluation_with_gaps(toy, tmp_path, caplog):
    held_out, calls = toy_recipe(toy).eval_tasks[0], []

    async def reward(trajectory, task):
        if task == held_out:
            calls.append(task)
            if len(calls) > 8:  # after the first evaluation
                raise OutageError("the judge is down")
        return says_yes(trajectory, task)

    rows = agentrl.train(toy_recipe(toy, reward=reward, steps=6, eval_every=3, retries=0), tmp_path).metrics
    assert rows[-1]["eval_reward"] > rows[0]["eval_reward"] and rows[-1]["eval_left_out_tasks"] == 1
    assert json.loads((tmp_path / "best" / "best.json").read_text())["step"] == 0
    assert "lacks 8 episodes" in caplog.text


def test_failing_on_costly_tasks_does_not_make_the_best_model(toy, tmp_path):
    trained = []

    async def agent(session, task):
        await says(session, task)
        if "cost" not in task:
            trained.append(task)
        elif task["cost"] > 1 and not trained:
            raise ValueError("too hard")
        return -task.get("cost", 0.0)

    held_out = [{"prompt": "a", "cost": cost} for cost in (1, 8, 10)]
    recipe = toy_recipe(toy, agent=agent, reward=None, eval_tasks=held_out, eval_samples=1, steps=1, eval_every=1)
    before, after = agentrl.train(recipe, tmp_path).metrics
    assert (before["eval_reward"], after["eval_reward"]) == pytest.approx((-1, -19 / 3))
    assert json.loads((tmp_path / "best" / "best.json").read_text())["step"] == 1


def test_scattered_tasks_that_are_left_out_do_not_stop_an_evaluation(toy):
    async def agent(session, task):
        assert task["number"] % 5
        return float(bool(await says(session, task)))

    tasks = [{"prompt": "a", "number": number} for number in range(100)]
    assert agentrl.evaluate(toy_recipe(toy, agent=agent), tasks=tasks, eval_samples=1)["left_out_tasks"] == 20


def lookup(word: str) -> str:
    """Look up a word."""
    return word


NO_SIGNAL = {
    "almost no tool calls": {"agent": AgentLoop(tools=[lookup]), "reward": lambda *_: 0.0},
    "cut at their limit": {"reward": lambda *_: 0.0},
    "passes already": {"reward": lambda *_: 1.0},
}


@pytest.mark.parametrize("cause", NO_SIGNAL)
def test_a_run_and_check_say_when_there_is_nothing_to_learn_and_why(cause, toy, tmp_path, capsys):
    recipe = toy_recipe(toy, eval_tasks=None, steps=4, **NO_SIGNAL[cause])
    rows = agentrl.train(recipe, tmp_path).metrics
    early, _, _ = capsys.readouterr().out.partition("step 4/4")
    assert "no signal for 3 steps" in early and cause in early
    assert [row["informative_groups"] for row in rows] == [0] * 4
    asyncio.run(check(recipe))
    [line] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("signal:")]
    assert "0 of 4 groups" in line and cause in line


def test_a_recipe_with_signal_gets_no_warning(toy, tmp_path, capsys):
    recipe = toy_recipe(toy, reward=lambda trajectory, task: trajectory.segments[0].ids[-1], steps=3)
    agentrl.train(recipe, tmp_path)
    asyncio.run(check(recipe))
    printed = capsys.readouterr().out
    assert "signal: 4 of 4 groups have rewards that differ\n" in printed and "warning" not in printed


def test_check_shows_what_sft_would_learn(toy, capsys):
    rows = [{"prompt": "a b", "completion": "yes no"}, {"prompt": "a " * 99, "completion": "no"}]
    asyncio.run(check(toy_recipe(toy, algorithm="sft", tasks=rows, eval_tasks=None, max_tokens=32)))
    printed = capsys.readouterr().out
    assert "1 of the first 2 can be used" in printed and "⟦yes no <end>⟧" in printed and "loss on" in printed


@pytest.mark.parametrize("max_lag", [0, 2])
def test_an_engine_that_ignores_its_new_weights_stops_the_run(max_lag, toy, tmp_path, monkeypatch):
    async def ignore(self, weights, version):
        self.version = version

    monkeypatch.setattr(EmbeddedEngine, "update_weights", ignore)
    with pytest.raises(AgentRLError, match="does not hold the trainer's weights"):
        agentrl.train(toy_recipe(toy, eval_tasks=None, max_lag=max_lag), tmp_path)


def test_stale_samples_in_bfloat16_raise_no_alarm(toy, tmp_path, caplog):
    rows = agentrl.train(toy_recipe(toy, eval_tasks=None, max_lag=2, steps=6, dtype="bfloat16"), tmp_path).metrics
    assert max(row["logprob_gap"] for row in rows) > gap_limit("bfloat16") and "weights" not in caplog.text


def gap_of(differences):
    async def logprobs(batch):
        return differences

    segments = [Segment(ids=[0] * len(differences), mask=[1] * len(differences)).fill()]
    return asyncio.run(Gap.measure(SimpleNamespace(logprobs=logprobs), segments))


def test_the_rounding_of_bfloat16_is_not_taken_for_a_mismatch():
    torch.manual_seed(0)
    for tokens in (3, 30, 3000):
        assert not gap_of(0.07 * torch.randn(tokens)).exceeds(gap_limit("bfloat16"))
    assert gap_of(0.2 * torch.randn(256)).exceeds(gap_limit("bfloat16"))
    assert gap_of(torch.tensor([0.0, torch.nan])).exceeds(gap_limit("bfloat16"))
