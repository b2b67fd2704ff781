"""Environments behind an OpenEnv server.

This speaks the server's WebSocket protocol itself. OpenEnv's own client has deadlines of its own, replaces a lost
session with a new one unannounced, and cannot be installed beside `mcp` 2.
"""

import asyncio
import contextlib
import functools
import json
import re
import socket
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from agentrl.envs.protocol import InvalidAction, Step
from agentrl.errors import ConfigError, OutageError, import_extra
from agentrl.messages import Message, Task, text_of
from agentrl.tools.results import to_content

_MAX_MESSAGE_BYTES = 100 * 2**20
_SILENCE_MS = 30_000
_SERVER_FAULTS = ("FACTORY_ERROR", "SESSION_ERROR")
_action_schemas: dict[str, dict[str, Any]] = {}


class _ServerError(RuntimeError):
    """The server answered a request with an error."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(f"Server error: {message} (code: {code})")
        self.code = code


class OpenEnv:
    """Each episode is one session on the server, and waits for one if all are taken.

    The task's `prompt`, if it has one, comes first. Its `reset` dict goes to the server's reset, beside the seed.

    Args:
        parse: Turns a reply into an action, or raises ValueError with a hint for the model. By default the reply is
            the value of the action's only required field, or else the whole action as JSON.
        invalid_reward: For a reply that holds no action.
    """

    def __init__(
        self, url: str, *, parse: Callable[[str], dict[str, Any]] | None = None, invalid_reward: float = -1.0
    ) -> None:
        self._url = url.rstrip("/")
        self._parse = parse
        self._invalid_reward = invalid_reward
        self._socket: Any = None

    async def reset(self, task: Task, seed: int) -> list[Message]:
        self._parse = self._parse or functools.partial(_action_in, await _action_schema(self._url))
        while True:
            await self._connect()
            try:
                result = await self._request("reset", {"seed": seed % 2**32} | (task.get("reset") or {}))
                said = "\n\n".join(filter(None, [task.get("prompt"), _describe(result["observation"])]))
                return [*task.get("messages", ()), {"role": "user", "content": said}]
            except _ServerError as error:
                if error.code != "CAPACITY_REACHED":
                    raise
            await self.close()
            await asyncio.sleep(0.1)

    async def step(self, message: Message) -> Step:
        assert self._parse
        try:
            result = await self._request("step", self._parse(text_of(message).strip()))
        except (ValueError, _ServerError) as error:
            if isinstance(error, _ServerError) and error.code != "VALIDATION_ERROR":
                raise
            return InvalidAction(f"Invalid action: {error}", self._invalid_reward, False)
        return Step(_describe(result["observation"]), result.get("reward"), result.get("done", False))

    async def close(self) -> None:
        if self._socket:
            await self._socket.close()

    async def _connect(self) -> None:
        websockets = import_extra("websockets", "openenv")
        try:
            # No deadline here, not even for a ping, which a busy env leaves unanswered: `env_timeout` is the only one.
            self._socket = await websockets.connect(
                re.sub("^http", "ws", self._url) + "/ws",
                open_timeout=None,
                ping_timeout=None,
                max_size=_MAX_MESSAGE_BYTES,
                proxy=None if _is_local(self._url) else True,
            )
        except (OSError, websockets.InvalidHandshake) as error:
            raise OutageError(f"the OpenEnv server at {self._url} cannot be reached: {error!r}") from error
        # A busy server's machine still acknowledges packets. One that does not is down, and the kernel hangs up.
        connection = self._socket.transport.get_extra_info("socket")
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _SILENCE_MS)

    async def _request(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        closed = import_extra("websockets", "openenv").ConnectionClosed
        with contextlib.suppress(closed):  # a server that is full says so and hangs up, and that can still be read
            await self._socket.send(json.dumps({"type": kind, "data": data}))
        try:
            reply = json.loads(await self._socket.recv())
        except closed as error:
            raise OutageError(f"the connection to the OpenEnv server at {self._url} was lost: {error}") from error
        if reply["type"] != "error":
            return reply["data"]
        failure = _ServerError(reply["data"].get("message"), reply["data"].get("code"))
        if kind == "reset" and failure.code in _SERVER_FAULTS:
            raise OutageError(f"the OpenEnv server at {self._url} cannot start a session: {failure}")
        raise failure


def _is_local(url: str) -> bool:
    return urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")


async def _action_schema(url: str) -> dict[str, Any]:
    if url not in _action_schemas:
        httpx = import_extra("httpx", "openenv")
        try:
            async with httpx.AsyncClient(timeout=None, trust_env=not _is_local(url)) as client:
                response = await client.get(f"{url}/schema")
        except (httpx.UnsupportedProtocol, httpx.InvalidURL) as error:
            raise ConfigError(f"OpenEnv needs the http(s) URL of a server, not {url!r}") from error
        except httpx.TransportError as error:
            raise OutageError(f"the OpenEnv server at {url} cannot be reached: {error!r}") from error
        if not response.is_success:
            is_outage = response.is_server_error or response.status_code == 429
            raise (OutageError if is_outage else ConfigError)(f"{response.url} answered {response.status_code}")
        _action_schemas[url] = response.json()["action"]
    return _action_schemas[url]


def _action_in(schema: dict[str, Any], reply: str) -> dict[str, Any]:
    fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
    required = schema.get("required") or list(fields)
    if len(required) == 1 and fields[required[0]].get("type") == "string":
        return {required[0]: reply}
    try:
        value = json.loads(reply)
    except ValueError:
        value = reply
    if isinstance(value, dict):
        return value
    if len(required) == 1:
        return {required[0]: value}
    raise ValueError(f"reply with only a JSON object that has the keys {required}.")


def _describe(observation: dict[str, Any]) -> str:
    """An observation as text, without its metadata, which is for logs and can give the answer away."""
    shown = {key: value for key, value in observation.items() if key != "metadata"}
    return str(to_content(next(iter(shown.values())) if len(shown) == 1 else shown))
