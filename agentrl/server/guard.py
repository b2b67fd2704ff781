"""What every request passes first: who may ask, how much it may send, and the end of its work when it hangs up."""

import asyncio
import base64
import json
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pydantic_core
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from agentrl.errors import AgentRLError
from agentrl.server.errors import ApiError
from agentrl.server.limits import MAX_NESTING, MAX_VALUES, Limits
from agentrl.server.listener import is_loopback


def refusal(error: ApiError, scope: Scope) -> Response:
    anthropic = "/v1/messages" in scope["path"] or "anthropic-version" in Headers(scope=scope)
    text = json.dumps(error.for_anthropic() if anthropic else error.for_openai())
    return Response(text, error.status, error.headers, "application/json")


@dataclass(frozen=True)
class Guard:
    app: ASGIApp
    limits: Limits
    api_key: str | None
    refuse: Callable[[ApiError, Scope], Response]
    for_browsers: bool = False
    """Take the key as a Basic password too. A browser repeats that unasked, so it suits only an app that just reads."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        try:
            self._check_sender(headers, scope["path"])
            body = await self._read(headers, receive)
            if body is not None:
                _check_json(headers, body)
                MutableHeaders(scope=scope)["content-type"] = "application/json"
                await self._until_hangup(scope, body, receive, send)
        except AgentRLError as cause:
            await self.refuse(ApiError.of(cause), scope)(scope, receive, send)

    def _check_sender(self, headers: Headers, path: str) -> None:
        # A browser names the page in every request that could change anything.
        # Its other requests, as for an image, have no Origin. Of those, only following a link is let through.
        foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if "origin" in headers or (foreign and headers.get("sec-fetch-dest") != "document"):
            raise ApiError(403, "this server takes no requests from web pages")
        if self.api_key is None:
            # A page whose own name has been pointed at this machine needs no Origin to read from it.
            if not is_loopback(re.sub(r":\d+$", "", headers.get("host", "")).strip("[]")):
                raise ApiError(403, "without an API key, this server answers only to localhost or a loopback address")
        elif path != "/health" and not _offers(headers, self.api_key, self.for_browsers):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    async def _read(self, headers: Headers, receive: Receive) -> bytes | None:
        """The request's body, or None if the client left."""
        megabytes = self.limits.max_body_mb
        body = bytearray()
        while max(len(body), int(headers.get("content-length", 0))) <= megabytes * 2**20:
            message = await receive()
            if message["type"] != "http.request":
                return None
            body += message.get("body", b"")
            if not message.get("more_body") and len(body) <= megabytes * 2**20:
                return bytes(body)
        raise ApiError(413, f"the request is larger than {megabytes:g} MB", code="request_too_large")

    async def _until_hangup(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        async def replay() -> Message:
            return {"type": "http.request", "body": body}

        work = asyncio.ensure_future(self.app(scope, replay, send))
        hangup = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, hangup], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hangup.cancel()
            if work.cancel():
                await asyncio.wait([work])
        if not work.cancelled():
            work.result()


def _offers(headers: Headers, api_key: str, as_password: bool) -> bool:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    keys = [credentials.encode(), headers.get("x-api-key", "").encode()]
    if as_password and scheme.lower() == "basic":  # under any user name
        with suppress(ValueError):
            keys.append(base64.b64decode(credentials).partition(b":")[2])
    return any(secrets.compare_digest(key, api_key.encode()) for key in keys)


def _check_json(headers: Headers, body: bytes) -> None:
    if not body:
        return
    # `curl -d` and urllib call any body a form. A web page's form can spell JSON only as text/plain.
    kind = headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind not in ("application/json", "application/x-www-form-urlencoded", ""):
        raise ApiError(415, "send the body as JSON, with Content-Type: application/json")
    try:
        level: list[Any] = [pydantic_core.from_json(body, allow_inf_nan=False)]
    except ValueError as error:
        raise ApiError(400, f"the body is not usable JSON: {error}") from error
    values = 0
    for _ in range(MAX_NESTING + 1):
        containers = [value for value in level if isinstance(value, dict | list)]
        if not containers:
            return
        if (values := values + sum(map(len, containers))) > MAX_VALUES:
            raise ApiError(413, f"the body has more than {MAX_VALUES:,} JSON values", code="request_too_large")
        level = [item for value in containers for item in (value.values() if isinstance(value, dict) else value)]
    raise ApiError(400, f"the body is nested more than {MAX_NESTING} levels deep")
