"""Generation that runs ahead of training, and what becomes of episodes that fail."""

import asyncio
from collections import Counter
from pathlib import Path

import pytest
from safetensors.torch import load_file

import agentrl
from agentrl import AgentRLError, EmbeddedEngine, Recipe, Sampling
from agentrl.engines.protocol import Request
from agentrl.errors import EngineError
from agentrl.outages import RETRIES
from agentrl.store import read_episodes

SMALL = {"groups_per_step": 2, "group_size": 2, "max_new_tokens": 3}
LAG_OF_ONE = {"max_lag": 1, "max_staleness": 1}


async def reply(session, task):
    return float(len((await session.chat([{"role": "user", "content": task["prompt"]}]))["content"]))


def test_slow_tasks_are_trained_as_often_as_quick_ones(tiny_model, tmp_path):
    async def agent(session, task):
        reward = await reply(session, task)
        await asyncio.sleep(0.02 * task["ticks"])
        return reward

    tasks = [{"prompt": f"Task {number}.", "ticks": (1, 10)[number % 2]} for number in range(4)]
    run = agentrl.train(Recipe(model=tiny_model, agent=agent, tasks=tasks, steps=6, **LAG_OF_ONE, **SMALL), tmp_path)
    episodes = list(read_episodes(tmp_path / "store"))
    assert Counter(episode.task["ticks"] for episode in episodes if episode.tags["step"]) == {1: 12, 10: 12}
    assert max(row["lag"] for row in run.metrics) == 1
    for episode in episodes:
        [segment], step = episode.trajectory.segments, episode.tags["step"]
        assert {v for v, sampled in zip(segment.versions, segment.mask, strict=True) if sampled} <= {step - 1, step - 2}


async def test_new_weights_in_mid_reply_do_not_lengthen_it(tiny_model):
    engine, seen, updates = EmbeddedEngine.load(tiny_model), [], []
    weights = load_file(Path(tiny_model, "model.safetensors"))

    def on_token(token):
        seen.append(token)
        if len(seen) == 6:
            updates.append(asyncio.create_task(engine.update_weights(weights, 1)))

    request = Request(prompt=[5, 6, 7], sampling=Sampling(max_new_tokens=10, seed=0))
    versions = [token.version for token in (await engine.generate(request, on_token)).tokens]
    assert versions[:6] == [0] * 6
    assert versions[7:] == [1] * 3


async def test_every_launched_episode_is_accounted_for(tiny_model, tmp_path, caplog):
    """One episode of the first group fails, and the second step's groups never end."""
    began, replied, closed, metrics = [], [], [], tmp_path / "metrics.jsonl"

    async def agent(session, task):
        began.append(number := len(began))
        reward = await reply(session, task)
        replied.append(number)
        if number == 0:
            raise OSError("the tool's host is down")
        if number >= 6:
            try:
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(0.2)
                closed.append(number)
        return reward

    recipe = Recipe(model=tiny_model, agent=agent, tasks=[{"prompt": "Hi."}], **SMALL | {"group_size": 3})
    running = asyncio.create_task(agentrl.atrain(recipe, tmp_path))
    while len(replied) < 12 and not running.done():
        await asyncio.sleep(0.01)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running

    assert len(closed) == 6
    assert "12 episodes launched: 5 finished, 1 failed, 6 cancelled" in caplog.text
    assert '"failed_episodes": 1' in metrics.read_text()
    failed, *others = sorted(read_episodes(tmp_path / "store"), key=lambda episode: episode.key)
    assert (failed.tags["reward"], failed.tags["step"]) == (0, 1)
    assert "the tool's host is down" in failed.tags["error"]
    assert [episode.tags["step"] for episode in others] == [1] * 5


def test_an_engine_that_always_fails_ends_the_run_with_its_error(tiny_model, tmp_path, monkeypatch):
    requests = []

    async def generate(self, request, on_token=None):
        requests.append(request)
        raise EngineError("out of memory")

    monkeypatch.setattr(EmbeddedEngine, "generate", generate)
    with pytest.raises(AgentRLError, match="out of memory"):
        agentrl.train(Recipe(model=tiny_model, agent=reply, tasks=[{"prompt": "Hi."}], **SMALL), tmp_path)
    assert len(requests) < 40 * (RETRIES + 1)


def test_the_example(ray_session, tiny_model, tmp_path):
    recipe = Recipe.load(Path(__file__).parents[2] / "examples" / "async_training.py")
    recipe = recipe.override(max_staleness=recipe.max_lag)
    run = agentrl.train(recipe, tmp_path, model=tiny_model, eval_tasks=None, steps=4, workers=1, shards=1, **SMALL)
    assert [(row["step"], row["episodes"], row["failed_episodes"]) for row in run.metrics] == [
        (step, 4, 0) for step in (1, 2, 3, 4)
    ]
    assert 1 <= max(row["lag"] for row in run.metrics) <= recipe.max_lag


def test_shards_without_workers(ray_session, tiny_model, tmp_path):
    recipe = Recipe(model=tiny_model, agent=reply, tasks=[{"prompt": "Hi."}], **SMALL)
    assert agentrl.rollout(recipe, tmp_path, shards=1) == agentrl.rollout(recipe)


@pytest.mark.slow
def test_passes_on_workers_match_those_in_process_and_load_no_model_here(ray_session, tiny_model, monkeypatch):
    recipe = Recipe(model=tiny_model, agent=reply, tasks=[{"prompt": "Hi."}, {"prompt": "Ho."}], **SMALL)

    def results(**settings):
        rollouts = [each.segments[0].ids for each in agentrl.rollout(recipe, dtype="float32", **settings)]
        return rollouts, agentrl.evaluate(recipe, dtype="float32", **settings)

    expected = results()
    monkeypatch.delattr("agentrl.models.policy.load_model")
    assert results(workers=2, engines=2) == expected
