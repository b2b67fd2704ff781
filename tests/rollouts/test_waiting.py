"""The time in which a request waits for its turn in the engine is not the episode's."""

import asyncio
import time

import pytest

from agentrl.calling import Clock
from agentrl.engines import ray_replicas
from agentrl.engines.protocol import Request
from agentrl.engines.waiting import report_waiting
from agentrl.rollouts.engine_watch import EngineWatch
from agentrl.rollouts.report import summarize
from agentrl.sampling import Sampling
from tests.rollouts.test_outcomes import ASK, rewards, run, saying


class Busy:
    async def generate(self, request, on_token):
        for _ in range(15):
            await asyncio.sleep(0.01)
            report_waiting()
        return await saying("1").generate(request, on_token)


async def test_short_waits_that_add_up_to_more_than_the_timeout_cost_an_episode_nothing():
    async def agent(session, task):
        for _ in range(8):
            await session.chat(ASK)
        return 1

    group = await run(agent, 1, Busy(), episode_timeout=1.0)
    assert rewards(group) == [1] and not summarize([group]).get("retries")


def test_requests_that_wait_together_give_their_time_back_once():
    watch = EngineWatch()
    watch.clock = Clock(10)
    with watch.request("a"):
        with watch.request("b"):
            time.sleep(0.2)
            report_waiting()
        report_waiting()
    assert watch.clock.seconds_left == pytest.approx(10, abs=0.1)


async def test_an_engines_actor_passes_the_word_on(monkeypatch):
    monkeypatch.setattr(ray_replicas, "BACKUP_SECONDS", 0.02)
    actor = ray_replicas.EngineActor.__new__(ray_replicas.EngineActor)
    actor.started, actor._engine = asyncio.Event(), Busy()
    actor.started.set()
    replies = [each async for each in actor.generate(Request(prompt=[1], sampling=Sampling()), 0.01)]
    assert ([], None) in replies and replies[-1][1] == "stop"
