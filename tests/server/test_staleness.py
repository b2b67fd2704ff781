"""No session is trained on more than `max_lag` steps after it began, and none is lost in silence."""

import asyncio
import random

import pytest

from agentrl.store import read_episodes
from tests.server.kit import Training, serve, until


@pytest.fixture(autouse=True)
def quick_rounds(monkeypatch):
    monkeypatch.setattr("agentrl.server.sessions.TIDY_SECONDS", 0.01)


async def begin(server, group, **body):
    session = await server.create(group=group, **body)
    (await server.ask(session)).raise_for_status()
    return session


async def play(server, group, seconds=0.0):
    session = await begin(server, group)
    await asyncio.sleep(seconds)
    return (await server.finish(session, reward=1))["id"]


@pytest.mark.parametrize("max_lag", [0, 1, 2])
async def test_a_client_that_starts_everything_at_once_has_all_trained_within_the_bound(max_lag):
    rng = random.Random(max_lag)
    training = Training(max_lag=max_lag, groups_per_step=2)
    async with serve(training.engine, feed=training.feed) as server:
        groups = rng.sample([str(n) for n in range(12)] * 2, 24)
        pauses = [rng.choice([0, 0, 0.01, 0.15]) for _ in groups]
        *keys, _ = await asyncio.gather(*map(play, [server] * 24, groups, pauses), training.run(6))
    assert sorted(training.lags) == sorted(keys) and max(training.lags.values()) <= max_lag
    assert training.step_sizes == [2] * 6


async def test_a_waiting_step_shows_only_the_groups_that_it_will_take():
    """After a resume, a group may come from the weights of a later step, and it is not due yet."""
    training, shown = Training(places=3), []
    async with serve(training.engine, feed=training.feed) as server:
        slow = await begin(server, "slow")
        training.version = 1
        for _ in range(2):
            await play(server, "later")
        training.version = 0
        taking = asyncio.create_task(training.feed.take(1, shown.append))
        for group in ("quick", "quick", "slow"):
            await play(server, group)
        await server.finish(slow, reward=0)
        taken = await taking
    assert len(taken) == 2 and shown[-1] and all(group in taken for groups in shown for group in groups)


async def test_a_step_waits_for_a_slow_session_that_would_be_too_stale_for_the_next():
    training = Training(max_lag=1)
    async with serve(training.engine, feed=training.feed) as server:
        steps = asyncio.create_task(training.run(2))
        slow = await begin(server, "slow")
        for group in ("slow", "a", "a", "b", "b"):
            await play(server, group)
        await asyncio.sleep(0.1)
        assert training.version == 1
        (await server.ask(slow)).raise_for_status()
        await server.finish(slow, reward=0)
        await steps
    assert training.lags[slow["id"]] == 1


async def test_a_silent_session_is_stored_and_reported_and_its_group_is_trained_without_it(tmp_path, caplog):
    training = Training(group_size=3, straggler_timeout=0.3, group_timeout=0.01)
    async with serve(training.engine, feed=training.feed, folder=tmp_path) as server:
        silent, *others = [await begin(server, "g") for _ in range(3)]
        rows = [await server.finish(session, reward=1) for session in others]
        await training.run(1)
        (await server.ask(silent)).raise_for_status()
        late = await server.finish(silent, reward=1)
    assert set(training.lags) == {row["id"] for row in rows}
    assert (late["counters"]["too_stale"], rows[0]["counters"]) == (1, {}) and silent["id"] in caplog.text
    assert {each.key: each.tags["to_train"] for each in read_episodes(tmp_path)}[silent["id"]] is False


async def test_a_client_that_takes_turns_among_more_groups_than_fit_is_not_stuck(monkeypatch, caplog):
    monkeypatch.setattr("agentrl.server.feed.STUCK_SECONDS", 0.01)
    training = Training()
    async with serve(training.engine, feed=training.feed) as server:
        step = asyncio.create_task(training.run(1))
        keys = [await play(server, group) for group in "abcabc"]
        await step
    assert training.lags == dict.fromkeys(keys, 0) and caplog.text.count("more than groups_per_step") == 1


async def test_the_seats_of_a_game_share_a_place_and_another_game_waits():
    training = Training()
    async with serve(training.engine, feed=training.feed) as server:
        seats = [await begin(server, "game", role=role) for role in "xoxo"]
        waiting = asyncio.create_task(begin(server, "other", role="x"))
        await until(lambda: server.sessions.dispatcher.queued)
        for seat in seats:
            await server.finish(seat, reward=1)
        assert not waiting.done()
        await training.run(1)
        await waiting
    assert training.step_sizes == [2]


async def test_stored_sessions_that_are_too_stale_for_a_resumed_run_are_reported(tmp_path, caplog):
    before = Training()
    async with serve(before.engine, feed=before.feed, folder=tmp_path) as server:
        key = await play(server, "g")
    after = Training()
    after.version = 1
    async with serve(after.engine, feed=after.feed, folder=tmp_path):
        assert f"session {key} is not trained on" in caplog.text
