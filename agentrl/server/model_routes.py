"""The routes of the model APIs: under a session's URL, where calls are recorded, and under plain /v1."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NoReturn

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Scope

from agentrl.server.apis.anthropic_messages import CountRequest, MessagesRequest
from agentrl.server.apis.anthropic_writer import MessagesWriter
from agentrl.server.apis.base import ModelRequest
from agentrl.server.apis.chat_completions import ChatRequest
from agentrl.server.apis.chat_completions_writer import ChatWriter
from agentrl.server.apis.responses import ResponsesRequest
from agentrl.server.apis.responses_writer import ResponsesWriter
from agentrl.server.apis.writers import Writer
from agentrl.server.conversation import Conversation
from agentrl.server.directory import Directory
from agentrl.server.dispatcher import Dispatcher
from agentrl.server.errors import ApiError
from agentrl.server.guard import Guard, refusal
from agentrl.server.http_responses import json_response

APIS: dict[str, tuple[type[ModelRequest], type[Writer]]] = {
    "/chat/completions": (ChatRequest, ChatWriter),
    "/responses": (ResponsesRequest, ResponsesWriter),
    "/messages": (MessagesRequest, MessagesWriter),
    "/v1/messages": (MessagesRequest, MessagesWriter),  # Anthropic's client adds its own /v1 to the base URL.
}
COUNTERS: dict[str, tuple[type[ModelRequest], dict[str, str]]] = {
    "/responses/input_tokens": (ResponsesRequest, {"object": "response.input_tokens"}),
    "/messages/count_tokens": (CountRequest, {}),
    "/v1/messages/count_tokens": (CountRequest, {}),
}
"""The routes that count a prompt's tokens, and what else their answers hold."""

Handler = Callable[[Conversation, ModelRequest], Awaitable[Response]]


def build_app(
    dispatcher: Dispatcher,
    directory: Directory,
    *,
    unrecorded: Callable[[], Conversation] | None = None,
    api_key: str | None = None,
) -> FastAPI:
    """`unrecorded` makes the conversation of one call to plain /v1. Without it, only sessions' URLs are served."""
    app = FastAPI(
        title="agentrl",
        docs_url=None,  # those pages load scripts from elsewhere
        redoc_url=None,
        openapi_url="/openapi.json" if unrecorded else None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # paths hold session ids
        exception_handlers={RequestValidationError: _invalid, HTTPException: _unroutable},
    )

    def refuse(error: ApiError, scope: Scope) -> Response:
        dispatcher.metrics.errors.labels(error.status).inc()
        return refusal(error, scope)

    app.add_middleware(Guard, limits=dispatcher.limits, api_key=api_key, refuse=refuse)
    started = time.time()

    def add_route(path: str, kind: Any, handle: Handler) -> None:
        @app.post("/sessions/{session}/v1" + path, name=kind.__name__)
        async def recorded(session: str, request: kind) -> Response:
            return await handle(directory.find(session), request)

        if unrecorded:

            @app.post("/v1" + path, name=kind.__name__)
            async def plain(request: kind) -> Response:
                return await handle(unrecorded(), request)

    async def count(fields: dict[str, str], conversation: Conversation, request: ModelRequest) -> Response:
        return json_response({**fields, "input_tokens": await dispatcher.count_tokens(conversation, request)})

    for path, (kind, writer) in APIS.items():
        add_route(path, kind, partial(dispatcher.answer, writer_class=writer))
    for path, (kind, fields) in COUNTERS.items():
        add_route(path, kind, partial(count, fields))

    @app.get("/sessions/{session}/v1/responses", include_in_schema=False)
    async def websocket() -> None:
        """Codex tries a WebSocket first. On this status it goes straight on to plain HTTP."""
        raise ApiError(426, "this server takes no WebSockets: POST the request")

    async def models() -> dict[str, Any]:
        """With the fields of both OpenAI's list and Anthropic's."""
        name = dispatcher.model
        made = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(started))
        entry = {"id": name, "object": "model", "created": int(started), "owned_by": "agentrl"}
        entry |= {"type": "model", "display_name": name, "created_at": made, "lifecycle": "active"}
        return {"object": "list", "data": [entry], "has_more": False, "first_id": name, "last_id": name}

    @app.get("/sessions/{session}/v1/models")
    @app.get("/sessions/{session}/v1/v1/models")
    async def session_models(session: str) -> dict[str, Any]:
        directory.find(session)
        return await models()

    async def metrics() -> Response:
        return Response(generate_latest(dispatcher.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    if unrecorded:
        app.get("/v1/models")(models)
        app.get("/v1/responses", include_in_schema=False)(websocket)
        app.get("/metrics")(metrics)
    return app


async def _invalid(request: Request, error: RequestValidationError) -> NoReturn:
    # Of the complaints about a field that has several forms, the deepest is about the form that was meant.
    problem = max(error.errors(), key=lambda each: len(each["loc"]))
    param = ".".join(str(part) for part in problem["loc"][1:] if "[" not in str(part))[:200]
    raise ApiError(400, f"{param or 'the body'}: {problem['msg']:.500}", param=param or None)


async def _unroutable(request: Request, error: HTTPException) -> NoReturn:
    raise ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path:.200}")
