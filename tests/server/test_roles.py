"""Seats of programs that use the standalone server."""

from agentrl.store import read_episodes
from tests.server.kit import adding, serve
from tests.server.test_sessions import feed_of, play


async def test_sessions_are_compared_with_the_same_role_in_their_group(tmp_path):
    async with serve(adding(), feed=(feed := feed_of(2, 2)), folder=tmp_path) as server:
        x1, o1, x2, o2 = [await play(server, n, group="game", role=role) for n, role in enumerate("xoxo")]
        assert [group.rewards for group in await feed.take(2)] == [{x1: 0, x2: 2}, {o1: 1, o2: 3}]
        assert (await server.http.post("/sessions", json={"role": "a/b"})).status_code == 400
    assert {each.key: each.trajectory.role for each in read_episodes(tmp_path)} == {x1: "x", x2: "x", o1: "o", o2: "o"}
