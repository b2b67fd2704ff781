import asyncio
import contextlib
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from agentrl.chat import plain_messages
from agentrl.errors import ConfigError, OutageError
from agentrl.tools import MCPServer

COMMAND = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]


@contextlib.contextmanager
def serving(port=0):
    with socket.create_server(("127.0.0.1", port)) as listener:
        process = subprocess.Popen([*COMMAND, str(listener.fileno())], pass_fds=[listener.fileno()])
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    try:
        yield address
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def url():
    with serving() as address:
        yield address


@pytest.fixture(params=["stdio", "http"])
def target(request):
    return COMMAND if request.param == "stdio" else request.getfixturevalue("url")


async def test_tools_of_a_real_server(episode, target, tmp_path):
    server = MCPServer(target, timeout=1.5, shared=True)
    tools = {each.name: each for each in await server.list_tools()}
    assert tools["add"].schema["function"] == {
        "name": "add",
        "description": "Add two numbers.",
        "parameters": {
            "type": "object",
            "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
            "required": ["a", "b"],
        },
    }
    run = episode(*tools.values())
    file = tmp_path / "late"
    assert "timed out" in await run.call("write_late", path=str(file))
    async with asyncio.timeout(10):
        while not (file.exists() and file.read_text()):
            await asyncio.sleep(0.01)
    assert file.read_text() == "cancelled"
    assert [await episode(*tools.values()).call("note", text=text) for text in "ab"] == ["a", "a b"]
    assert await asyncio.gather(*(run.call("add", a=n, b=1) for n in range(8))) == [str(n + 1) for n in range(8)]
    assert (await run.call("add", a="one", b=1)).startswith("Error: ")
    (shown,) = plain_messages([{"role": "user", "content": await run.call("image")}])
    assert shown["content"][0]["text"] == "An image:"
    assert shown["content"][1]["image_url"]["url"].startswith("data:image/png;base64,iVBOR")
    assert run.counters["tool_errors"] == 2
    await server.aclose()


async def test_state_stays_in_its_episode(episode, target):
    tools = await MCPServer(target).list_tools()
    first, second = episode(*tools), episode(*tools)
    assert await first.send(("note", '{"text": "a"}'), ("note", '{"text": "b"}')) == ["a", "a b"]
    assert await second.call("note", text="c") == "c"


async def test_a_server_that_a_call_crashed_is_started_again_and_ends_with_its_episode(episode):
    run = episode(*await MCPServer(COMMAND, only=["pid", "die"]).list_tools())
    assert len(run.toolbox.schemas) == 2
    assert "crashed" in await run.call("die")
    process = int(await run.call("pid"))
    await run.context.aclose()
    assert not psutil.pid_exists(process)


async def test_refused_requests_are_sent_again(episode, url):
    tools = await MCPServer(url).list_tools()
    run = episode(*tools)
    await run.call("note", text="a")
    await run.call("refuse", statuses=[429, 500, 503])
    assert await run.call("note", text="b") == "a b"
    await run.call("refuse", statuses=[429, 429])
    assert await episode(*await MCPServer(url).list_tools()).call("add", a=1, b=2) == "3"
    assert run.counters["tool_errors"] == 0
    await run.call("refuse", statuses=[500] * 3)  # only this call fails, so the server is up
    assert (await run.call("add", a=1, b=2)).startswith("Error: ")


async def test_a_server_that_stays_busy_or_down_is_an_outage(episode):
    with serving() as address:
        tools = await MCPServer(address, timeout=1).list_tools()
        run, later = episode(*tools), episode(*tools)
        await later.call("pid")
        await run.call("refuse", statuses=[429] * 100)
        with pytest.raises(OutageError, match=r"429|turned"):
            await run.call("pid")
        with pytest.raises(OutageError, match="429"):
            await MCPServer(address, timeout=0.1).list_tools()
    for each in (run, episode(*tools)):
        with pytest.raises(OutageError):
            await each.call("pid")
    with serving(int(address.split(":")[2].removesuffix("/mcp"))):
        assert (await episode(*tools).call("pid")).isdigit()
        with pytest.raises(OutageError, match="Session"):  # the episode's state went with the old server
            await later.call("pid")
    assert run.counters["tool_errors"] == later.counters["tool_errors"] == 0


async def test_a_shared_server_that_dies_under_several_calls_blames_none(episode, tmp_path):
    server = MCPServer(COMMAND, shared=True)
    tools = await server.list_tools()
    bystander = episode(*tools).call("write_late", path=str(tmp_path / "late"))
    results = await asyncio.gather(bystander, episode(*tools).call("die"), return_exceptions=True)
    assert [type(result) for result in results] == [OutageError] * 2
    await server.aclose()


def test_it_serves_several_event_loops_and_pickles_while_connected(url):
    async def add(server):
        (only,) = await server.list_tools()
        return await only(a=1, b=2), pickle.dumps(server)

    server = MCPServer(url, only=["add"])
    results = [asyncio.run(add(server)) for _ in range(2)]
    results.append(asyncio.run(add(pickle.loads(results[0][1]))))
    assert [answer for answer, _ in results] == ["3"] * 3
    with pytest.raises(ConfigError, match=r"no tool \['sub'\]"):
        asyncio.run(MCPServer(url, only=["sub"]).list_tools())


async def test_a_server_that_cannot_be_reached_is_a_config_error(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for target in (
            [tmp_path / "missing"],
            [sys.executable, "-c", ""],
            f"http://127.0.0.1:{closed.getsockname()[1]}",
        ):
            with pytest.raises(ConfigError, match="MCP server cannot be used"):
                await MCPServer(target).list_tools()
