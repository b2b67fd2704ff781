"""More episodes than the cache can hold. The model only counts: these tests are about what is computed, and when."""

import asyncio
import random
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from agentrl.engines.embedded.admission import LEAST_PATIENCE, MOST_PATIENCE
from agentrl.engines.embedded.decoding import Decoding
from agentrl.engines.embedded.model_passes import measured
from agentrl.engines.embedded.prefix_cache import PrefixCache
from agentrl.engines.embedded.scheduler import Scheduler
from agentrl.engines.waiting import listening
from tests.architectures import VOCABULARY, policy_of, stock_model
from tests.engines.test_embedded import BYTES_PER_TOKEN, engine_of, ids_of, request

STEP_SECONDS = 0.02


@dataclass(eq=False)
class Player:
    context: list[int]
    turns: int
    due: float = 0
    sequence: Decoding | None = None


class Simulation:
    """The real scheduler and cache on a clock of their own, with random tokens in place of a model."""

    def __init__(self, monkeypatch, tokens, page_size=64):
        self.now = 0.0
        clock = SimpleNamespace(monotonic=lambda: self.now)
        for module in ("admission", "decoding"):
            monkeypatch.setattr(f"agentrl.engines.embedded.{module}.time", clock)
        self.scheduler = Scheduler(PrefixCache(tokens // page_size, page_size, lambda slots: None), None, 32768)
        self.policy = policy_of(stock_model())
        self.rng = random.Random(0)
        self.computed = self.needed = self.widest = 0
        self.ended_at = {}

    def text(self, length):
        return self.rng.choices(range(10**5), k=length)

    def player(self, length, turns):
        self.needed += length
        return Player(self.text(length), turns)

    def play(self, players, observe, tool_seconds, reply=4, until=10**4):
        while players := [each for each in players if each.turns]:
            assert self.now < until
            for player in players:
                if player.sequence is None and player.due <= self.now:
                    player.sequence = Decoding.begin(request(player.context, reply), self.policy)
            schedule = self.scheduler.schedule([each.sequence for each in players if each.sequence], 8192)
            self.computed += sum(map(len, schedule.pieces))
            self.widest = max(self.widest, len(schedule.ready))
            self.now += STEP_SECONDS if schedule.pieces else 5 * STEP_SECONDS
            for player in (each for each in players if each.sequence in schedule.ready):
                player.sequence.append(self.rng.randrange(10**5))
                if len(player.sequence.ids) == player.sequence.longest:
                    self.scheduler.release(player.sequence)
                    player.turns -= 1
                    following = observe(player) if player.turns else player.sequence.ids
                    self.needed += max(0, len(following) - len(player.context))
                    player.context, player.sequence = following, None
                    player.due = self.now + tool_seconds(player)
                    self.ended_at[player] = self.now


@pytest.mark.parametrize(
    ("first", "slowest_tool", "spread"),
    [(800, 1.0, 600), *(pytest.param(*each, marks=pytest.mark.slow) for each in [(800, 0, 0), (12000, 0.1, 0)])],
)
def test_32_episodes_in_a_cache_that_holds_nine_compute_little_more_than_they_need(
    first, slowest_tool, spread, monkeypatch
):
    sim = Simulation(monkeypatch, 145_000)
    usual = (16_000 - first) // 19 - 4
    sim.play(
        [sim.player(first, 20) for _ in range(32)],
        lambda player: player.sequence.ids + sim.text(usual + sim.rng.randint(-spread, spread)),
        lambda player: sim.rng.uniform(0, slowest_tool),
    )
    assert sim.needed == pytest.approx(32 * 16_000, rel=0.03)
    assert sim.computed < 1.2 * sim.needed


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "lfm2, convolutions"])
async def test_the_real_engine_keeps_to_that_too(name):
    model, rng, final = stock_model(name), random.Random(0), 40 + 20 * 44
    sample = measured(policy_of(model))
    states = 2 if sample.states else 1  # they take half
    engine = engine_of(model, cache_gb=states * 9 * final * sample.store.bytes_per_slot / 1e9)

    async def episode(seed):
        context = rng.choices(range(VOCABULARY), k=40)
        for _ in range(20):
            context += rng.choices(range(VOCABULARY), k=40)
            context += ids_of(await engine.generate(request(context, 4, seed=seed)))
            await asyncio.sleep(rng.uniform(0, 0.02))

    await asyncio.gather(*map(episode, range(32)))
    assert engine.decoder.computed_tokens < 1.2 * 32 * final


def test_episodes_that_fit_all_run_at_once(monkeypatch):
    sim = Simulation(monkeypatch, 20_000)
    sim.play([sim.player(100, 4) for _ in range(32)], lambda each: each.sequence.ids + sim.text(50), lambda _: 0)
    assert sim.widest == 32 and sim.now == pytest.approx(4 * 4 * STEP_SECONDS)


@pytest.mark.parametrize(("turns", "tool_seconds"), [(1, 0), (2, 3 * MOST_PATIENCE)])
def test_an_episode_that_stays_away_soon_gives_up_its_room(turns, tool_seconds, monkeypatch):
    sim = Simulation(monkeypatch, 1024)
    away, waiting = sim.player(800, turns), sim.player(800, 1)
    sim.play([away, waiting], lambda each: [*each.sequence.ids, 1], lambda _: tool_seconds)
    assert LEAST_PATIENCE < sim.ended_at[waiting] < 1


def test_a_client_that_repeats_its_prompt_cannot_keep_others_out(monkeypatch):
    sim = Simulation(monkeypatch, 1024)
    polling, waiting = sim.player(800, 100), sim.player(800, 1)
    sim.play([polling, waiting], lambda each: each.context, lambda _: 0)
    assert sim.ended_at[waiting] < 1


def test_a_request_as_long_as_the_cache_finishes_though_forks_left_its_pages_half_empty(monkeypatch):
    sim = Simulation(monkeypatch, 1024)
    sim.play([sim.player(20, 51)], lambda each: each.context + sim.text(20), lambda _: 0, until=10)


async def test_only_requests_that_wait_for_room_are_reported_as_waiting():
    engine = engine_of(stock_model(), cache_gb=40 * BYTES_PER_TOKEN / 1e9)
    reports = Counter()

    async def ask(number):
        with listening(lambda: reports.update([number])):
            await engine.generate(request([number] * 24, 8))

    await asyncio.gather(ask(1), ask(2))
    assert reports[1] == 0 and reports[2] >= 8
