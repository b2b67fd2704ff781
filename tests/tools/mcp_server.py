"""A real MCP server: on stdio, or on the listening socket whose descriptor is given."""

import asyncio
import io
import os
import socket
import sys
from collections import defaultdict
from pathlib import Path

import PIL.Image
import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from starlette.responses import Response

server = MCPServer("test", log_level="ERROR")
notes = defaultdict(list)
refusals = []


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def image():
    file = io.BytesIO()
    PIL.Image.new("RGB", (3, 2), "red").save(file, "png")
    return ["An image:", Image(data=file.getvalue(), format="png")]


@server.tool()
def note(text: str, context: Context) -> str:
    """Keep a note for this session, and list its notes."""
    request = context.request_context.request
    kept = notes[request and request.headers["mcp-session-id"]]
    kept.append(text)
    return " ".join(kept)


@server.tool()
async def write_late(path: str):
    try:
        await asyncio.sleep(30)
        Path(path).write_text("written")
    except asyncio.CancelledError:
        Path(path).write_text("cancelled")
        raise


@server.tool()
def refuse(statuses: list[int]) -> str:
    """Answer the next HTTP requests with these statuses."""
    refusals[:] = statuses
    return "ok"


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
def die():
    os._exit(1)


def refusing(app):
    async def serve(scope, receive, send):
        refused = refusals and scope.get("method") == "POST"
        await (Response(status_code=refusals.pop(0)) if refused else app)(scope, receive, send)

    return serve


if len(sys.argv) == 1:
    server.run()
else:
    config = uvicorn.Config(refusing(server.streamable_http_app()), log_level="critical")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
