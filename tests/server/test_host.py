"""`session.base_url` in a recipe."""

import asyncio
import json
import pickle
import subprocess
import sys
import time
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import httpx
import openai
import pytest

import agentrl
from agentrl import Recipe, Sampling, Session
from agentrl.errors import EngineError
from agentrl.rollouts.context_limit import ContextFull, PromptTooLong
from agentrl.server.session_host import SessionHost
from agentrl.testing import ScriptedEngine
from tests.chat.kit import chat_format
from tests.commands.toy import save_model
from tests.server.clients import PLAIN, reference
from tests.server.kit import QUESTION, HeldEngine, adding, ids, openai_client, saying, until

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
async def host():
    host = pickle.loads(pickle.dumps(SessionHost()))
    yield host
    await host.aclose()


async def ask(session, messages=QUESTION, **options):
    async with openai_client(session.base_url) as client:
        return await client.chat.completions.create(model="any", messages=messages, **options)


def test_the_host_and_the_flags_load_no_web_stack():
    code = "import sys, agentrl.cli, agentrl.server.session_host; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"fastapi", "starlette", "uvicorn", "prometheus_client"} & set(loaded)


async def test_a_url_is_private_to_its_episode_and_can_be_read_on_a_thread(host):
    sessions = [Session(adding(), chat_format("qwen3")) for _ in range(2)]
    with host.expose(sessions[0]), host.expose(sessions[1]):
        urls = await asyncio.gather(*(asyncio.to_thread(getattr, session, "base_url") for session in sessions))
        assert await PLAIN["anthropic"](urls[0], True) == "9"
    assert [session.trajectory().segments for session in sessions] == [(await reference()).segments, []]
    async with httpx.AsyncClient(base_url=urls[0].partition("/sessions")[0], trust_env=False) as http:
        assert (await http.get(f"{urls[1]}/models")).status_code == 409
        assert [(await http.post(path)).status_code for path in ("/sessions", "/v1/responses")] == [404, 404]
        assert {(await http.get(path)).status_code for path in ("/metrics", "/openapi.json", "/v1/models")} == {404}


def ask_blocking(session):
    with openai.OpenAI(base_url=session.base_url, api_key="none", timeout=60) as client:
        return client.chat.completions.create(model="any", messages=QUESTION).choices[0].message.content


def test_a_plain_function_with_a_blocking_client_is_an_agent(tmp_path):
    def agent(session, task):
        return len(ask_blocking(session))

    recipe = Recipe(model=save_model(tmp_path), agent=agent, tasks=[{}], group_size=2, max_new_tokens=4)
    first, second = agentrl.rollout(recipe)
    assert [first.reward, second.reward] == [len(first.final_answer), len(second.final_answer)]


def test_an_agent_that_blocks_its_own_server_stops_the_run_and_is_told_why(tmp_path, monkeypatch):
    async def agent(session, task):
        await asyncio.sleep(0)
        with suppress(openai.BadRequestError):
            ask_blocking(session)

    monkeypatch.setattr("agentrl.server.relay.OWN_BLOCK_SECONDS", 0)
    with pytest.raises(agentrl.ConfigError, match="blocking the event loop"):
        agentrl.rollout(Recipe(model=save_model(tmp_path), agent=agent, tasks=[{}], group_size=2))


async def test_a_client_that_hangs_up_cancels_its_generation(host):
    with host.expose(session := Session(engine := HeldEngine("Hi there"), chat_format("qwen3"))):
        asking = asyncio.create_task(ask(session))
        await until(lambda: engine.started)
        asking.cancel()
        await until(lambda: engine.cancelled)


async def test_a_call_outlasts_a_block_by_another_agent(host, monkeypatch):
    monkeypatch.setattr("agentrl.server.relay.OWN_BLOCK_SECONDS", 0)
    waiting, blocking = (Session(saying("Hi"), chat_format("qwen3")) for _ in range(2))
    with host.expose(waiting), host.expose(blocking):
        assert waiting.base_url
        asking = asyncio.get_running_loop().run_in_executor(None, ask_blocking, waiting)
        time.sleep(0.7)
        assert await asking == "Hi"


@pytest.mark.parametrize(("own", "trained", "used"), [(0.8, True, 0.8), (0.8, False, 0), (0, True, 0)])
async def test_a_greedy_call_is_sampled_as_the_recipe_says_only_in_an_episode_that_is_trained_on(
    host, own, trained, used
):
    session = Session(engine := adding(), chat_format("qwen3"), sampling=Sampling(temperature=own))
    with host.expose(session, trained=trained):
        await ask(session, temperature=0)
    assert engine.requests[0].sampling.temperature == used


@pytest.mark.parametrize("swallowed", [(), (openai.APIError,)])
async def test_a_failed_call_ends_the_episode_as_in_process(host, swallowed):
    session = Session(saying("a"), chat_format("qwen3"), max_tokens=100)
    with pytest.raises(PromptTooLong), host.expose(session), suppress(*swallowed):
        await ask(session, QUESTION * 5)
    with nullcontext() if swallowed else pytest.raises(ContextFull), host.expose(session), suppress(*swallowed):
        await ask(session)
        await ask(session, QUESTION * 5)
    assert not swallowed or session.trajectory().stop_reason == "max_tokens"
    with pytest.raises(EngineError), host.expose(session), suppress(*swallowed):
        await ask(session)


async def test_the_agents_sdk_example_earns_its_reward_in_one_segment(host):
    recipe, chat = Recipe.load(EXAMPLES / "agents_sdk.py"), chat_format("smollm2-real")
    task = recipe.tasks[0]
    replies = [f"CALL calculator {json.dumps({'expression': task['answer'] + ' * 1'})}", task["answer"]]
    session = Session(ScriptedEngine([ids(reply, chat) for reply in replies]), chat)
    with host.expose(session):
        assert await recipe.agent(session, task) == 1
    trajectory = session.trajectory()
    assert (len(trajectory.segments), trajectory.messages[-2]["content"]) == (1, task["answer"])


def test_the_agents_sdk_example_trains(tiny_model, tmp_path):
    recipe = replace(Recipe.load(EXAMPLES / "agents_sdk.py"), model=tiny_model, eval_tasks=None, max_new_tokens=4)
    [row] = agentrl.train(recipe, tmp_path, steps=1, groups_per_step=1, group_size=2, dtype="float32").metrics
    assert (row["episodes"], row["failed_episodes"], row["logprob_gap"] < 1e-3) == (2, 0, True)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_scripted_episode_has_the_same_ids_in_process_on_a_worker_and_through_each_dialect(
    workers, tiny_model, request
):
    async def agent(session, task):
        from tests.chat.kit import chat_format
        from tests.server import clients, kit

        session.engine, session.chat_format = kit.adding(), chat_format("qwen3")
        client = clients.PLAIN.get(task["client"])
        return float(await (client(session.base_url, True) if client else clients.in_process(session)) == "9")

    if workers:
        request.getfixturevalue("ray_session")
    tasks = [{"client": client} for client in ("", "chat", "responses by id", "anthropic")]
    trajectories = agentrl.rollout(Recipe(model=tiny_model, agent=agent, tasks=tasks, group_size=1, workers=workers))
    expected = asyncio.run(reference()).segments
    assert [(each.error, each.reward, each.segments) for each in trajectories] == [(None, 1, expected)] * 4
