"""`agentrl serve` on a real engine."""

import asyncio
import json
import re
import runpy
import signal
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import AsyncMock

import httpx
import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from agentrl import ConfigError, Recipe
from agentrl.cli import main
from agentrl.commands.serve import serve_in_background, serving
from agentrl.engines.pool import LocalReplica
from agentrl.engines.vllm.pool import VllmPool
from agentrl.models.policy import Policy
from agentrl.settings import Settings
from agentrl.store import read_episodes
from tests.commands.toy import save_model, toy_recipe
from tests.server.kit import QUESTION, adding, openai_client, serve
from tests.trainers.kit import torch_backend

SMALL = {"groups_per_step": 1, "group_size": 2, "max_new_tokens": 4, "learning_rate": 0.01, "port": 0}


async def play(url, group, reward):
    async with openai_client(url) as client:
        session = await client.post("/sessions", body={"group": group}, cast_to=object)
        model = client.with_options(base_url=session["base_url"])
        await model.chat.completions.create(model="any", messages=QUESTION, temperature=0.7)
        return (await client.post(f"/sessions/{session['id']}/finish", body={"reward": reward}, cast_to=object))["id"]


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_logprobs_are_the_models_own(tiny_model, tmp_path):
    with serve_in_background(tiny_model, tmp_path) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", _strict_response_validation=True)
        options = {"model": "any", "temperature": 0, "top_logprobs": 3}
        completion = client.chat.completions.create(messages=QUESTION, logprobs=True, max_tokens=1, **options)
        response = client.responses.create(input=QUESTION, max_output_tokens=1, **options)
    prompt = AutoTokenizer.from_pretrained(tiny_model).apply_chat_template(QUESTION, add_generation_prompt=True)
    logits = AutoModelForCausalLM.from_pretrained(tiny_model)(torch.tensor([prompt["input_ids"]])).logits[0, -1]
    best = logits.log_softmax(0).topk(3).values.tolist()
    for [token] in (completion.choices[0].logprobs.content, response.output[0].content[0].logprobs):
        assert [each.logprob for each in (token, *token.top_logprobs)] == pytest.approx([best[0], *best], abs=0.05)


async def test_finished_sessions_survive_restarts_and_are_trained_once(tiny_model, tmp_path):
    options = SMALL | {"dtype": "float32"}  # bfloat16's rounding would hide a small gap
    async with serving(tiny_model, tmp_path, train=True, steps=2, **options) as server:
        first = [await play(server.url, "a", reward) for reward in (0, 1)]
        second = [await play(server.url, "b", 1)]  # waits for the weights of step 1
        ungrouped = await play(server.url, None, 1)
    async with serving(tiny_model, tmp_path, train=True, steps=2, **options) as server:
        second.append(await play(server.url, "b", 0))
        await server.training
        late = [await play(server.url, "c", reward) for reward in (0, 1)]
        health = await openai_client(server.url).get("/health", cast_to=object)
    assert health == {"status": "ok", "training": False, "step": 2}
    stored = {each.key: each for each in read_episodes(tmp_path / "store")}
    expected = {(1, 0): first, (2, 1): second, (None, 1): [ungrouped], (None, 2): late}
    found = {key: (each.tags.get("step"), each.tags["version"]) for key, each in stored.items()}
    assert found == {key: step_and_version for step_and_version, keys in expected.items() for key in keys}
    rows = metrics(tmp_path)
    assert [(row["step"], row["lag"], row["reward"]) for row in rows] == [(1, 0, 0.5), (2, 0, 0.5)]
    assert all(row["logprob_gap"] < 1e-3 and row["grad_norm"] > 0 for row in rows)
    assert (tmp_path / "model" / "config.json").exists()
    with pytest.raises(ConfigError, match="different run"):  # it would serve the untrained model
        await serving(tiny_model, tmp_path, **options).__aenter__()


async def test_health_follows_the_weights_that_vllm_was_sent(tmp_path):
    model = save_model(tmp_path / "toy")
    weights = torch_backend(Policy.load(model, torch.device("cpu")), Settings()).weights()
    pool = VllmPool(LocalReplica(AsyncMock()), None, "disk", model, tmp_path)
    async with serve(adding(), engines=pool) as server:
        await pool.update_weights(weights, 3)
        assert (await server.http.get("/health")).json()["step"] == 3


@pytest.mark.parametrize("max_lag", [0, pytest.param(1, marks=pytest.mark.slow)])
async def test_a_backlog_of_sessions_is_all_trained_within_max_lag(max_lag, tmp_path):
    options = SMALL | {"steps": 5, "max_lag": max_lag}
    async with serving(save_model(tmp_path / "toy"), tmp_path / "run", train=True, **options) as server:
        keys = await asyncio.gather(*(play(server.url, group, reward) for group in "abcde" for reward in (0, 1)))
        await asyncio.wait_for(server.training, 60)
    lags = {
        each.key: each.tags["step"] - 1 - each.tags["version"] for each in read_episodes(tmp_path / "run" / "store")
    }
    assert sorted(lags) == sorted(keys) and max(lags.values()) == max_lag


async def test_a_restart_feeds_the_trainer_no_replayed_refused_or_evaluated_episode(tmp_path):
    recipe = toy_recipe(save_model(tmp_path / "toy"), algorithm="dapo", replay_steps=2, eval_samples=1, eval_every=1)
    groups = {}
    for steps, names in ((1, ["flat", "a"]), (2, ["b"])):
        async with serving(recipe, tmp_path / "run", train=True, steps=steps, **SMALL) as server:
            for name in names:
                groups[name] = [await play(server.url, name, reward) for reward in (1, int(name == "flat"))]
            await asyncio.wait_for(server.training, 60)
    found = {each.key: each.tags.get("step") for each in read_episodes(tmp_path / "run" / "store")}
    assert found == {key: step for name, step in {"flat": None, "a": 1, "b": 2}.items() for key in groups[name]}
    assert metrics(tmp_path / "run")[-1]["replay/groups"] == 1


@pytest.mark.parametrize("size", [1, 2])
async def test_ppo_trains_on_sessions_without_a_group(size, tmp_path):
    options = SMALL | {"group_size": size, "algorithm": "ppo", "steps": 1}
    async with serving(save_model(tmp_path / "toy"), tmp_path / "run", train=True, **options) as server:
        keys = [await play(server.url, None, reward) for reward in (1, None)[:size]]
        await asyncio.wait_for(server.training, 60)
    assert [each.key for each in read_episodes(tmp_path / "run" / "store") if each.tags.get("step")] == keys[:1]


async def test_the_key_in_the_environment_holds_in_python_too(tmp_path, monkeypatch):
    monkeypatch.setenv("AGENTRL_API_KEY", "secret")
    async with serving(save_model(tmp_path / "toy"), tmp_path / "run", port=0) as server:
        with pytest.raises(openai.AuthenticationError):
            await play(server.url, None, 1)


async def test_the_openai_example_runs_until_training_ends(tiny_model, tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "openai_agent.py"))
    recipe = Recipe.load("calculator").override(model=tiny_model, steps=1, max_new_tokens=2)
    async with serving(recipe, tmp_path, train=True, port=0, eval_tasks=recipe.eval_tasks[:2]) as server:
        await asyncio.wait_for(example["main"](server.url), 200)
    before, row = metrics(tmp_path)
    assert "eval_reward" in before and "eval_reward" in row
    assert (row["episodes"], row["failed_episodes"], row["lag"]) == (64, 0, 0)
    trained = Counter(each.tags["group"] for each in read_episodes(tmp_path / "store") if each.tags.get("step"))
    assert trained == dict.fromkeys("01234567", 8)


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--host 0.0.0.0", "needs an API key"),
        ("--api-key=", "key is empty"),
        ("--workers 1", "no workers"),
        ("--max-sessions 0", "above 0"),
        ("--train --temperature 0", "temperature above 0"),
        ("--port {taken}", "cannot listen"),
    ],
)
def test_bad_flags_are_refused_before_anything_loads(flags, problem, tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = flags.format(taken=taken.getsockname()[1]).split()
        assert main(["serve", "--model", str(tmp_path / "none"), "--out", str(tmp_path / "run"), *flags]) == 1
    assert problem in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.parametrize("stop", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_the_command_keeps_a_finished_session_however_it_is_stopped(stop, tiny_model, tmp_path):
    command = [sys.executable, "-m", "agentrl", "serve", "--model", tiny_model, "--port", "0", "--out", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://[\d.:]+", process.stdout.readline())[0]
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
                session = http.post("/sessions").json()
                http.post(f"{session['base_url']}/chat/completions", json={"messages": QUESTION, "max_tokens": 3})
                row = http.post(f"/sessions/{session['id']}/finish", json={"reward": 1.0}).json()
        finally:
            process.send_signal(stop)
    assert process.returncode == (143 if stop == signal.SIGTERM else -stop)
    assert main(["export", str(tmp_path), str(tmp_path / "rows.jsonl")]) == 0
    assert json.loads((tmp_path / "rows.jsonl").read_text()) == row and row["reward"] == 1
