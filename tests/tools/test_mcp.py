import asyncio
import dataclasses
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from agentrl.errors import ConfigError
from agentrl.tools import MCPServer

COMMAND = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]


@pytest.fixture
def url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = subprocess.Popen([*COMMAND, str(listener.fileno())], pass_fds=[listener.fileno()])
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    yield address
    process.kill()
    process.wait()


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_tools_of_a_real_server(episode, request, transport):
    server = MCPServer(COMMAND if transport == "stdio" else request.getfixturevalue("url"))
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
    run = episode(tools["add"], tools["picture"], dataclasses.replace(tools["hang"], timeout=0.1))
    assert "timed out" in await run.call("hang")
    assert await asyncio.gather(*(run.call("add", a=n, b=1) for n in range(8))) == [str(n + 1) for n in range(8)]
    assert (await run.call("add", a="one", b=1)).startswith("Error: ")
    text, image = await run.call("picture")
    assert (text["text"], image["image"].size) == ("A picture:", (3, 2))
    assert run.counters["tool_errors"] == 2
    await server.aclose()


async def test_a_crashed_server_is_started_again_and_closing_stops_it(episode):
    server = MCPServer(COMMAND, only=["pid", "die"])
    run = episode(*await server.list_tools())
    assert len(run.toolbox.schemas) == 2
    first = int(await run.call("pid"))
    assert "connection" in await run.call("die")
    second = int(await run.call("pid"))
    await server.aclose()
    assert first != second
    assert not psutil.pid_exists(second)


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
