"""Each seat of an episode has its own conversation and reward, and is compared only with the same seat."""

import asyncio
import itertools
import json
from dataclasses import replace

import httpx
import pytest

from agentrl import AgentLoop, OutageError, Reward, Sampling, Step
from agentrl.errors import ConfigError, EngineError
from agentrl.rollouts.report import held_out_summary, summarize
from agentrl.rollouts.schedule import launch_order
from agentrl.rollouts.summary import stored_group
from agentrl.server.session_host import SessionHost
from agentrl.store import read_episodes
from agentrl.testing import ScriptedEngine
from tests.envs.kit import contents, encode, scripted
from tests.rollouts.test_outcomes import job, run, worker_for
from tests.server.kit import adding, serve
from tests.server.test_sessions import feed_of, play


def ask(text):
    return [{"role": "user", "content": text}]


def playing(*results):
    """An agent whose seats x and o each reply once. Its episodes return, or raise, these results in turn."""
    remaining = iter(results)

    async def agent(session, task):
        result = next(remaining)
        for name in "xo":
            await session.role(name).chat(ask(f"You are {name}."))
        if isinstance(result, Exception):
            raise result
        return result

    return agent


async def stored(worker, group):
    return {episode.key: episode.trajectory for episode in await worker.episodes.get(group.episodes)}


async def test_each_seat_has_its_own_conversation_reward_and_row():
    worker = await worker_for(playing({"x": 1, "o": -1}, {"x": -1, "o": 1}, 0.5))
    group = await worker.run_group(job(3))
    assert group.rewards == {"g/0/o": -1, "g/0/x": 1, "g/1/o": 1, "g/1/x": -1, "g/2/o": 0.5, "g/2/x": 0.5}
    for key, trajectory in (await stored(worker, group)).items():
        assert contents(trajectory) == [f"You are {key[-1]}.", "1"]
        assert (trajectory.role, trajectory.reward, trajectory.num_turns) == (key[-1], group.rewards[key], 1)


async def test_metrics_count_episodes_and_give_each_roles_reward():
    group = await run(playing({"x": 1, "o": -1}, {"x": 1, "o": -1}, {"x": -1, "o": 1}, ValueError()), 4)
    metrics = summarize([group])
    assert (metrics["episodes"], metrics["failed_episodes"], metrics["turns"]) == (4, 1, 2)
    assert (metrics["stop/done"], metrics["stop/error"]) == (0.75, 0.25)
    assert (metrics["role/x/reward"], metrics["role/o/reward"]) == (0, -0.5)
    held_out = held_out_summary([group], pass_reward=1)
    assert (held_out["pass@1"], held_out["pass@4"], "pass@8" in held_out) == ((2 / 4 + 1 / 4) / 2, 1, False)


async def test_rewards_that_differ_only_between_roles_teach_nothing():
    assert not (await run(playing(*[{"x": 1, "o": -1}] * 2), 2)).rewards_differ


async def test_a_failure_counts_against_every_seat_and_ranks_within_its_role():
    group = await run(playing({"x": 5, "o": -7}, ValueError("bad move")), 2)
    assert group.rewards == {"g/0/o": -7, "g/0/x": 5, "g/1/o": -7, "g/1/x": 0}
    assert group.episodes["g/1/x"]["error"].startswith("ValueError: bad move")


async def test_a_timeout_fails_a_seat_that_had_finished():
    async def agent(session, task):
        await AgentLoop()(session.role("solver"), task)
        await asyncio.sleep(9)

    summary = (await run(agent, 1, episode_timeout=0.5)).episodes["g/0/solver"]
    assert (summary["stop_reason"], summary["outcome"]) == ("timeout", "failed")


async def test_an_outage_in_any_seat_plays_the_episode_again():
    calls = itertools.count()

    def reply(request):
        if next(calls) == 1:
            raise EngineError("down")
        return encode("1")

    async def agent(session, task):
        await session.chat(ask("Go."))
        try:
            await session.role("user", train=False).chat(ask("Answer."))
        except EngineError:
            return 0
        return 1

    group = await run(agent, 1, ScriptedEngine(reply))
    assert (group.rewards, group.episodes["g/0"]["counters"]) == ({"g/0": 1}, {"retries": 1})


async def test_an_untrained_seat_has_no_row_no_tokens_and_no_part_in_the_messages():
    async def agent(session, task):
        await session.chat(ask("Help me."))
        await session.role("user", train=False).chat(ask("The secret is 7."))
        return {None: 1, "user": 5}

    seen = []
    worker = await worker_for(agent, reward=lambda trajectory, task: seen.append(trajectory) or 0)
    group = await worker.run_group(job(1))
    assert group.rewards == {"g/0": 1}
    for trajectory in (*seen, *(await stored(worker, group)).values()):
        assert contents(trajectory) == ["Help me.", "1"]
        assert [sum(segment.mask) for segment in trajectory.segments] == [2]
        assert [message["content"] for message in trajectory.untrained["user"]] == ["The secret is 7.", "1"]


async def test_an_episode_in_which_only_an_untrained_seat_replied_is_left_out():
    async def agent(session, task):
        await session.role("user", train=False).chat(ask("Go."))
        return {"user": -1, "helper": 1}

    group = await run(agent, 1)
    assert (group.rewards, group.problem) == ({}, "the agent never called the model in a trained seat")


async def test_a_seat_that_never_got_to_move_has_no_row():
    async def agent(session, task):
        session.role(1)
        session.counters["forfeits"] += 1
        await session.role(0).chat(ask("Go."))
        return {0: -1, 1: 1, 2: 1}

    group = await run(agent, 1)
    assert (group.rewards, group.is_complete, summarize([group])["forfeits"]) == ({"g/0/0": -1}, True, 1)


async def test_reward_functions_see_one_role_at_a_time_and_turn_rewards_stay_with_their_seat():
    class Pays:
        def reset(self, task):
            return "Go."

        def step(self, message):
            return Step(reward=3, done=True)

    async def agent(session, task):
        await AgentLoop(env=Pays)(session.role("solver"), task)
        await session.role("critic").chat(ask("Well?"))

    def by_role(trajectories, task):
        (role,) = {trajectory.role for trajectory in trajectories}
        return [{"solver": 10, "critic": 20}[role]] * len(trajectories)

    group = await run(agent, 2, reward=Reward(by_role, group=True))
    assert list(group.rewards.values()) == [20, 13, 20, 13]


@pytest.mark.parametrize("returned", [{"x": 1, "0": -1}, {"reward": 1}, {"x": "won", "o": 0}, {"x/y": 1}, [1, -1]])
async def test_rewards_that_fit_no_seat_stop_the_run(returned):
    with pytest.raises(ConfigError, match="role"):
        await run(playing(returned), 1)


async def test_a_seat_without_a_reward_is_named():
    group = await run(playing({"x": 1}), 1)
    assert group.episodes["g/0/o"]["error"].startswith("no reward")
    assert group.episodes["g/0/x"]["outcome"] == "finished"


def test_taking_a_role():
    session = scripted(sampling=Sampling(seed=1))
    first, second = session.role("x"), session.role(2, train=False)
    assert session.role("x") is first
    assert first.role("2", train=False) is second
    assert len({session.sampling.seed, first.sampling.seed, second.sampling.seed}) == 3
    assert scripted(sampling=Sampling(seed=1)).role("x").sampling == first.sampling
    with pytest.raises(ConfigError, match="was taken with train=False"):
        session.role(2)
    for name in ("", None, "a/b", "a\nb", "a" * 65, 1.5):
        with pytest.raises(ConfigError, match="a role's name"):
            session.role(name)


def test_keys_with_roles_sort_in_launch_order():
    keys = ["eval-2/2", "eval-2/2/player-1", "eval-2/10/a", "eval-10/0/7"]
    assert sorted(set(keys), key=launch_order) == keys


async def test_resuming_keeps_whole_episodes_and_plays_again_one_that_lacks_a_seat():
    worker = await worker_for(playing({"x": 1, "o": -1}, {"x": 2, "o": -2}, OutageError("down")), retries=0)
    await worker.run_group(job(3))
    await worker.episodes.delete(["g/1/o"])

    async def alone(session, task):
        await session.role("solo").chat(ask("Go."))
        return 9

    worker = replace(worker, programs={"": replace(worker.programs[""], agent=alone)})
    expected = {"g/0/o": -1, "g/0/x": 1, "g/1/solo": 9, "g/2/solo": 9}
    for _ in range(2):
        group = await worker.run_group(job(3, await stored_group(worker.episodes, "g")))
        assert list(group.rewards.items()) == list(expected.items())
        assert (await worker.episodes.tags()).keys() == expected.keys()


async def test_an_outside_agent_gets_a_base_url_for_each_role():
    def agent(session, task):
        for seat in (session.role("x"), session.role("o"), session.role("host", train=False)):
            body = {"model": "any", "messages": ask(f"You are {seat.role_name}.")}
            httpx.post(f"{seat.base_url}/chat/completions", json=body, trust_env=False).raise_for_status()
        return {"x": 1, "o": -1}

    host = SessionHost()
    worker = replace(await worker_for(agent), host=host)
    try:
        group = await worker.run_group(job(1))
    finally:
        await host.aclose()
    assert group.rewards == {"g/0/o": -1, "g/0/x": 1}
    for trajectory in (await stored(worker, group)).values():
        assert contents(trajectory) == [f"You are {trajectory.role}.", "1"]
        assert "You are host." in json.dumps(trajectory.untrained)


async def test_a_servers_sessions_are_compared_with_the_same_role_in_their_group(tmp_path):
    async with serve(adding(), feed=(feed := feed_of(2, 2)), folder=tmp_path) as server:
        x1, o1, x2, o2 = [await play(server, n, group="game", role=role) for n, role in enumerate("xoxo")]
        assert [group.rewards for group in await feed.take(2)] == [{x1: 0, x2: 2}, {o1: 1, o2: 3}]
        assert (await server.http.post("/sessions", json={"role": "a/b"})).status_code == 400
    assert {each.key: each.trajectory.role for each in read_episodes(tmp_path)} == {x1: "x", x2: "x", o1: "o", o2: "o"}
