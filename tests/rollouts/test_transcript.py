"""An episode keeps the messages of every turn, however its agent rewrites the history."""

import random

import pytest

from agentrl.render.turns import turns_of
from agentrl.trajectory import StopReason
from tests.chat.kit import WEATHER, hermes, results, scripted, user


def contents(turn):
    return [message["content"] for message in turn.exchange["messages"]]


async def test_a_conversation_that_only_grows_needs_none():
    session = scripted("qwen2_5", "one<|im_end|>", "two<|im_end|>")
    messages = [user("example"), {"role": "assistant", "content": "worked"}, user("a")]
    messages += [await session.chat(messages), user("b")]
    session.finish(StopReason.DONE, [*messages, await session.chat(messages), user("c")])
    trajectory = session.trajectory()
    assert trajectory.transcript == []
    assert list(map(contents, turns_of(trajectory))) == [["example", "worked", "a", "one"], ["b", "two", "c"]]


async def test_side_calls_a_compaction_and_the_results_of_calls():
    replies = [hermes(city="Oslo"), "summary", "next", "end"]
    session = scripted("qwen2_5", *(f"{reply}<|im_end|>" for reply in replies))
    messages = [user("task")]
    messages.append(await session.chat(messages, [WEATHER]))
    messages += results(messages[-1], "rain")
    await session.chat([*messages, user("sum up")], [WEATHER])
    await session.chat(messages, [WEATHER])
    await session.chat([user("task"), user("so far: summary")], [WEATHER])
    turns = turns_of(session.trajectory())
    assert list(map(contents, turns)) == [
        ["task", "", "rain"],
        ["sum up", "summary"],
        ["next"],
        ["so far: summary", "end"],
    ]
    shape = [(turn.exchange["after"], turn.depth, turn.exchange["rewritten"]) for turn in turns]
    assert shape == [(None, 0, False), (0, 1, False), (0, 0, False), (None, 0, True)]


@pytest.mark.parametrize("seed", range(5))
async def test_every_message_that_the_model_read_or_wrote_is_there_once(seed):
    rng = random.Random(seed)
    session = scripted("qwen2_5", *(f"reply {turn}<|im_end|>" for turn in range(15)))
    messages, everything = [], set()
    for turn in range(15):
        earlier = 2 * rng.randint(0, len(messages) // 2)
        edited = [user(f"edit {turn}"), *messages[1:]] if messages else []
        messages = [*rng.choice([messages, messages[:earlier], messages[earlier:], edited]), user(f"ask {turn}")]
        messages.append(await session.chat(messages))
        everything |= {message["content"] for message in messages}
    turns = turns_of(session.trajectory())
    assert sorted(text for turn in turns for text in contents(turn)) == sorted(everything)
    assert [contents(turn)[-1] for turn in turns] == [f"reply {turn}" for turn in range(15)]
