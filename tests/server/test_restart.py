"""An outside agent's open session survives a restart of the server, and its `finish` can be sent again."""

import asyncio

import pytest

from agentrl.chat import ChatFormat
from agentrl.store import read_episodes
from tests.chat.kit import chat_format
from tests.server.kit import ADD, QUESTION, TOOLS, Training, adding, serve


def at(served, session):
    return session | {"base_url": f"{served.url}/sessions/{session['id']}/v1"}


async def turn(served, session, messages):
    answer = (await served.ask(at(served, session), messages=messages, tools=TOOLS)).raise_for_status().json()
    reply = answer["choices"][0]["message"]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "5"} for call in reply.get("tool_calls") or ()]
    return [*messages, reply, *results]


async def test_a_session_goes_on_through_restarts_and_ends_as_it_would_have(tmp_path):
    async with serve(adding()) as served:
        session, messages = await served.create(), QUESTION
        for _ in range(3):
            messages = await turn(served, session, messages)
        expected = await served.finish(session, reward=1.5)
    engine = adding()
    async with serve(engine, folder=tmp_path) as served:
        session, messages = await served.create(group="g", task={"n": 1}), QUESTION
    for _ in range(3):
        async with serve(engine, folder=tmp_path) as served:
            messages = await turn(served, session, messages)
            await served.http.post(f"/sessions/{session['id']}/reward", json={"reward": 0.5})
    async with serve(engine, folder=tmp_path) as served:
        row = await served.finish(session)
    assert len(engine.requests) == 3 and (row["group"], row["task"]) == ("g", {"n": 1})
    assert all(row[name] == expected[name] for name in ("messages", "segments", "reward", "counters"))


async def test_a_reply_that_the_restart_kept_from_its_client_is_not_trained_on(tmp_path):
    async with serve(adding(), folder=tmp_path) as served:
        session = await served.create()
        await turn(served, session, QUESTION)
    async with serve(adding(), folder=tmp_path) as served:
        await turn(served, session, QUESTION)
    async with serve(adding(), folder=tmp_path) as served:
        row = await served.finish(session, reward=1.0)
    assert (len(row["segments"]), row["counters"]) == (1, {"discarded_replies": 1})


@pytest.mark.parametrize(("day", "status"), [(1, 200), (2, 404)])
async def test_a_session_is_lost_if_its_prompt_would_have_other_tokens_of_the_same_number(tmp_path, day, status):
    tokenizer = chat_format("qwen3").tokenizer

    def dated(day):
        return ChatFormat(tokenizer, chat_template=f"Day {day}. {tokenizer.chat_template}")

    assert dated(1).prompt_length(QUESTION) == dated(day).prompt_length(QUESTION)
    async with serve(adding(), chat=dated(1), folder=tmp_path) as served:
        session = await served.create()
        (await served.ask(session)).raise_for_status()
    async with serve(adding(), chat=dated(day), folder=tmp_path) as served:
        assert (await served.http.post(f"/sessions/{session['id']}/finish")).status_code == status


async def test_a_previous_response_can_be_named_after_a_restart(tmp_path):
    tools = [{"type": "function", **ADD}]
    async with serve(adding(), folder=tmp_path) as served:
        session = await served.create()
        first = (await served.ask(session, "responses", tools=tools, instructions="Add.")).raise_for_status().json()
    async with serve(adding(), folder=tmp_path) as served:
        result = [{"type": "function_call_output", "call_id": first["output"][-1]["call_id"], "output": "5"}]
        fields = {"tools": tools, "instructions": "Add.", "input": result, "previous_response_id": first["id"]}
        (await served.ask(at(served, session), "responses", **fields)).raise_for_status()
        row = await served.finish(session, reward=1.0)
    assert [each["role"] for each in row["messages"]] == ["system", "user", "assistant", "tool", "assistant"]
    assert len(row["segments"]) == 1


async def test_finish_can_be_sent_again_at_any_time_and_counts_once(tmp_path):
    async with serve(adding(), folder=tmp_path) as served:
        session = await served.create()
        await turn(served, session, QUESTION)
        row, twin = await asyncio.gather(*(served.finish(session, reward=1.0) for _ in range(2)))
        await served.sessions.tidy()
        assert row == twin == await served.finish(session, reward=1.0)
    async with serve(adding(), folder=tmp_path) as served:
        assert row == await served.finish(session, reward=1.0)
        other = await served.http.post(f"/sessions/{session['id']}/finish", json={"reward": 0.0})
        assert (other.status_code, other.json()["error"]["code"]) == (409, "session_finished")
    assert [each.trajectory.reward for each in read_episodes(tmp_path)] == [1.0]


async def test_a_step_trains_on_a_group_that_a_restart_came_between(tmp_path):
    training = Training()
    async with serve(training, feed=training.feed, folder=tmp_path) as served:
        sessions = [await served.create(group="g") for _ in range(2)]
        for session in sessions:
            await served.ask(session)
        await served.finish(sessions[0], reward=0.0)
    training = Training()
    async with serve(training, feed=training.feed, folder=tmp_path) as served:
        await served.finish(sessions[1], reward=1.0)
        await training.run(1)
    assert training.lags == {session["id"]: 0 for session in sessions}


@pytest.mark.parametrize("has_the_lost_step", [True, False])
async def test_an_open_session_waits_while_the_steps_that_a_kill_undid_are_trained_again(tmp_path, has_the_lost_step):
    def reply_in(answer):
        return answer.raise_for_status().json()["choices"][0]["message"]

    async def go_on(session, messages, reward):
        await served.ask(at(served, session), messages=messages)
        await served.finish(session, reward=reward)

    killed = Training(places=2)
    async with serve(killed, feed=killed.feed, folder=tmp_path) as served:
        for reward in (0.0, 1.0) if has_the_lost_step else ():
            await go_on(await served.create(group="first"), QUESTION, reward)
        killed.version = 1
        sessions = [await served.create(group="second") for _ in range(2)]
        histories = [[*QUESTION, reply_in(await served.ask(session)), *QUESTION] for session in sessions]
    training = Training()
    steps = asyncio.create_task(training.run(2 if has_the_lost_step else 1))
    async with serve(training, feed=training.feed, folder=tmp_path) as served:
        await asyncio.gather(steps, *map(go_on, sessions, histories, (0.0, 1.0)))
    assert set(training.step_sizes) == {1}
    assert [training.lags[session["id"]] for session in sessions] == [0, 0]


@pytest.mark.parametrize("has_finished", [True, False])
async def test_a_session_with_no_reply_yet_waits_for_the_weights_that_the_rest_of_its_group_had(tmp_path, has_finished):
    async def play(session, reward):
        await served.ask(at(served, session), messages=QUESTION * 2)
        await served.finish(session, reward=reward)

    killed = Training(places=2)
    async with serve(killed, feed=killed.feed, folder=tmp_path) as served:
        for reward in (0.0, 1.0):
            await play(await served.create(group="first"), reward)
        killed.version = 1
        early, late = [await served.create(group="second") for _ in range(2)]
        await (play(early, 0.0) if has_finished else served.ask(early))
    training = Training(places=1)
    async with serve(training, feed=training.feed, folder=tmp_path) as served:
        playing = asyncio.gather(play(late, 1.0), *([] if has_finished else [play(early, 0.0)]))
        await asyncio.sleep(0.2)  # The trainer is still busy.
        await asyncio.gather(training.run(2), playing)
    assert training.step_sizes == [1, 1] and training.lags[early["id"]] == training.lags[late["id"]] == 0
