"""A branch goes on from a turn of another episode: what they share is sampled once, and its history is true."""

import asyncio
import itertools
import random
import shutil
from collections import Counter
from dataclasses import asdict, replace
from functools import partial

import pytest

from agentrl import AgentLoop, Session, Step
from agentrl.chat import ChatFormat
from agentrl.engines.protocol import Generation
from agentrl.rollouts.branching import warn_of_leaving_early
from agentrl.rollouts.group import Group
from agentrl.rollouts.report import summarize
from agentrl.rollouts.summary import stored_summaries
from agentrl.sampling import derive_seed
from agentrl.settings import Settings
from agentrl.store import Episodes, LocalStore
from agentrl.tools import Workspace
from agentrl.trajectory import Token
from tests.chat.test_images import picture, qwen_vl
from tests.envs.kit import contents, encode
from tests.rollouts.test_outcomes import job
from tests.rollouts.test_resume_turns import (
    TURNS,
    Sums,
    World,
    with_a_closure,
    with_a_tool,
    with_an_env,
    with_seats_and_once,
    with_state,
    worker_of,
)
from tests.tools.workspace_kit import call


async def play(world, agent, folder=None, budget=10**6, size=4, trained=True, chat=None, **settings):
    """The stored episodes of a group of which half are branches, by key. None if it was stopped."""
    world.budget, world.stuck = budget, asyncio.Event()
    async with await LocalStore.open(folder) as store:
        episodes = Episodes(store)
        config = Settings(**{"max_tokens": 4000, "branches": size // 2} | settings)
        worker = replace(worker_of(world, agent, episodes), config=config)
        if chat:
            worker = replace(worker, new_session=partial(Session, world, chat))
        group = replace(job(size, await stored_summaries(episodes), prompt="Go."), trained=trained)
        running = asyncio.create_task(worker.run_group(group))
        stuck = asyncio.create_task(world.stuck.wait())
        await asyncio.wait([running, stuck], return_when=asyncio.FIRST_COMPLETED)
        stuck.cancel()
        if not running.done():
            await asyncio.sleep(0.01)  # The other episodes get stuck too.
            running.cancel()
            await asyncio.wait([running])
            return None
        assert await episodes.journals.tags() == {}
        return {episode.key: episode for episode in await episodes.get(running.result().episodes)}


def branches_of(found):
    branches = [episode for episode in found.values() if "parent" in episode.tags]
    assert branches
    return branches


def replies(trajectory):
    return [trajectory.segments[turn.segment].ids[: turn.end] for turn in trajectory.turns]


@pytest.mark.parametrize("make", [with_a_tool, with_state, with_a_closure, with_an_env])
async def test_a_branch_is_its_parent_up_to_a_turn_and_what_they_share_is_sampled_once(make):
    world = World()
    found = await play(world, make(world))
    assert [branch.key for branch in branches_of(found)] == ["g/2", "g/3"]
    for branch in branches_of(found):
        at = branch.tags["shared_turns"]
        ours, parents = replies(branch.trajectory), replies(found[branch.tags["parent"]].trajectory)
        assert 0 < at < TURNS and ours[:at] == parents[:at] and ours[at] != parents[at]
        assert [turn.shared for turn in branch.trajectory.turns] == [turn < at for turn in range(TURNS)]
        assert "unrepeatable" not in branch.trajectory.counters
    own = [turn for episode in found.values() for turn in episode.trajectory.turns if not turn.shared]
    assert world.done["sampled"] == len(own)
    metrics = summarize([Group(episodes={key: episode.tags for key, episode in found.items()})])
    assert metrics["sampled_tokens"] == sum(turn.end - turn.start for turn in own)


async def test_a_branch_has_an_env_of_its_own_and_the_rewards_of_the_shared_turns():
    world = World()
    found = await play(world, with_an_env(world))
    for branch in branches_of(found):
        totals = list(itertools.accumulate(map(int, contents(branch.trajectory)[1::2])))
        assert contents(branch.trajectory)[2::2] == [f"Total {total}." for total in totals]
        assert branch.tags["reward"] == sum(total % 5 for total in totals)
    metrics = summarize([Group(episodes={key: episode.tags for key, episode in found.items()})])
    assert metrics["reward"] == (found["g/0"].tags["reward"] + found["g/1"].tags["reward"]) / 2


@pytest.mark.parametrize(
    ("make", "share_results"), [(with_a_tool, False), (with_a_tool, True), (with_an_env, False), (with_state, True)]
)
async def test_after_any_number_of_stops_the_branches_are_the_same_and_nothing_is_done_twice(
    make, share_results, tmp_path
):
    whole, broken = World(), World()
    expected = await play(whole, make(whole), share_results=share_results)
    rng = random.Random(0)
    stops = 0
    while not (found := await play(broken, make(broken), tmp_path, rng.randint(1, 4), share_results=share_results)):
        stops += 1
        assert stops < 40
    assert stops >= 4 and branches_of(expected)
    assert {key: asdict(each) for key, each in found.items()} == {key: asdict(each) for key, each in expected.items()}
    assert broken.done == whole.done


async def test_an_env_that_does_not_repeat_itself_is_left_where_it_differs(caplog):
    warn_of_leaving_early.cache_clear()
    lives = itertools.count()

    class Moody(Sums):
        def reset(self, task):
            self.life = next(lives)

        def step(self, message):
            return Step(f"Life {self.life}.", self.life, False)

    found = await play(World(), AgentLoop(env=Moody, max_turns=TURNS), size=8)
    for branch in branches_of(found):
        life = int(branch.tags["reward"] / TURNS)
        assert contents(branch.trajectory)[2::2] == [f"Life {life}."] * TURNS and life >= 4
        assert branch.tags["shared_turns"] == 1
    assert any(branch.trajectory.counters.get("unrepeatable") for branch in branches_of(found))
    assert caplog.text.count("left its parent early") == 1


async def test_a_branch_runs_once_again_so_it_never_works_in_its_parents_container():
    containers = []

    def start():
        containers.append([])
        return len(containers) - 1

    def run(number, command):
        containers[number].append(command)
        return " ".join(containers[number])

    async def agent(session, task):
        number = await session.once(start)
        messages = [{"role": "user", "content": "Go."}]
        for _ in range(TURNS):
            messages.append(await session.chat(messages))
            messages.append({"role": "user", "content": await session.once(run, number, messages[-1]["content"])})
        session.finish("done", messages)
        return 1.0

    for branch in branches_of(await play(World(), agent)):
        said = contents(branch.trajectory)
        assert said[-1] == " ".join(said[1::2]) and "unrepeatable" not in branch.trajectory.counters


async def test_with_share_results_a_branch_has_a_copy_of_its_parents_draws():
    draws = itertools.count()

    async def agent(session, task):
        secret = await session.once(lambda: [next(draws)])
        messages = []
        for _ in range(TURNS):
            secret.append("and")
            messages.append({"role": "user", "content": str(secret)})
            messages.append(await session.chat(messages))
        return secret[0]

    found = await play(World(), agent, size=8, share_results=True)
    assert next(draws) == 4 and len(branches_of(found)) == 4
    assert all(each.tags["reward"] == found[each.tags["parent"]].tags["reward"] for each in branches_of(found))


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
async def test_a_branch_has_a_workspace_of_its_own_with_the_shared_commands_run():
    class Typist(World):
        async def generate(self, request, on_token=None):
            ids = encode(call(f"echo {request.sampling.seed % 1000} >> file; cat file"))
            return Generation(tokens=[Token(each, -1.0, 0) for each in ids], finish="stop")

    [branch] = branches_of(await play(Typist(), AgentLoop(tools=[Workspace()], max_turns=3), size=2))
    calls = [message["tool_calls"][0]["function"]["arguments"] for message in branch.trajectory.messages[1::2]]
    assert contents(branch.trajectory)[-1].split()[:3] == [text.split()[2] for text in calls]


@pytest.mark.parametrize("repeats_itself", [True, False])
async def test_a_branch_shares_the_turns_of_a_thinking_model_for_as_long_as_it_sees_the_same_images(repeats_itself):
    chat = ChatFormat(qwen_vl("qwen3_5_think"))
    lives = itertools.count()

    class Thinker(World):
        async def generate(self, request, on_token=None):
            await self.work("sampled")
            ids = chat.codec.encode(f"Hm.\n</think>\n\n{request.sampling.seed % 1000}<|im_end|>")
            return Generation(tokens=[Token(each, -1.0, 0) for each in ids], finish="stop")

    async def agent(session, task):
        shade = 0 if repeats_itself else next(lives)
        messages = []
        for turn in range(4):
            messages.append({"role": "user", "content": [{"type": "image", "image": picture((turn, turn * shade, 0))}]})
            messages.append(await session.chat(messages))
        return 1.0

    world = Thinker()
    found = await play(world, agent, size=8, chat=chat)
    assert all(each.trajectory.counters["forks"] == 3 for each in found.values())
    assert world.done["sampled"] == sum(not turn.shared for each in found.values() for turn in each.trajectory.turns)
    for branch in branches_of(found):
        at = branch.tags["shared_turns"]
        assert replies(branch.trajectory)[:at] == replies(found[branch.tags["parent"]].trajectory)[:at]
    assert (max(branch.tags["shared_turns"] for branch in branches_of(found)) > 1) == repeats_itself
    third_screens = {each.trajectory.turns[2].observation for each in found.values()}
    assert len(third_screens) == (1 if repeats_itself else 8)


async def test_seats_branch_together():
    world = World()
    found = await play(world, with_seats_and_once(world))
    assert {branch.key for branch in branches_of(found)} == {"g/2/x", "g/2/o", "g/3/x", "g/3/o"}
    assert world.done["sampled"] == sum(not turn.shared for each in found.values() for turn in each.trajectory.turns)


async def test_branches_begin_at_trained_turns_where_the_policy_was_unsure():
    class Unsure(World):
        async def generate(self, request, on_token=None):
            generation = await super().generate(request)
            logprob = -request.sampling.temperature / 10 if request.sampling.temperature > 1 else 0.0
            return replace(generation, tokens=[token._replace(logprob=logprob) for token in generation.tokens])

    async def agent(session, task):
        for turn in range(TURNS):
            unsure = replace(session.sampling, temperature=5.0)
            messages = [{"role": "user", "content": str(turn)}]
            await session.complete(messages, sampling=unsure if turn in (0, 3) else None)
            await session.role("user", train=False).complete(messages, sampling=unsure)
        return 1.0

    found = await play(Unsure(), agent, size=8)
    assert Counter(branch.tags["shared_turns"] for branch in branches_of(found)) == {3: 4}


async def test_branches_begin_in_the_episodes_whose_outcomes_stand_out():
    rewards = {derive_seed(0, 0): -1.0, derive_seed(0, 3): 1.0}

    async def agent(session, task):
        await AgentLoop(env=Sums, max_turns=2)(session, task)
        return rewards.get(session.sampling.seed, 0.0)

    found = await play(World(), agent, size=16)
    assert {branch.tags["parent"] for branch in branches_of(found)} == {"g/0", "g/3"}


@pytest.mark.parametrize(("turns", "trained"), [(1, True), (TURNS, False)])
async def test_single_turns_and_evaluations_are_played_from_their_start(turns, trained):
    world = World()
    found = await play(world, AgentLoop(env=Sums, max_turns=turns), trained=trained)
    assert world.done["sampled"] == 4 * turns and not any("parent" in each.tags for each in found.values())


async def test_an_episode_that_was_lost_to_an_outage_is_no_parent():
    async def agent(session, task):
        reward = await with_an_env(None)(session, task)
        if not failed:
            failed.append(session)
            raise ConnectionRefusedError("the service is down")
        return reward

    failed = []
    found = await play(World(), agent, size=5, branches=3, retries=0)
    assert [found[branch.tags["parent"]].tags["outcome"] for branch in branches_of(found)] == ["finished"] * 3


async def test_equal_results_are_equal_observations_whatever_their_calls_ids():
    def parity(x: int) -> int:
        """Give the parity."""
        return x % 2

    found = await play(World("parity"), AgentLoop(tools=[parity], max_turns=TURNS))
    seen = {
        (said, turn.observation)
        for each in found.values()
        for said, turn in zip(contents(each.trajectory)[::2], each.trajectory.turns, strict=False)
    }
    assert len(seen) == len({observation for _, observation in seen}) == 3
