import asyncio
import json
import re
import subprocess
import sys
from itertools import combinations

import pytest
import torch
import transformers

import agentrl
from agentrl import AgentLoop, StopReason
from agentrl.cli import build_parser, main
from agentrl.commands.rollout import roll_out
from agentrl.models.process import serial_loop
from agentrl.rollouts.report import confidence_interval, pass_at
from agentrl.runs.display import Display
from tests.commands.toy import toy_recipe


@pytest.fixture
def recipe_file(toy, tmp_path):
    path, varied = tmp_path / "recipe.py", "lambda trajectory, task: trajectory.segments[0].ids[-1]"
    path.write_text(
        f"from tests.commands.toy import toy_recipe\nrecipe = toy_recipe({toy!r}, steps=2, reward={varied})\n"
    )
    return str(path)


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_train_then_export(recipe_file, tmp_path, capsys):
    out = tmp_path / "run"
    assert main(["train", recipe_file, "--out", str(out), "--group-size", "3"]) == 0
    printed = capsys.readouterr().out
    assert "step 2/2  reward" in printed and "\x1b" not in printed
    rows = read_rows(out / "metrics.jsonl")
    assert [(row["step"], "eval_reward" in row) for row in rows] == [(0, True), (1, False), (2, True)]
    logged = {"reward", "step_seconds", "tokens", "logprob_gap", "lag", "entropy", "clip_fraction", "grad_norm"}
    assert rows[1].keys() >= logged | {"tool_errors", "sampled_tokens", "seconds/reward", "seconds/update"}
    transformers.AutoModelForCausalLM.from_pretrained(out / "model")
    assert transformers.AutoTokenizer.from_pretrained(out / "model").chat_template

    assert main(["export", str(out), str(tmp_path / "episodes.jsonl")]) == 0
    for row in rows[1:]:
        episodes = [each for each in read_rows(tmp_path / "episodes.jsonl") if each["step"] == row["step"]]
        assert len(episodes) == 12 and row["reward"] == pytest.approx(sum(each["reward"] for each in episodes) / 12)
        assert row["tokens"] == sum(len(segment["ids"]) for each in episodes for segment in each["segments"])
        assert len({each["task_id"] for each in episodes}) == len({each["task"]["prompt"] for each in episodes}) == 4


def test_rollout_eval_and_check(recipe_file, tmp_path, capsys):
    (tmp_path / "tasks.csv").write_text("question\na b\nc\n")
    options = [recipe_file, "--tasks", str(tmp_path / "tasks.csv")]
    for _ in range(2):  # the second finds nothing left to do
        assert main(["rollout", *options, "--out", str(tmp_path / "run"), "--group-size", "2"]) == 0
        assert json.loads(capsys.readouterr().out)["episodes"] == 4
    assert main(["eval", *options, "--eval-samples", "3"]) == 0
    assert json.loads(capsys.readouterr().out)["episodes"] == 6
    assert main(["check", *options, "--max-tokens", "5"]) == 0
    report = capsys.readouterr().out
    for expected in ("built-in text", "forks: never", "4 to 5 tokens", "1 reach the limit", "<bot>⟦", "gap: 0.0000"):
        assert expected in report
    assert ", reward/reward " in report
    assert sum(map(int, re.findall(r"\d+", re.search("stop reasons: (.*)", report)[1]))) == 4 * 8


def test_check_says_whether_the_model_shares_prefixes(recipe_file, capsys, monkeypatch):
    assert main(["check", recipe_file]) == 0
    assert "prefix sharing: on" in capsys.readouterr().out
    monkeypatch.setattr("agentrl.models.policy.agree", lambda *_: False)
    assert main(["check", recipe_file]) == 0
    assert "prefix sharing: off" in capsys.readouterr().out


def test_progress_and_warnings_leave_the_printed_metrics_valid_json(recipe_file, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("agentrl.runs.display.SECONDS_BETWEEN_LINES", -1)
    (tmp_path / "tasks.csv").write_text(f"question\na\n{'a ' * 70}\n")
    assert main(["eval", recipe_file, "--tasks", str(tmp_path / "tasks.csv"), "--max-tokens", "64"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["skipped_tasks"] == 1
    assert "task 2/2" in printed.err and "warning: skipped a task" in printed.err


def test_a_damaged_line_of_metrics_is_reported_and_kept(recipe_file, tmp_path, capsys):
    command, metrics = ["train", recipe_file, "--out", str(tmp_path / "run")], tmp_path / "run" / "metrics.jsonl"
    assert main([*command, "--steps", "1"]) == 0
    damaged = metrics.read_bytes().replace(b"\n", b"\n\xff\n", 1)
    metrics.write_bytes(damaged)
    assert main([*command, "--steps", "1"]) == 0
    assert "metrics.jsonl is damaged at line 2" in capsys.readouterr().out
    assert metrics.read_bytes() == damaged


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        ("recipe = toy_recipe('./nowhere')", [], "cannot load the model './nowhere'"),
        ("\nraise KeyError('mine')", [], "line 4: KeyError: 'mine'"),
        ("def (", [], "SyntaxError"),
        ("other = 1", [], "must define `recipe"),
        ("Recipe(model=TOY, rewards=[])", [], "line 3: a recipe has no field rewards; did you mean reward?"),
        ("Recipe(model=TOY, tools=[])", [], "as in agent=AgentLoop(tools=...)"),
        ("Recipe(model=TOY, lr=1)", [], "no field lr; `agentrl train --help` lists the settings"),
        ("recipe = toy_recipe(TOY, tasks=[])", [], "holds no tasks"),
        ("recipe = toy_recipe(TOY, reward=None)", [], "has no reward"),
        ("recipe = toy_recipe(TOY)", ["--steps", "0"], "steps must be at least 1"),
        ("recipe = toy_recipe(TOY)", ["--learning-rate", "nan"], "must be finite"),
        ("recipe = toy_recipe(TOY)", ["--device", "cuda:99"], "no device"),
        ("def add(a): ...\nrecipe = toy_recipe(TOY, agent=AgentLoop(tools=[add]))", [], "type hint"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_no_run(source, flags, message, toy, tmp_path, capsys):
    header = f"from agentrl import AgentLoop, Recipe\nfrom tests.commands.toy import toy_recipe; TOY = {toy!r}\n"
    (tmp_path / "bad.py").write_text(header + source)
    assert main(["train", str(tmp_path / "bad.py"), "--out", str(tmp_path / "run"), *flags]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line and not (tmp_path / "run").exists()


def test_serve_passes_on_only_the_flags_that_were_given():
    given = vars(build_parser().parse_args(["serve", "--out", "run", "--max-queue", "3", "--allow-image-urls"]))
    assert given == {"run": given["run"], "out": "run", "max_queue": 3, "allow_image_urls": True}


@pytest.mark.parametrize(
    ("code", "needed"), [("agentrl.cli.build_parser()", set()), ("import agentrl.commands.rescore", {"transformers"})]
)
def test_help_and_rescore_load_nothing_heavy(code, needed):
    script = f"import agentrl.cli, sys; {code}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {"torch", "transformers", "ray", "fastapi"} & set(loaded) <= needed


async def test_the_blocking_forms_work_under_a_running_loop_and_agree_with_the_awaitable_ones(toy):
    recipe = toy_recipe(toy, group_size=2)
    blocking, awaited = agentrl.rollout(recipe), await agentrl.arollout(recipe)
    assert [each.messages[0]["content"] for each in blocking[::2]] == [task["prompt"] for task in recipe.tasks]
    assert [each.segments[0].ids for each in blocking] == [each.segments[0].ids for each in awaited]
    assert [each.messages for each in agentrl.rollout(recipe, seed=1)] != [each.messages for each in blocking]


def test_a_rollout_needs_no_reward(toy, tmp_path, caplog):
    recipe = toy_recipe(toy, reward=None, tasks=[{"prompt": "a"}] * 20, group_size=1)
    assert [each.reward for each in agentrl.rollout(recipe, tmp_path)] == [None] * 20
    assert asyncio.run(roll_out(recipe, tmp_path))["failed_episodes"] == 0 and "no reward" not in caplog.text


def test_a_task_that_is_too_long_is_skipped_counted_and_replaced(toy, tmp_path):
    tasks = [{"prompt": "a " * 70}, {"prompt": "a"}]
    [row] = agentrl.train(toy_recipe(toy, tasks=tasks, eval_tasks=None, max_tokens=64, steps=1), tmp_path).metrics
    assert row["episodes"] == 32 and row["skipped_tasks"] >= 3


def test_a_slow_episode_holds_up_no_other_and_ends_at_its_deadline(toy):
    finished = []

    async def agent(session, task):
        await session.chat([{"role": "user", "content": "a"}])
        await asyncio.sleep(task["wait"])
        await session.chat([{"role": "user", "content": "b"}])
        finished.append(task["wait"])

    tasks = [{"wait": 1000}, {"wait": 0}]
    slow, quick = agentrl.rollout(toy_recipe(toy, agent=agent, tasks=tasks, group_size=1, episode_timeout=3.0))
    assert (slow.stop_reason, slow.num_turns, quick.num_turns, finished) == (StopReason.TIMEOUT, 1, 2, [0])


def test_each_source_has_its_own_agent_reward_and_metrics(toy, tmp_path):
    sources = [
        agentrl.Source([{"prompt": "a"}], name="plain", weight=3),
        agentrl.Source([{"prompt": "b"}], name="other", agent=AgentLoop(system="c"), reward=lambda *_: 7.0),
    ]
    [row] = agentrl.train(toy_recipe(toy, tasks=sources, eval_tasks=None, steps=1), tmp_path).metrics
    assert row["source/other/reward"] == 7 and row["reward"] == pytest.approx((7 + 3 * row["source/plain/reward"]) / 4)


def test_the_live_display_shows_model_text_as_text(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    reply = {"role": "assistant", "content": "[red]hi\x1b]0;title\x07"}
    with Display(4, "step") as display:
        for step, reward in enumerate([0.0, 1.0], 1):
            sample = agentrl.Trajectory(messages=[reply], segments=[], turns=[], stop_reason=StopReason.DONE)
            display.step({"step": step, "reward": reward, "skipped_updates": step - 1}, sample)
    shown = capsys.readouterr().out
    assert all(part in shown for part in (r"[red]hi\x1b]0;title\x07", "▁█", "2/4", "left")) and "\x07" not in shown
    assert shown.count("skipped_updates") == 1


def test_pass_at_k_counts_subsets_and_the_interval_is_wilsons():
    for passed, k in combinations(range(7), 2):
        subsets = list(combinations(range(6), k))
        assert pass_at(k, 6, passed) == pytest.approx(sum(min(each) < passed for each in subsets) / len(subsets))
    assert confidence_interval([1.0] * 8 + [0.0] * 2) == pytest.approx((0.490, 0.943), abs=1e-3)
    assert confidence_interval([2.0, 4.0]) == pytest.approx((1.04, 4.96))


async def test_overlapping_runs_each_get_every_thread_and_give_them_back():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        first, second = serial_loop(), serial_loop()
        assert (first.__enter__(), second.__enter__(), torch.get_num_threads()) == (3, 3, 1)
        first.__exit__(None, None, None)
        assert torch.get_num_threads() == 1
        second.__exit__(None, None, None)
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)


def test_a_pass_runs_no_more_episodes_at_once_than_it_is_told(toy):
    running, most = set(), []

    async def agent(session, task):
        running.add(session)
        most.append(len(running))
        await session.chat([{"role": "user", "content": task["prompt"]}])
        running.remove(session)

    agentrl.rollout(toy_recipe(toy, agent=agent), group_size=2, episodes_at_once=4)
    assert len(most) == 32 and max(most) == 4
