import asyncio
import json

import openai
import pytest

from agentrl.store import StoreError, read_episodes
from tests.server.kit import BODIES, QUESTION, HeldEngine, Training, adding, ids, openai_client, saying, serve, until


def sampled(row):
    return [[i for i, on in zip(each["ids"], each["mask"], strict=True) if on] for each in row["segments"]]


def feed_of(group_size, slots, **limits):
    feed = Training(group_size, places=slots, **limits).feed
    feed.compares = group_size > 1
    return feed


async def play(server, reward, **body):
    session = await server.create(**body)
    (await server.ask(session)).raise_for_status()
    return (await server.finish(session, reward=reward))["id"]


async def test_a_client_that_times_out_and_retries_leaves_only_the_reply_it_used():
    async with serve(engine := HeldEngine("lost", "used")) as server:
        session = await server.create()
        async with openai_client(session["base_url"], max_retries=5, timeout=openai.Timeout(60, read=0.3)) as client:
            asking = asyncio.create_task(client.chat.completions.create(model="any", messages=QUESTION))
            await until(lambda: engine.cancelled)
            engine.texts = ["used"]
            engine.go.set()
            assert (await asking).choices[0].message.content == "used"
        assert sampled(await server.finish(session, reward=1)) == [ids("used")]


async def test_every_reply_that_a_client_resamples_is_trained_on():
    async with serve(saying("bad", "worse", "{}")) as server:
        session = await server.create()
        for _ in range(3):
            await server.ask(session)
        row = await server.finish(session, reward=1)
    assert sampled(row) == [ids("bad"), ids("worse"), ids("{}")] and row["messages"][-1]["content"] == "{}"


@pytest.mark.parametrize("stream", [False, True])
async def test_a_choice_that_was_sampled_for_a_client_that_left_is_not_trained_on(stream):
    class HoldsTheSecond:
        def __init__(self):
            self.script, self.calls, self.cancelled = saying("lost", "used"), 0, False

        async def generate(self, request, on_token=None):
            self.calls += 1
            if self.calls == 2:
                try:
                    await asyncio.Event().wait()
                finally:
                    self.cancelled = True
            return await self.script.generate(request, on_token)

    async with serve(engine := HoldsTheSecond()) as server:
        session = await server.create()
        asking = asyncio.ensure_future(server.ask(session, n=2, stream=stream))
        recorded = server.sessions.directory.open[session["id"]].session
        await until(lambda: recorded.trajectory().turns)
        asking.cancel()
        await until(lambda: engine.cancelled)
        await server.ask(session)
        row = await server.finish(session, reward=1)
    assert (sampled(row), row["counters"]) == ([ids("used")], {"discarded_replies": 1})


async def test_sessions_that_fail_or_expire_rank_last_and_outages_are_left_out():
    feed = feed_of(7, 1)
    async with serve(saying(*"abcdefg"), feed=feed) as server:
        sessions = [await server.create(group="g") for _ in range(7)]
        for session in sessions:
            await server.ask(session)
        down = await server.ask(sessions[5])  # the script has run out, so the engine fails
        endings = [{"reward": 1}, {"reward": -2}, {"error": "bad JSON"}, {}, {"outage": True}, {"reward": -9}]
        for session, ending in zip(sessions, endings, strict=False):
            await server.finish(session, **ending)
        server.sessions.directory.open[sessions[6]["id"]].last_used -= 10**6
        await server.sessions.tidy()
        [group] = await feed.take(1)
    assert down.status_code == 500
    assert [group.rewards.get(session["id"]) for session in sessions] == [1, -2, -2, -2, None, None, -2]


async def test_sub_agents_at_once_and_a_compacted_history_become_exact_segments():
    async with serve(engine := saying("one", "two", "three")) as server:
        session = await server.create()
        await asyncio.gather(*(server.ask(session, messages=[{"role": "user", "content": c}]) for c in "ab"))
        await server.ask(session, messages=[{"role": "user", "content": "In short: one, two."}])
        row = await server.finish(session, reward=1)
    assert sampled(row) == [ids("one"), ids("two"), ids("three")]
    assert [each["ids"] for each in row["segments"]] == [
        [*request.prompt, *reply] for request, reply in zip(engine.requests, engine.replies, strict=True)
    ]


async def test_a_session_with_no_model_call_is_not_scored_and_a_failed_agent_earns_nothing():
    async with serve(adding()) as server:
        empty, failed = await server.finish(await server.create(), reward=1), await server.create()
        await server.ask(failed)
        failed = await server.finish(failed, reward=1, error="the browser crashed")
    assert (empty["reward"], empty["stop_reason"], empty["segments"]) == (None, "error", [])
    assert "never called the model" in empty["error"]
    assert (failed["reward"], failed["stop_reason"], failed["error"]) == (0, "error", "the browser crashed")


async def test_turns_are_rewarded_by_id_or_index_and_add_up():
    async with serve(saying("a", "b")) as server:
        session = await server.create(task={"level": 3})
        first = (await server.ask(session)).json()
        await server.ask(session, messages=[*QUESTION, first["choices"][0]["message"], *QUESTION])
        bodies = [{"turn": first["id"]}, {"turn": 0}, {}, {"turn": 2}, {"turn": "x"}, {"reward": "1"}, {"score": 1}]
        answers = [
            await server.http.post(f"/sessions/{session['id']}/reward", json={"reward": 0.5} | b) for b in bodies
        ]
        turns = server.sessions.directory.open[session["id"]].session.trajectory().turns
        row = await server.finish(session)
    assert [answer.status_code for answer in answers] == [200] * 3 + [400] * 4
    assert ([turn.reward for turn in turns], row["reward"], row["task"]) == ([1, 0.5], 1.5, {"level": 3})


async def test_a_full_context_ends_the_episode_as_max_tokens_and_is_scored():
    async with serve(saying("a"), max_tokens=100) as server:
        session = await server.create()
        await server.ask(session)
        assert (await server.ask(session, messages=QUESTION * 5)).status_code == 400
        row = await server.finish(session, reward=0)
    assert (row["stop_reason"], row["reward"]) == ("max_tokens", 0)


async def test_finishing_cancels_calls_in_flight_and_happens_once():
    async with serve(engine := HeldEngine("late")) as server:
        session = await server.create()
        asking = asyncio.create_task(server.ask(session))
        await until(lambda: engine.started)
        assert (await server.finish(session))["segments"] == []
        again = await server.http.post(f"/sessions/{session['id']}/finish", json={"reward": 1})
        unknown = await server.http.post(f"/sessions/{'0' * 32}/finish")
        statuses = [answer.status_code for answer in (await asking, again, await server.ask(session), unknown)]
    assert (statuses, engine.cancelled, again.json()["error"]["code"]) == ([409, 409, 409, 404], 1, "session_finished")


async def test_a_session_that_could_not_be_stored_can_be_finished_again(monkeypatch):
    async def full(*_):
        raise StoreError("no space left on device")

    async with serve(saying("kept")) as server:
        await server.ask(session := await server.create())
        with monkeypatch.context() as patch:
            patch.setattr(server.episodes, "put", full)
            assert (await server.http.post(f"/sessions/{session['id']}/finish")).status_code == 500
        assert sampled(await server.finish(session, reward=1)) == [ids("kept")]


async def test_idle_sessions_expire_finished_ones_leave_memory_and_shutdown_keeps_them(tmp_path):
    async with serve(adding(), folder=tmp_path) as server:
        await server.ask(idle := await server.create())
        await server.create()
        server.sessions.directory.open[idle["id"]].last_used -= 3601
        early = await play(server, 1)
        await server.sessions.tidy()
        assert (await server.ask(idle)).json()["error"]["code"] == "session_expired"
        assert await server.episodes.tags() == {} and len(server.sessions.directory.open) == 1
        late = await play(server, 2)
    stored = {each.key: (each.trajectory.reward, each.trajectory.stop_reason) for each in read_episodes(tmp_path)}
    assert stored == {idle["id"]: (None, "timeout"), early: (1, "done"), late: (2, "done")}


@pytest.mark.parametrize(
    ("fields", "trained_as"),
    [
        ({"temperature": 0}, {"temperature": 1}),
        ({"top_k": 1}, {"top_k": 0}),
        ({"top_p": 0.95, "temperature": 0.7}, {}),
        ({"top_k": 5}, {}),
    ],
)
async def test_a_trained_session_samples_as_asked_unless_that_is_greedy(fields, trained_as):
    async with serve(engine := adding(), feed=feed_of(2, 1)) as server:
        trained, ungrouped = await server.create(group="g"), await server.create()
        assert (trained["trained"], ungrouped["trained"]) == (True, False)
        for where in (trained, ungrouped, None):
            (await server.ask(where, reasoning_effort="low", **fields)).raise_for_status()
    used = [{name: getattr(request.sampling, name) for name in fields} for request in engine.requests]
    assert used == [fields | trained_as, fields, fields]


async def test_one_seed_does_not_make_a_trained_group_equal():
    async with serve(engine := adding(), feed=feed_of(2, 1)) as server:
        for _ in range(2):
            await server.ask(await server.create(group="g"), seed=42)
    assert engine.requests[0].sampling.seed != engine.requests[1].sampling.seed


async def test_sessions_are_grouped_by_id_and_new_ones_wait_for_the_next_weights():
    async with serve(engine := adding(), feed=(feed := feed_of(2, 2))) as server:
        a1, b1, _, b2, a2 = [await play(server, n, group=group) for n, group in enumerate(["a", "b", None, "b", "a"])]
        assert [group.rewards for group in await feed.take(2)] == [{b1: 1, b2: 3}, {a1: 0, a2: 4}]
        waiting = asyncio.create_task(play(server, 1, group="a"))
        await until(lambda: server.sessions.dispatcher.queued)
        assert (len(engine.requests), waiting.done()) == (5, False)
        feed.open(2)
        await waiting


async def test_a_short_group_closes_once_idle_and_one_with_nothing_to_compare_is_passed_over(caplog):
    async with serve(adding(), feed=(feed := feed_of(8, 9, group_timeout=1e-9))) as server:
        last, lonely = await server.create(group="short"), await server.create(group="lonely")
        first, _ = await play(server, 1, group="short"), await play(server, 1, group="lonely")
        await server.finish(lonely, reward=1)
        await server.sessions.tidy()
        await server.ask(last)
        await server.finish(last, reward=0)
        await server.sessions.tidy()
        assert [group.rewards for group in await feed.take(1)] == [{first: 1, last["id"]: 0}]
        assert set(await server.episodes.tags()) == {first, last["id"]}
    assert "'lonely' is not trained on" in caplog.text


async def test_rollouts_stream_back_scored_and_stored(tmp_path):
    tasks = [{"prompt": "Sum?", "answer": "9"}, {"prompt": "Sum?", "answer": "8"}, {"answer": "no prompt"}]
    async with serve(adding(), folder=tmp_path, max_queue=2) as server:
        answer = await server.http.post("/rollouts", json={"tasks": tasks})
        assert (await server.http.post("/rollouts", json={"tasks": [{"prompt": "x" * 10**6}]})).status_code == 400
    rows = [json.loads(line) for line in answer.text.splitlines()]
    assert [(row["index"], row.get("reward")) for row in rows] == [(0, 1), (0, 1), (1, 0), (1, 0), (2, None)]
    assert "needs `prompt`" in rows[-1]["error"]
    assert {each.key for each in read_episodes(tmp_path)} == {row["id"] for row in rows[:-1]}


@pytest.mark.parametrize("route", ["whole", "stream", "rollouts"])
async def test_a_disconnect_cancels_generation(route):
    async with serve(engine := HeldEngine("Hello")) as server:
        body = BODIES["responses"] | {"stream": route == "stream"}
        path, body = ("/rollouts", {"tasks": [{"prompt": "?"}]}) if route == "rollouts" else ("/v1/responses", body)
        asking = asyncio.create_task(server.http.post(path, json=body))
        await until(lambda: engine.started)
        asking.cancel()
        await until(lambda: engine.cancelled == engine.started and not server.sessions.dispatcher.queued)
