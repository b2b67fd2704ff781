"""Real clients run a tool episode, and the record is the one that a session in process makes."""

import pytest

from tests.server.clients import FRAMEWORKS, PLAIN, reference
from tests.server.kit import SCRIPT, adding, ids, serve


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("client", PLAIN)
async def test_each_dialect_stores_the_ids_and_masks_of_a_session_in_process(client, stream):
    expected = await reference()
    async with serve(adding()) as server:
        session = await server.create()
        assert await PLAIN[client](session["base_url"], stream) == "9"
        row = await server.finish(session, reward=1)
    [segment] = expected.segments
    assert row["segments"] == [{"ids": segment.ids, "mask": segment.mask, "logprobs": segment.logprobs}]
    assert row["messages"] == expected.messages
    assert (row["reward"], row["stop_reason"], row["counters"]) == (1, "done", {})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("client", FRAMEWORKS)
async def test_a_framework_runs_an_episode_in_one_exact_segment(client, stream):
    async with serve(engine := adding()) as server:
        session = await server.create()
        assert await FRAMEWORKS[client](session["base_url"], stream) == "9"
        [segment] = (await server.finish(session, reward=1))["segments"]
    assert segment["ids"] == [*engine.requests[-1].prompt, *ids(SCRIPT[-1])]
    trained = [token for token, on in zip(segment["ids"], segment["mask"], strict=True) if on]
    assert trained == [token for text in SCRIPT for token in ids(text)]


@pytest.mark.parametrize("client", ["chat", "responses by id", "anthropic"])
async def test_plain_v1_answers_and_records_nothing(client):
    async with serve(adding()) as server:
        assert await PLAIN[client](f"{server.url}/v1", False) == "9"
        assert not server.sessions.directory.open and not await server.episodes.tags()
