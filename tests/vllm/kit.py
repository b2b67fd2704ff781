"""The real vLLM that `make test-vllm` installs."""

import asyncio
import os
import re
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

import psutil

from agentrl.engines.vllm.server import Launch

PYTHON = os.environ.get("AGENTRL_TEST_VLLM", str(Path(__file__).parents[2] / ".venv/vllm/bin/python"))


def launch(model, **options):
    defaults = {"python": PYTHON, "threads": 1, "dtype": "float32", "cache_gb": 0.5, "max_tokens": 2048}
    return Launch(model=model, **defaults | options)


async def requests_held(client):
    text = await client.text("/metrics")
    counts = re.findall(r"^vllm:num_requests_(?:running|waiting)\{.* (\S+)$", text, re.MULTILINE)
    assert len(counts) == 2
    return sum(map(float, counts))


@asynccontextmanager
async def on_a_port(client):
    """The URL of a loopback port that leads to a started server's socket, as if the user had started it."""

    async def copy(reader, writer):
        with closing(writer), suppress(ConnectionError):
            while data := await reader.read(2**16):
                writer.write(data)

    async def forward(reader, writer):
        from_server, to_server = await asyncio.open_unix_connection(client.socket)
        await asyncio.gather(copy(reader, to_server), copy(from_server, writer))

    with closing(await asyncio.start_server(forward, "127.0.0.1", 0)) as relay:
        yield f"http://127.0.0.1:{relay.sockets[0].getsockname()[1]}"


def family(pid):
    """Every live process in the session that `pid` began."""
    found = []
    for process in psutil.process_iter():
        try:
            if os.getsid(process.pid) == pid and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
        except (OSError, psutil.Error):
            continue
    return found
