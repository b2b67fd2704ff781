"""An episode that is stopped goes on from its last finished turn, and never with a false history."""

import asyncio
import random
import shutil
from collections import Counter, namedtuple
from dataclasses import asdict
from functools import partial

import numpy as np
import PIL.Image
import pytest

from agentrl import AgentLoop, Session, Step, ToolContext, tool
from agentrl.engines.protocol import Generation
from agentrl.errors import ConfigError
from agentrl.rewards import Rewards
from agentrl.rollouts.logged_reply import packed, unpacked
from agentrl.rollouts.summary import stored_summaries
from agentrl.rollouts.worker import AgentLoopWorker, Program
from agentrl.settings import Settings
from agentrl.store import Episodes, LocalStore, Stats
from agentrl.tools import Workspace
from agentrl.trajectory import Routes, Token
from tests.envs.kit import chat_format, contents, encode, scripted
from tests.rollouts.test_outcomes import job
from tests.tools.workspace_kit import call

TURNS = 5


class World:
    """An engine that follows its seed, and tools. It counts finished work, and hangs once `budget` is used up."""

    def __init__(self, tool=None):
        self.tool, self.done, self.budget, self.stuck = tool, Counter(), 10**6, asyncio.Event()

    async def work(self, name):
        await asyncio.sleep(0)
        if self.budget <= 0:
            self.stuck.set()
            await asyncio.Future()
        self.budget -= 1
        self.done[name] += 1

    async def generate(self, request, on_token=None):
        await self.work("sampled")
        number = request.sampling.seed % 1000
        text = f'CALL {self.tool} {{"x": {number}}}' if self.tool else str(number)
        return Generation(tokens=[Token(each, -number / 7, 2) for each in encode(text)], finish="stop")

    async def double(self, x: int) -> int:
        """Double a number."""
        await self.work("ran")
        if x % 3 == 0:
            raise ValueError("no thirds")
        return 2 * x


def worker_of(world, agent, episodes):
    programs = {"": Program(agent=agent, rewards=Rewards.of(None), needs_reward=False)}
    return AgentLoopWorker(partial(Session, world, chat_format()), episodes, programs, Settings(max_tokens=4000))


async def play(world, agent, folder, budget=10**6, size=1):
    """Run a group on the store in a folder. Returns its trajectories, or None if it was stopped."""
    world.budget, world.stuck = budget, asyncio.Event()
    async with await LocalStore.open(folder) as store:
        episodes = Episodes(store)
        worker = worker_of(world, agent, episodes)
        running = asyncio.create_task(worker.run_group(job(size, await stored_summaries(episodes), prompt="Go.")))
        stuck = asyncio.create_task(world.stuck.wait())
        await asyncio.wait([running, stuck], return_when=asyncio.FIRST_COMPLETED)
        stuck.cancel()
        if not running.done():
            await asyncio.sleep(0.01)  # The other episodes get stuck too.
            running.cancel()
            await asyncio.wait([running])
            return None
        found = await episodes.get(running.result().episodes)
        await episodes.delete(each.key for each in found)
        assert await store.stats() == Stats(rows=0, bytes=0)
        return [each.trajectory for each in found]


def with_a_tool(world):
    world.tool = "double"
    return AgentLoop(tools=[world.double], max_turns=TURNS)


def with_state(world):
    def total(x: int, context: ToolContext) -> int:
        """Add to a total."""
        context.state["total"] = context.state.get("total", 0) + x
        return context.state["total"]

    world.tool = "total"
    return AgentLoop(tools=[total], max_turns=TURNS)


def with_a_closure(world):
    async def agent(session, task):
        seen = []

        def total(x: int) -> int:
            """Add to a total."""
            seen.append(x)
            return sum(seen)

        return await AgentLoop(tools=[total], max_turns=TURNS)(session, task)

    world.tool = "total"
    return agent


class Sums:
    def reset(self, task):
        self.total = 0

    def step(self, message):
        self.total += int(message["content"])
        return Step(f"Total {self.total}.", self.total % 5, False)


def with_an_env(world):
    return AgentLoop(env=Sums, max_turns=TURNS)


def with_seats_and_once(world):
    async def look_up(text):
        await world.work("ran")
        return {"text": text, "pair": (1, b"2")}

    async def seat(session):
        messages = [{"role": "user", "content": "Go."}]
        for _ in range(2):
            replies = await asyncio.gather(session.chat(messages), session.chat(messages))
            found = await session.once(look_up, replies[1]["content"])
            messages += [replies[0], {"role": "user", "content": repr(found)}]

    async def agent(session, task):
        await asyncio.gather(seat(session.role("x")), seat(session.role("o")))
        return 1.0

    return agent


@pytest.mark.parametrize("make", [with_a_tool, with_state, with_a_closure, with_an_env, with_seats_and_once])
async def test_after_any_number_of_stops_the_episodes_are_the_same_and_nothing_finished_is_done_twice(make, tmp_path):
    whole, broken = World(), World()
    expected = await play(whole, make(whole), tmp_path / "whole", size=2)
    rng = random.Random(0)
    stops = 0
    while not (found := await play(broken, make(broken), tmp_path / "broken", rng.randint(1, 3), size=2)):
        stops += 1
        assert stops < 30
    assert stops >= 3 and all(each.num_turns >= 4 for each in expected)
    assert list(map(asdict, found)) == list(map(asdict, expected))
    assert broken.done == whole.done


async def test_an_env_that_does_not_repeat_itself_is_noticed_and_the_episode_goes_on_from_what_it_said(
    tmp_path, caplog
):
    lives = []

    class Moody(Sums):
        def reset(self, task):
            self.said = []
            lives.append(self.said)

        def step(self, message):
            self.said.append(f"Life {len(lives) if len(self.said) >= 1 else 0}.")
            return Step(self.said[-1], 0.0, False)

    world = World()
    agent = AgentLoop(env=Moody, max_turns=TURNS)
    assert await play(world, agent, tmp_path, budget=4) is None
    [trajectory] = await play(world, agent, tmp_path)
    assert contents(trajectory)[2::2] == lives[1] == ["Life 0.", *["Life 2."] * 4]
    assert "Life 1" not in chat_format().tokenizer.decode(trajectory.segments[0].ids)
    assert trajectory.counters["unrepeatable"] == 1 and "did not repeat itself" in caplog.text
    assert world.done["sampled"] == 4 + 3  # the first two replies still stand


async def test_a_result_from_a_history_that_was_left_is_not_used_even_after_a_second_stop(tmp_path):
    lives = []

    async def agent(session, task):
        lives.append(min(len(lives), 1))
        await session.chat([{"role": "user", "content": f"Life {lives[-1]}."}])
        await world.work("waited")
        seen = await session.once(lambda: lives[-1])
        await session.chat([{"role": "user", "content": "And?"}])
        return seen

    world = World()
    assert await play(world, agent, tmp_path, budget=2) is None
    assert await play(world, agent, tmp_path, budget=1) is None
    assert [each.reward for each in await play(world, agent, tmp_path)] == [1]


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
async def test_a_workspace_is_rebuilt_by_its_commands(tmp_path):
    class Typist(World):
        async def generate(self, request, on_token=None):
            await self.work("sampled")
            ids = encode(call("echo x >> file; wc -l < file"))
            return Generation(tokens=[Token(each, 0.0, 0) for each in ids], finish="stop")

    world = Typist()
    agent = AgentLoop(tools=[Workspace()], max_turns=3)
    assert await play(world, agent, tmp_path, budget=2) is None
    [trajectory] = await play(world, agent, tmp_path)
    assert [text.split()[0] for text in contents(trajectory)[2::2]] == ["1", "2", "3"]
    assert world.done["sampled"] == 3 and "unrepeatable" not in trajectory.counters


async def test_once_gives_back_plain_data_as_it_was(tmp_path):
    image = PIL.Image.new("RGB", (3, 2), "red")
    seen = []

    async def agent(session, task):
        seen.append(await session.once(lambda _: [None, np.arange(3), image, {1: {2.5}}, len(seen)], object()))
        await session.chat([{"role": "user", "content": "Go."}])

    world = World()
    await play(world, agent, tmp_path, budget=0)
    await play(world, agent, tmp_path)
    nothing, array, picture, *rest = seen[1]
    assert (nothing, array.tolist(), picture.tobytes(), rest) == (None, [0, 1, 2], image.tobytes(), [{1: {2.5}}, 0])


@pytest.mark.parametrize("result", [object(), [namedtuple("Pair", "a b")(1, 2)]])
async def test_once_refuses_what_it_could_not_give_back(result):
    with pytest.raises(ConfigError, match=r"cannot record a (object|Pair)"):
        await scripted().once(lambda: result)
    assert await scripted().once(pow, 2, 3) == 8


def test_a_logged_reply_keeps_every_field_of_its_tokens():
    tokens = [
        Token(5, -0.1, 3, ((5, -0.1), (6, float("-inf"))), b"\x01\x02", Routes(4, (b"ab", b"cd"))),
        Token(6, -1 / 3, 4, routes=Routes(6, (b"ab",))),
    ]
    assert unpacked(packed(Generation(tokens=tokens, finish="length"))) == Generation(tokens=tokens, finish="length")


async def test_overlapping_branches_get_their_own_results_when_they_resume_in_another_order(tmp_path):
    lives = []

    async def agent(session, task):
        found = {}
        lives.append(found)
        first_is_done = asyncio.Event()

        async def branch(name):
            await session.chat([{"role": "user", "content": name}])
            if name == "ab"[len(lives) - 1]:
                await first_is_done.wait()
            found[name] = await session.once(lambda: f"{name} in life {len(lives)}")
            first_is_done.set()

        await asyncio.gather(branch("a"), branch("b"))
        await world.work("waited")

    world = World()
    assert await play(world, agent, tmp_path, budget=2) is None
    await play(world, agent, tmp_path)
    assert lives[1] == lives[0] == {"a": "a in life 1", "b": "b in life 1"}


async def test_a_source_of_tools_that_an_episode_has_started_is_rebuilt(tmp_path):
    class Tally:
        total = 0

        def add(self, x: int) -> int:
            """Add to a total."""
            self.total += x
            return self.total

        async def list_tools(self):
            return [tool(self.add)]

        async def aclose(self):
            pass

    async def agent(session, task):
        return await AgentLoop(tools=[Tally()], max_turns=TURNS)(session, task)

    [expected] = await play(World("add"), agent, tmp_path / "whole")
    assert await play(World("add"), agent, tmp_path / "broken", budget=3) is None
    [found] = await play(World("add"), agent, tmp_path / "broken")
    assert contents(found) == contents(expected)


async def test_a_call_that_outlives_its_episode_leaves_no_journal(tmp_path):
    has_ended = asyncio.Event()
    stragglers = []

    async def agent(session, task):
        async def straggle():
            await has_ended.wait()
            await session.chat([{"role": "user", "content": "Late."}])

        stragglers.append(asyncio.create_task(straggle()))
        await session.chat([{"role": "user", "content": "Go."}])

    async with await LocalStore.open(tmp_path) as store:
        episodes = Episodes(store)
        await worker_of(World(), agent, episodes).run_group(job(1, {}, prompt="Go."))
        has_ended.set()
        await asyncio.gather(*stragglers)
        assert await episodes.journals.tags() == {}


async def test_the_last_try_before_a_stop_leaves_no_results_of_a_service_that_went_down(tmp_path):
    async def agent(session, task):
        await session.once(lambda: "a handle")
        raise ConnectionRefusedError("the service is down")

    async with await LocalStore.open(tmp_path) as store:
        episodes = Episodes(store)
        attempt = await worker_of(World(), agent, episodes).run_episode(job(1, {}, prompt="Go."), 0)
        assert attempt.outage and await episodes.journals.tags() == {}


async def test_a_lost_image_that_the_model_is_never_shown_does_not_fail_the_episode(tmp_path):
    def draw(x: int):
        """Draw."""
        return tmp_path / "missing.png"

    [trajectory] = await play(World("draw"), AgentLoop(tools=[draw], max_turns=1), tmp_path)
    assert (trajectory.stop_reason, trajectory.error) == ("max_turns", None)
