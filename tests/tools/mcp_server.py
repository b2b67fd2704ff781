"""A real MCP server: on stdio, or on the listening socket whose descriptor is given."""

import asyncio
import io
import os
import socket
import sys

import PIL.Image
import uvicorn
from mcp.server.fastmcp import FastMCP, Image

server = FastMCP("test", log_level="ERROR")


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def picture():
    file = io.BytesIO()
    PIL.Image.new("RGB", (3, 2), "red").save(file, "png")
    return ["A picture:", Image(data=file.getvalue(), format="png")]


@server.tool()
async def hang():
    await asyncio.sleep(60)


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
def die():
    os._exit(1)


if len(sys.argv) == 1:
    server.run()
else:
    config = uvicorn.Config(server.streamable_http_app(), log_level="error")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
