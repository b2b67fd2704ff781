"""What the policy can cause counts against it, and what it cannot cause never lowers a score."""

import asyncio
import contextlib
import errno
import json
import random
import uuid
from collections import Counter
from functools import partial

import httpx
import PIL.Image
import pytest

from agentrl import AgentLoop, OutageError, Reward, Sampling, Session, Step, TaskError
from agentrl.engines.protocol import EngineUnavailable, RequestTooLong
from agentrl.envs import GymnasiumEnv
from agentrl.outages import is_outage
from agentrl.rewards import Rewards, exact_match
from agentrl.rollouts.group import Group, Job
from agentrl.rollouts.report import held_out_summary, summarize
from agentrl.rollouts.worker import AgentLoopWorker, Program
from agentrl.settings import Settings
from agentrl.store import Episodes, LocalStore
from agentrl.testing import ScriptedEngine
from tests.envs.kit import chat_format, encode, play, tokenizer

ASK = [{"role": "user", "content": "Go."}]


def saying(text):
    return ScriptedEngine(lambda request: encode(text))


async def worker_for(agent, engine=None, reward=None, **settings):
    chat_format().check()  # so that no episode's time goes on probing the template
    programs = {"": Program(agent=agent, rewards=Rewards.of(reward))}
    settings = Settings(**{"max_tokens": 400} | settings)
    return AgentLoopWorker(
        partial(Session, engine or saying("1"), chat_format()), Episodes(await LocalStore.open()), programs, settings
    )


def job(size, stored=None, **task):
    sampling = Sampling(seed=0, max_new_tokens=16)
    return Job(group="g", task=task, source="", program="", size=size, sampling=sampling, stored=stored or {})


async def run(agent, size, engine=None, reward=None, **settings):
    return await (await worker_for(agent, engine, reward, **settings)).run_group(job(size, prompt="Go."))


def rewards(group):
    return [tags["reward"] for tags in group.episodes.values()]


class Fates:
    """An agent and its reward. Each episode meets its own fate, after one reply."""

    POLICYS = ("raises", "stalls", "fills", "reward raises", "reward is nan", "returns none")
    OUTAGES = ("network", "says so", "judge")

    def __init__(self, fates, values, lasting=99):
        self.fates, self.values, self.lasting = fates, values, lasting
        self.numbers, self.tries = {}, Counter()

    async def __call__(self, session, task):
        number = self.numbers.setdefault(session.sampling.seed, len(self.numbers))
        session.counters["number"], fate = number, self.fates[number]
        await session.chat(ASK)
        if fate == "raises":
            session.reward_turn(abs(self.values[number]))
            raise ValueError("bad reply")
        if fate == "stalls":
            await asyncio.Event().wait()
        if fate == "fills":
            await session.chat([{"role": "user", "content": "a " * 500}])
        if fate in ("network", "says so") and self.is_down(number):
            raise ConnectionRefusedError() if fate == "network" else OutageError("the database is down")

    async def reward(self, trajectory, task):
        number = trajectory.counters["number"]
        fate = self.fates[number]
        if fate == "judge" and self.is_down(number):
            raise httpx.ConnectError("no judge")
        if fate == "reward raises":
            raise KeyError("answer")
        return {"reward is nan": float("nan"), "returns none": None}.get(fate, self.values[number])

    def is_down(self, number):
        self.tries[number] += 1
        return self.tries[number] <= self.lasting


async def play_fates(fates, values, lasting=99):
    agent = Fates(fates, values, lasting)
    return await run(agent, len(fates), reward=agent.reward, episode_timeout=1.0, retries=2)


async def check_one_mix(seed):
    rng = random.Random(seed)
    fates = rng.choices(["finishes"] * 4 + [*Fates.POLICYS, *Fates.OUTAGES], k=rng.randint(2, 6))
    low, high = rng.choice([(0, 1), (-20, -1), (-5, 5)])
    values = [float(rng.randint(low, high)) for _ in fates]
    healthy = ["finishes" if fate in Fates.OUTAGES else fate for fate in fates]
    plays = play_fates(fates, values), play_fates(fates, values, lasting=2), play_fates(healthy, values)
    down, passing, up = map(rewards, await asyncio.gather(*plays))

    assert passing == up, "an outage that passes leaves no trace"
    finished = [value for value, fate in zip(values, fates, strict=True) if fate == "finishes"]
    for fate, value, counted, without_outage in zip(fates, values, down, up, strict=True):
        if fate == "finishes":
            assert counted == value
        elif fate in Fates.OUTAGES:
            assert counted is None
        else:
            assert without_outage <= counted <= min([0, *finished]), (seed, fates, values)


async def test_in_any_mix_no_failure_gains_and_no_outage_lowers_a_score():
    for first in range(0, 100, 20):
        await asyncio.gather(*map(check_one_mix, range(first, first + 20)))


class Toll:
    """Every step costs, until the walker has made enough."""

    def __init__(self, costs):
        self.costs = list(costs)

    def reset(self, task):
        return "Walk."

    async def step(self, message):
        if message["content"] == "raise":
            raise ValueError("no such move")
        if message["content"] == "stall":
            await asyncio.Event().wait()
        return Step("more " * (500 if message["content"] == "fill" else 1), -self.costs.pop(), done=not self.costs)


def wait():
    """Do nothing."""


def in_turn(*scripts):
    """An agent wrapper, under which each episode says its own replies, and then the last for ever."""
    waiting = list(scripts)

    def scripted(agent):
        async def play_next(session, task):
            script = list(waiting.pop(0))
            session.engine = ScriptedEngine(lambda _: encode(script.pop(0) if len(script) > 1 else script[0]))
            return await agent(session, task)

        return play_next

    return scripted


@pytest.mark.parametrize("seed", range(8))
async def test_no_way_of_ending_early_pays_in_an_env_with_a_cost_per_step(seed):
    rng = random.Random(seed)
    costs = [rng.randint(1, 9) for _ in range(rng.randint(3, 8))]
    exits = ["raise", "stall", "fill", "cut " * 30, "CALL wait {}"]
    scripts = [["walk"], *(["walk"] * rng.randrange(min(len(costs), 6) - 1) + [way] for way in exits)]
    loop = AgentLoop(tools=[wait], env=partial(Toll, costs), max_turns=6, env_timeout=0.3)
    played_on, *left = rewards(await run(in_turn(*scripts)(loop), len(scripts), max_tokens=480))
    assert played_on == -sum(costs[::-1][:6]) and max(left) <= played_on


async def test_stalling_does_not_pay_when_nobody_finishes_or_a_bonus_lifts_it_above_zero():
    loop = AgentLoop(tools=[wait], env=partial(Toll, [1] * 9), max_turns=4)
    scripts = ["CALL wait {}", "walk"], ["CALL wait {}"], ["raise"]
    group = await run(in_turn(*scripts)(loop), 3, reward=lambda *_: 0.5)
    assert rewards(group) == [-3.5] * 3 and held_out_summary([group], -13)["pass@1"] == 0


async def test_on_cliff_walking_a_cut_or_invalid_reply_never_beats_the_best_route_even_alone():
    agent = AgentLoop(env=partial(GymnasiumEnv, "CliffWalking-v1"), max_turns=20)
    best, _ = await play(agent, "0", *"1" * 11, "2")
    cut, _ = await play(agent, "0 0 0 0", sampling=Sampling(max_new_tokens=1))
    invalid, _ = await play(agent, *["left"] * 20)
    assert (best, cut, invalid) == (-13, -20, -2000)


@pytest.mark.parametrize("seed", range(3))
async def test_on_pendulum_invalid_replies_never_beat_playing(seed):
    agent = AgentLoop(env=partial(GymnasiumEnv, "Pendulum-v1"), max_turns=10)
    played, invalid = [(await play(agent, *[reply] * 10, group_seed=seed))[0] for reply in ("[0]", "no")]
    assert invalid < played


async def test_using_tools_on_the_way_to_a_gain_is_not_stalling():
    class Garden:
        def reset(self, task):
            return "Plant."

        def step(self, message):
            return Step("Next.", 1.0, done=message["content"] == "stop")

    scripts = ["stop"], ["CALL wait {}", "plant"]
    assert rewards(await run(in_turn(*scripts)(AgentLoop(tools=[wait], env=Garden, max_turns=4)), 2)) == [1, 3]


async def test_where_the_agent_gives_the_reward_a_timeout_and_a_full_context_count_as_zero():
    fates = Fates(["finishes", "stalls", "fills", "finishes"], [1] * 4)

    async def agent(session, task):
        await fates(session, task)
        return 1.0

    group = await run(agent, 4, episode_timeout=0.5)
    assert rewards(group) == [1, 0, 0, 1] and summarize([group])["failed_episodes"] == 2


async def test_an_image_for_a_text_model_counts_against_the_policy_that_asked_for_it():
    def look():
        """Look."""
        return PIL.Image.new("RGB", (2, 2))

    assert rewards(await run(AgentLoop(tools=[look]), 1, saying("CALL look {}"), lambda *_: 1.0)) == [0]


class Unreliable:
    """It is always right, but some of its requests go wrong."""

    def __init__(self, bad_requests, error=None):
        self.bad_requests, self.error, self.requests = bad_requests, error, 0

    async def generate(self, request, on_token=None):
        self.requests += 1
        if self.requests in self.bad_requests:
            if self.error:
                raise self.error
            await asyncio.Event().wait()
        return await saying("right").generate(request, on_token)


async def asks_twice(session, task):
    try:
        await session.chat([*ASK, await session.chat(ASK), *ASK])
    except Exception:
        return 0.0
    return 1.0


@pytest.mark.parametrize("error", [None, EngineUnavailable("down")], ids=["hangs", "fails"])
@pytest.mark.parametrize("bad_requests", [{1, 2}, {5, 6}], ids=["first turn", "second turn"])
async def test_an_engine_that_hangs_or_fails_is_tried_again_whatever_the_agent_makes_of_it(bad_requests, error):
    group = await run(asks_twice, 4, Unreliable(bad_requests, error), episode_timeout=0.5)
    assert rewards(group) == [1] * 4 and summarize([group])["retries"] == 0.5


async def test_an_outage_counts_even_if_the_agent_goes_on_or_times_out_by_itself():
    async def two_questions(session, task):
        for question in ("a", "b"):
            with contextlib.suppress(EngineUnavailable):
                await asyncio.wait_for(session.chat([{"role": "user", "content": question}]), 0.3)
        return session.trajectory().num_turns

    for engine in (Unreliable({1}, EngineUnavailable("down")), Unreliable({2})):
        assert rewards(await run(two_questions, 1, engine)) == [2]


async def test_a_policy_that_talks_past_the_deadline_or_the_cache_is_no_outage():
    class Rambling:
        async def generate(self, request, on_token):
            generation = await saying("right").generate(request)
            while "right" in tokenizer().decode(request.prompt):
                await asyncio.sleep(0.01)
                on_token(generation.tokens[0])
            return generation

    async def agent(session, task):
        await session.chat([*ASK, await session.chat(ASK), *ASK])

    assert rewards(await run(agent, 1, Rambling(), episode_timeout=1.0)) == [0]
    assert rewards(await run(lambda *args: asyncio.wait_for(agent(*args), 0.5), 1, Rambling())) == [0]
    assert rewards(await run(agent, 1, Unreliable({2}, RequestTooLong("the cache is full")))) == [0]


async def test_resuming_runs_again_what_was_left_out_and_not_what_failed():
    agent = Fates(["raises", "network", "judge", "finishes"], [1] * 4, lasting=1)
    worker = await worker_for(agent, engine := saying("1"), reward=agent.reward, retries=0)
    first = await worker.run_group(job(4))
    second = await worker.run_group(job(4, first.episodes))
    assert (rewards(first), rewards(second)) == ([0, None, None, 1], [0, 1, 1, 1])
    assert len(engine.requests) == 5


async def test_a_task_without_a_reference_is_left_out_but_a_task_error_is_no_way_out():
    def picky(trajectories, task):
        return [1.0] * len(trajectories)

    def refuses_one(trajectory, task):
        if trajectory.final_answer == "odd":
            raise TaskError("cannot score this")
        return 1.0

    assert rewards(await run(AgentLoop(), 2, reward=exact_match)) == [None, None]
    agent = in_turn(["odd"], ["fine"])(AgentLoop())
    assert rewards(await run(agent, 2, reward=[refuses_one, Reward(picky, group=True)])) == [0, 2]


async def test_a_reply_is_measured_against_the_limit_that_its_call_had():
    async def agent(session, task):
        await session.complete(ASK, sampling=Sampling(max_new_tokens=200))
        return 1.0

    [tags] = (await run(agent, 1, ScriptedEngine([[5] * 50]))).episodes.values()
    assert tags["fullest_reply"] == 0.25


def status(code):
    request = httpx.Request("GET", "http://127.0.0.1")
    return httpx.HTTPStatusError("", request=request, response=httpx.Response(code, request=request))


def test_outages_are_told_from_errors_that_a_reply_can_cause():
    wrapped = RuntimeError("the framework failed")
    wrapped.__cause__ = ConnectionResetError()
    assert is_outage(ExceptionGroup("", [OutageError()])) and is_outage(OSError(errno.EHOSTUNREACH, ""))
    assert all(map(is_outage, [wrapped, httpx.ConnectTimeout(""), status(503), status(429)]))
    policys = [json.JSONDecodeError("", "", 0), BrokenPipeError(), TimeoutError(), httpx.ReadTimeout(""), status(500)]
    assert not any(map(is_outage, policys))


def task_with(*samples):
    """A number is a finished episode's reward. Otherwise it is the outcome."""
    tags = {"source": "", "tokens": 1, "sampled_tokens": 1, "turns": 1, "counters": {}, "stop_reason": "done"}
    outcomes = [{"outcome": each} if isinstance(each, str) else {"reward": each} for each in samples]
    return Group(episodes={uuid.uuid4().hex: tags | outcome for outcome in outcomes})


@pytest.mark.parametrize(("second", "first_chance"), [("failed", 1 / 3), ("left_out", 2 / 3)])
def test_every_task_counts_in_every_pass_at_k(second, first_chance):
    metrics = held_out_summary([task_with(1, second), task_with(1, second), task_with(0, 0)], 1)
    assert (metrics["pass@1"], metrics["pass@2"]) == pytest.approx((first_chance, 2 / 3))


def test_an_evaluation_counts_tasks_that_cannot_start_and_shows_its_gaps():
    whole = held_out_summary([task_with(1) for _ in range(3)] + [Group(skipped="too long")], 1)
    gaps = held_out_summary([task_with(1) for _ in range(3)] + [task_with("left_out")], 1)
    assert (whole["reward"], whole["pass@1"], whole["tasks"], whole["left_out_tasks"]) == (0.75, 0.75, 4, 0)
    assert (gaps["reward"], gaps["left_out_tasks"], gaps["reward_low"]) == (1, 1, whole["reward_low"])


def test_in_an_evaluation_a_failure_ranks_below_the_finished_episodes_of_other_tasks_and_steps():
    assert held_out_summary([task_with(-13), task_with("failed")], 1)["reward"] == -13
    assert held_out_summary([task_with(-3), task_with("failed")], 1, lowest=-13)["reward"] == -8
