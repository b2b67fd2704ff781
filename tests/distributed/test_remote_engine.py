import asyncio
import os
import signal
from contextlib import aclosing, asynccontextmanager
from functools import partial

import pytest
import torch

pytest.importorskip("ray")

from agentrl.cluster.supervisor import Supervisor
from agentrl.engines.protocol import EngineUnavailable, Request
from agentrl.engines.ray_replicas import RayReplicas, RemoteEngine
from agentrl.errors import AgentRLError, ConfigError, EngineError
from agentrl.sampling import Sampling
from tests.distributed.kit import CountingEngine, Journal, until

pytestmark = pytest.mark.usefixtures("ray_session")


def request(first):
    return Request(prompt=[first], sampling=Sampling(max_new_tokens=10, seed=0))


@asynccontextmanager
async def engine_alone(load):
    loaders = load if isinstance(load, list) else [load]
    async with aclosing(Supervisor()) as supervisor:
        replicas = RayReplicas(supervisor, loaders, [{}] * len(loaders))
        await supervisor.started()
        yield replicas, RemoteEngine(*(actor.handle for actor in replicas.actors))


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path / "journal")


async def test_streaming_cancelling_and_errors(journal):
    async with engine_alone(partial(CountingEngine.load, journal)) as (_, engine):
        seen = []
        generation = await engine.generate(request(5), seen.append)
        assert [token.id for token in seen] == list(range(6, 16))
        assert (generation.tokens, generation.finish) == (seen, "length")
        assert await engine.generate(request(5)) == generation

        with pytest.raises(EngineError, match=r"^the logits are on fire$"):
            await engine.generate(request(CountingEngine.FAILS))

        with pytest.raises(ZeroDivisionError):
            await engine.generate(request(CountingEngine.PAUSES), lambda token: 1 / 0)
        await until(lambda: len(journal.read("cancelled")) == 1)

        paused = asyncio.create_task(engine.generate(request(CountingEngine.PAUSES)))
        await until(lambda: len(journal.read("asked")) == 5)
        paused.cancel()
        await until(lambda: len(journal.read("cancelled")) == 2)


async def test_a_reply_goes_on_after_a_death_with_the_current_weights(journal):
    async with engine_alone(partial(CountingEngine.load, journal)) as (replicas, engine):
        seen = []
        reply = asyncio.create_task(engine.generate(request(CountingEngine.PAUSES), seen.append))
        await until(lambda: len(seen) == 6)
        weights = {"a": torch.full([2, 3], 0.5, dtype=torch.bfloat16).T, "scalar": torch.tensor(4.0)}
        await replicas.update_weights(weights, 3)
        os.kill(int(journal.read("engine")[0][0]), signal.SIGKILL)
        tokens = (await reply).tokens

    assert [asked[:2] for asked in journal.read("asked")] == [["10", "1"], ["4", "7"]]
    assert tokens == seen
    assert [token.id for token in tokens] == list(range(1001, 1011))
    assert [(token.version, token.logprob) for token in tokens] == [(0, 0)] * 6 + [(3, -7)] * 4


async def test_a_reply_moves_to_another_replica_and_fails_only_when_none_can_serve(journal, tmp_path):
    other = Journal(tmp_path / "other")
    async with engine_alone([partial(CountingEngine.load, each) for each in (journal, other)]) as (_, engine):
        with pytest.raises(EngineUnavailable, match="the server is down"):
            await engine.generate(request(CountingEngine.DOWN))
        assert len(journal.read("asked")) == len(other.read("asked")) == 1

        seen = []
        reply = asyncio.create_task(engine.generate(request(CountingEngine.PAUSES), seen.append))
        await until(lambda: len(seen) == 6)
        os.kill(int(journal.read("engine")[0][0]), signal.SIGKILL)
        assert [token.id for token in (await reply).tokens] == list(range(1001, 1011))
        assert other.read("asked")[1][:2] == ["4", "7"]


async def test_an_engine_that_cannot_load_shows_why():
    async def load():
        raise ConfigError("there is no such model")

    with pytest.raises(ConfigError, match=r"^there is no such model$"):
        async with engine_alone(load):
            pass


async def test_an_engine_that_dies_whenever_it_loads_is_given_up(monkeypatch):
    async def load():
        os._exit(1)

    monkeypatch.setattr("agentrl.cluster.supervisor.MAX_DEATHS", 2)
    with pytest.raises(AgentRLError, match="engine 0 died 2 times"):
        async with engine_alone(load):
            pass
