"""Passes that run while a step waits give the whole batch's gradient and metrics, in whatever order groups finish."""

import asyncio
import os
import random
import time
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import agentrl
from agentrl import ConfigError, StopReason, Trajectory
from agentrl.cluster.placement import plan_layout, trains_apart
from agentrl.engines.pool import EnginePool
from agentrl.errors import TaskError
from agentrl.models.hardware import ComputeThread
from agentrl.rollouts.group import Group
from agentrl.rollouts.summary import summary_of
from agentrl.settings import Settings
from agentrl.store import Episodes, LocalStore
from agentrl.trainers import losses, overlap
from agentrl.trainers.algorithm import algorithm_named
from agentrl.trainers.config import ALGORITHMS
from agentrl.trainers.experience import Experience
from agentrl.trainers.overlap import Overlap
from agentrl.trainers.torch.local_learner import TorchLearner
from agentrl.trainers.update import update
from agentrl.trajectory import Turn
from examples.custom_backend import SGDBackend
from tests.architectures import branching_segments, naive_sampled_logprobs, policy_of, stock_model
from tests.commands.toy import save_model, toy_recipe
from tests.distributed.demand import demand
from tests.trainers.kit import algorithm_of, torch_backend

GROUPS = 5
CASES = [
    *({"algorithm": name} for name in ALGORITHMS if algorithm_named(name).judges_groups_alone),
    {"turn_credit": True},
    {"kl_coef": 0.1},
    {"kl_coef": 0.1, "lora_rank": 2},
    {"offload_optimizer": True, "max_grad_norm": 0.01},
]


async def stored_groups(episodes, seed):
    """They share prefixes. The first has equal rewards, and some episodes have no reward or no token."""
    draws = random.Random(seed)
    segments = branching_segments(seed, count=3 * GROUPS)
    groups = []
    for number in range(GROUPS):
        summaries = {}
        for index in range(3):
            segment = segments.pop()
            segment = replace(segment, logprobs=[-draws.uniform(3, 6) for _ in segment.ids])
            turns = [Turn(segment=0, start=at, end=at + 1) for at, on in enumerate(segment.mask) if on]
            trajectory = Trajectory(messages=[], segments=[segment], turns=turns, stop_reason=StopReason.DONE)
            reward = None if draws.random() < 0.1 else draws.random() if number else 1.0
            summary = summary_of(trajectory, str(number), "tasks") | {"reward": reward}
            await episodes.put(f"{number}/{index}", trajectory, {}, summary)
            summaries[f"{number}/{index}"] = summary
        groups.append(Group(episodes=summaries))
    return groups


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)


async def one_step(settings, seed, arrivals):
    """The gradient and metrics of a step. Each arrival is the groups that finish together, before the last ones."""
    episodes = Episodes(await LocalStore.open())
    groups = await stored_groups(episodes, seed)
    backend = torch_backend(policy_of(stock_model()), settings)
    for master in backend.masters.values():  # away from the reference
        master += 0.01 * torch.randn_like(master)
    algorithm = algorithm_of(settings)
    teacher = stock_model(seed=1).requires_grad_(False)

    async def teacher_logprobs(segments):
        return naive_sampled_logprobs(teacher, segments) if segments else torch.empty(0)

    algorithm._teacher_logprobs = teacher_logprobs
    with closing(ComputeThread()) as compute:
        experience = Experience([], episodes, TorchLearner(backend, compute, ""), kl_coef=settings.kl_coef, updates=1)
        finished = []

        async def arrive(offer):
            for arrival in arrivals:
                finished.extend(groups[number] for number in arrival)
                offer(finished)
                await until(lambda: len(experience.accumulated) == len(finished))

        await Overlap(algorithm, EnginePool(None, compute), enabled=True).learn_during(arrive, experience)
        experience.turn_to(groups)
        await algorithm.prepare(experience)
        await update(1, experience, algorithm, None, settings)
    gradient = torch.cat([total.grad.flatten() for total in backend.optimizer.sums.values()])
    return gradient, {name: value for name, value in experience.metrics.items() if not name.startswith("seconds/")}


@pytest.mark.parametrize(("seed", "case"), list(enumerate(CASES)), ids=str)
async def test_the_gradient_and_the_metrics_are_those_of_the_whole_batch(seed, case):
    settings = Settings(**{"dtype": "float32", "max_grad_norm": 1e9, "token_budget": 16} | case)
    expected_gradient, expected = await one_step(settings, seed, [])
    first, second, *others = random.Random(seed).sample(range(GROUPS), GROUPS)
    for arrivals in ([[0]], [[first], [second, others[0]]], [others, [second], [first]]):
        gradient, found = await one_step(settings, seed, arrivals)
        torch.testing.assert_close(gradient, expected_gradient, rtol=0, atol=1e-5 * expected_gradient.abs().max())
        assert found["computed_tokens"] >= expected["computed_tokens"]
        own = {"overlapped_groups": sum(map(len, arrivals)), "computed_tokens": found["computed_tokens"]}
        assert found == pytest.approx(expected | own, rel=1e-4, abs=1e-6) and found["grad_norm"] > 0


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("toy"))


async def uneven(session, task):
    """Task 1 cannot start, and task 2 has no signal. A resumed run cannot see that the environment has changed."""
    number = task["number"]
    if number == 1:
        raise TaskError("no such record")
    await session.chat([{"role": "user", "content": task["prompt"]}])
    await asyncio.sleep(0.03 * (5 - number if os.environ.get("LAST_FIRST") else number))
    return 1.0 if number == 2 else random.Random(session.sampling.seed).random()


def uneven_recipe(toy, **settings):
    tasks = [{"prompt": f"a b c {word}", "number": number} for number, word in enumerate("defghi")]
    sizes = {"steps": 3, "groups_per_step": 3, "group_size": 3, "learning_rate": 1e-3, "checkpoint_every": 1}
    return toy_recipe(toy, **{"agent": uneven, "tasks": tasks, "reward": None, "eval_tasks": None} | sizes | settings)


def overlapped(run):
    return [row.get("overlapped_groups") for row in run.metrics]


def assert_same_run(found, expected):
    def lasting(row):
        return {name: value for name, value in row.items() if "seconds" not in name}

    for ours, theirs in zip(found.metrics, expected.metrics, strict=True):
        apart = {"overlapped_groups": 0, "computed_tokens": 0}
        assert lasting(ours) | apart == pytest.approx(lasting(theirs) | apart, rel=1e-3, abs=1e-5)
    torch.testing.assert_close(*(load_file(run.model / "model.safetensors") for run in (found, expected)))


def test_a_run_that_crashes_and_meets_its_groups_in_another_order_ends_on_the_same_weights(toy, tmp_path, monkeypatch):
    data = [{"prompt": "a f", "completion": "yes yes"}]
    recipe = uneven_recipe(toy, algorithm="dapo", kl_coef=0.01, replay_steps=1, replay_groups=1, data=data)
    whole = agentrl.train(recipe, tmp_path / "whole")
    assert overlapped(whole) == [None] * 3  # the engine is in the trainer's process

    async def crash_in_step_two(experience, algorithm, accumulate=overlap.accumulate):
        await accumulate(experience, algorithm)
        if (tmp_path / "parts/metrics.jsonl").exists() and (tmp_path / "parts/metrics.jsonl").read_text():
            raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(overlap, "accumulate", crash_in_step_two)
        agentrl.train(recipe, tmp_path / "parts", overlap=True)
    monkeypatch.setenv("LAST_FIRST", "1")
    parts = agentrl.train(recipe, tmp_path / "parts", overlap=True)
    assert overlapped(parts)[-1] > 0
    assert_same_run(parts, whole)


async def test_a_stop_during_an_early_pass_saves_the_last_step(toy, tmp_path):
    loop = asyncio.get_running_loop()
    logged = []

    def loss(tokens):
        if len(logged) == 1:
            loop.call_soon_threadsafe(running.cancel)
        return losses.clipped(tokens)

    recipe = uneven_recipe(toy, loss=loss, checkpoint_every=9, replay_steps=1, on_metrics=logged.append)
    running = asyncio.create_task(agentrl.atrain(recipe, tmp_path / "stopped", overlap=True))
    with pytest.raises(asyncio.CancelledError):
        await running
    assert [path.name for path in (tmp_path / "stopped/checkpoints").iterdir()] == ["step-1"]
    whole = await agentrl.atrain(uneven_recipe(toy, replay_steps=1, steps=1), tmp_path / "whole")
    files = [folder / "checkpoints/step-1/backend.safetensors" for folder in (tmp_path / "stopped", whole.folder)]
    torch.testing.assert_close(*map(load_file, files))


async def test_a_pass_that_fails_does_not_wait_for_the_slowest_episode(toy, tmp_path):
    async def agent(session, task):
        await session.chat([{"role": "user", "content": task["prompt"]}])
        if task["number"]:
            await asyncio.Event().wait()
        return random.Random(session.sampling.seed).random()

    def loss(tokens):
        raise MemoryError

    recipe = uneven_recipe(toy, agent=agent, loss=loss, groups_per_step=6)
    with pytest.raises(MemoryError):
        await asyncio.wait_for(agentrl.atrain(recipe, tmp_path, overlap=True), 60)


def test_keep_group_is_asked_once_about_each_group(toy, tmp_path):
    asked = []
    recipe = uneven_recipe(toy, steps=1, keep_group=lambda rewards: not asked.append(rewards))
    assert agentrl.train(recipe, tmp_path, overlap=True).metrics[0]["trained_groups"] == len(asked) == 3


@pytest.mark.slow
@pytest.mark.parametrize("apart", [{"workers": 1}, {"ranks": 2, "lora_rank": 2}], ids=str)
def test_apart_from_its_engine_a_trainer_overlaps_once_an_update_has_been_slow(ray_session, toy, tmp_path, apart):
    def slow_loss(tokens):
        time.sleep(overlap.WORTH_HIDING_SECONDS)
        return losses.clipped(tokens)

    recipe = uneven_recipe(toy, loss=slow_loss, kl_coef=0.01, replay_steps=1, **apart)
    run = agentrl.train(recipe, tmp_path / "default")
    assert overlapped(run)[0] is None and all(overlapped(run)[1:])
    assert_same_run(run, agentrl.train(recipe, tmp_path / "whole", overlap=False))


@pytest.mark.parametrize(
    ("gpus", "settings", "expected"),
    [
        (0, {}, False),
        (0, {"workers": 1}, True),
        (0, {"ranks": 1}, True),
        (1, {"workers": 1}, False),
        (2, {"workers": 1}, True),
        (2, {"ranks": 2}, False),
        (3, {"ranks": 2}, True),
        (2, {"engine": "vllm"}, True),
        (2, {"engine": "vllm", "ranks": 2, "colocate": True}, False),
        (1, {"vllm_urls": "http://127.0.0.1:8000"}, True),
    ],
)
def test_which_layouts_have_the_trainer_apart(gpus, settings, expected):
    wanted = demand(**settings)
    assert trains_apart(wanted, plan_layout(wanted, [gpus], driver_has_gpu=gpus > 0)) == expected


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"algorithm": "ppo"}, "whole step"),
        ({"epochs": 2}, "one update a step"),
        ({"max_lag": 1}, "max_lag"),
        ({"backend": SGDBackend}, "own backend"),
        ({"colocate": True}, "take turns"),
    ],
)
def test_asking_for_it_where_it_cannot_work_is_refused(toy, tmp_path, settings, reason):
    with pytest.raises(ConfigError, match=reason):
        agentrl.train(toy_recipe(toy, overlap=True, **settings), tmp_path)


def test_a_users_backend_gets_whole_batches_even_apart_from_its_engine(toy, tmp_path, monkeypatch):
    monkeypatch.setattr("agentrl.commands.build.trains_apart", lambda *_: True)
    monkeypatch.setattr(overlap, "WORTH_HIDING_SECONDS", 0.0)
    assert None not in overlapped(agentrl.train(uneven_recipe(toy, steps=1), tmp_path / "built-in"))
    assert overlapped(agentrl.train(uneven_recipe(toy, steps=1, backend=SGDBackend), tmp_path / "own")) == [None]
