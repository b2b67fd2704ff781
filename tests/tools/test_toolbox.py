import asyncio
import dataclasses
import json
import sqlite3
import subprocess
import sys
import threading

import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentrl.errors import TaskError
from agentrl.tools import ToolContext, ToolError, tool
from agentrl.tools.results import to_content
from agentrl.tools.toolbox import MAX_CALLS


def double(x: int) -> int:
    return 2 * x


@pytest.mark.parametrize(
    "call",
    [
        *(("note", text) for text in ['{"x": 1', '"1"', "[1]", "null", "{}", '{"x": "one"}', '{"x": 1, "y": 2}']),
        pytest.param(("note", "[" * 100_000), id="deep"),
        ("other", '{"x": 1}'),
    ],
)
async def test_a_bad_call_runs_nothing_and_is_answered_and_counted(episode, call):
    ran = []

    def note(x: int):
        ran.append(x)

    run = episode(note)
    assert (await run.send(call))[0].startswith("Error: ")
    assert not ran
    assert run.counters == {"tool_calls": 1, "tool_errors": 1}


@pytest.mark.parametrize("error", [KeyError("k"), TimeoutError("own"), SystemExit(1), asyncio.CancelledError()])
@pytest.mark.parametrize("name", ["sync", "later"])
async def test_whatever_a_tool_raises_becomes_a_reply(episode, error, name):
    def sync():
        raise error

    async def later():
        raise error

    run = episode(sync, later)
    assert type(error).__name__ in await run.call(name)
    assert run.counters == {"tool_calls": 1, "tool_errors": 1}


async def test_a_tool_error_is_read_as_written_and_a_task_error_gets_out(episode):
    def fail(task: bool):
        raise TaskError("no file") if task else ToolError("try again")

    assert await episode(fail).call("fail", task=False) == "Error: try again"
    with pytest.raises(TaskError):
        await episode(fail).call("fail", task=True)


async def test_tools_that_never_return_end_at_their_deadline(episode):
    release = threading.Event()

    def blocks():
        release.wait()

    def spins():
        while not release.is_set():
            pass

    async def ignores_cancellation():
        while not release.is_set():
            try:  # noqa: SIM105
                await asyncio.sleep(0.01)
            except asyncio.CancelledError:
                pass

    stuck = [tool(each, timeout=0.05) for each in (blocks, spins, ignores_cancellation)]
    run = episode(*stuck)
    try:
        replies = await run.send(*((each.name, "{}") for each in stuck))
    finally:
        release.set()
    assert all("timed out" in reply for reply in replies)
    assert run.counters["tool_timeouts"] == 3


async def test_a_hundred_blocked_tools_do_not_hold_up_another_episode(episode):
    release, everyone = threading.Event(), threading.Barrier(101)

    def blocks():
        everyone.wait()
        release.wait()

    waiting = [asyncio.ensure_future(episode(blocks).call("blocks")) for _ in range(100)]
    try:
        await asyncio.to_thread(everyone.wait, 20)
        assert await episode(double).call("double", x=2) == "4"
        assert not any(each.done() for each in waiting)
    finally:
        release.set()
    await asyncio.gather(*waiting)


def test_a_stuck_tool_does_not_keep_the_process_alive():
    code = """
import asyncio, collections, time
from agentrl.tools import *
box = Toolbox([tool(lambda: time.sleep(600), name="f", timeout=0.1)], ToolContext(), collections.Counter())
print(asyncio.run(box.answer([{"function": {"name": "f", "arguments": "{}"}}])))
"""
    assert "timed out" in subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60)


async def test_replies_are_in_call_order_when_the_second_finishes_first(episode):
    second_done = asyncio.Event()

    async def first():
        await second_done.wait()
        return "one"

    async def second():
        second_done.set()
        return "two"

    assert await episode(first, second).send(("first", "{}"), ("second", "{}")) == ["one", "two"]


async def test_calls_that_share_state_run_in_order_on_one_thread_and_episodes_are_apart(episode):
    def sql(query: str, context: ToolContext):
        if "db" not in context.state:
            context.state["db"] = sqlite3.connect(":memory:")
            context.on_close(context.state["db"].close)  # raises on any other thread
        return context.state["db"].execute(query).fetchall()

    queries = ["create table t (x)", *(f"insert into t values ({x})" for x in range(3)), "select x from t"]
    calls = [("sql", json.dumps({"query": query})) for query in queries]
    for replies in await asyncio.gather(*(episode(sql).send(*calls) for _ in range(4))):
        assert replies[-1] == "[[0],[1],[2]]"


async def test_concurrency_is_limited_across_episodes_and_waiting_is_not_timed(episode):
    running, peaks = set(), []

    @tool(concurrency=2, timeout=0.5)
    async def work(n: int):
        running.add(n)
        peaks.append(len(running))
        await asyncio.sleep(0.02)
        running.remove(n)
        return n

    assert await asyncio.gather(*(episode(work).call("work", n=n) for n in range(60))) == [str(n) for n in range(60)]
    assert max(peaks) == 2


async def test_calls_past_the_limit_of_a_turn_are_refused(episode):
    replies = await episode(double).send(*[("double", '{"x": 1}')] * (MAX_CALLS + 1))
    assert replies[:-1] == ["2"] * MAX_CALLS
    assert replies[-1].startswith("Error: at most")


async def test_results_and_errors_are_bounded(episode):
    @tool(max_output=20)
    def talk(fail: bool):
        text = "start" + "x" * 10**6 + "end"
        if fail:
            raise ToolError(text)
        return text

    for fail in (False, True):
        reply = await episode(talk).call("talk", fail=fail)
        assert "sta" in reply
        assert reply.endswith("end")
        assert len(reply) < 60


@settings(derandomize=True, deadline=None, database=None)
@given(st.text(st.characters(codec=None)), st.integers(1, 30))
def test_any_text_can_be_encoded_and_only_long_text_is_cut(text, limit):
    content = to_content(text, limit)
    content.encode()
    note = f"\n[{len(text) - limit} characters cut]\n"
    assert len(content) == (len(text) if len(text) <= limit else limit + len(note))


def test_structured_results_are_json():
    @dataclasses.dataclass
    class Row:
        name: str
        scores: np.ndarray

    assert (
        to_content({"row": Row("Zoë", np.arange(2)), "n": np.int64(3)}) == '{"row":{"name":"Zoë","scores":[0,1]},"n":3}'
    )


def test_an_image_result_is_a_snapshot():
    canvas = PIL.Image.new("RGB", (2, 2), "red")
    text, image = to_content(["Here:", canvas])
    canvas.paste("blue", (0, 0, 2, 2))
    assert text == {"type": "text", "text": "Here:"}
    assert (image["type"], image["image"].getpixel((0, 0))) == ("image", (255, 0, 0))
    with pytest.raises(Exception, match="flat list"):
        to_content({"picture": canvas})
