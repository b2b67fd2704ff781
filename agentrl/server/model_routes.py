"""The routes of the model APIs: under a session's URL, where calls are recorded, and under plain /v1."""

import time
from collections.abc import Callable
from typing import Any, NoReturn

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Scope

from agentrl.server.apis.anthropic_messages import MessagesRequest, MessagesWriter
from agentrl.server.apis.base import ModelRequest, Writer
from agentrl.server.apis.chat_completions import ChatRequest, ChatWriter
from agentrl.server.apis.responses import ResponsesRequest, ResponsesWriter
from agentrl.server.conversation import Conversation, Directory
from agentrl.server.dispatcher import Dispatcher
from agentrl.server.errors import ApiError
from agentrl.server.guard import Guard, refusal

APIS: dict[str, tuple[type[ModelRequest], type[Writer]]] = {
    "/chat/completions": (ChatRequest, ChatWriter),
    "/responses": (ResponsesRequest, ResponsesWriter),
    "/messages": (MessagesRequest, MessagesWriter),
    "/v1/messages": (MessagesRequest, MessagesWriter),  # Anthropic's client adds its own /v1 to the base URL.
}


def build_app(
    dispatcher: Dispatcher,
    directory: Directory,
    *,
    unrecorded: Callable[[], Conversation] | None = None,
    api_key: str | None = None,
) -> FastAPI:
    """`unrecorded` makes the conversation of one call to plain /v1."""
    app = FastAPI(
        title="agentrl",
        docs_url=None,  # those pages load scripts from elsewhere
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # paths hold session ids
        exception_handlers={RequestValidationError: _invalid, HTTPException: _unroutable},
    )

    def refuse(error: ApiError, scope: Scope) -> Response:
        dispatcher.metrics.errors.labels(error.status).inc()
        return refusal(error, scope)

    app.add_middleware(Guard, limits=dispatcher.limits, api_key=api_key, refuse=refuse)
    started = time.time()

    def add_api(path: str, kind: Any, writer: type[Writer]) -> None:
        @app.post("/sessions/{session}/v1" + path, name=kind.__name__)
        async def recorded(session: str, request: kind) -> Response:
            return await dispatcher.answer(directory.find(session), request, writer)

        if unrecorded:

            @app.post("/v1" + path, name=kind.__name__)
            async def plain(request: kind) -> Response:
                return await dispatcher.answer(unrecorded(), request, writer)

    for path, (kind, writer) in APIS.items():
        add_api(path, kind, writer)

    @app.get("/v1/models")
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

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(dispatcher.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


async def _invalid(request: Request, error: RequestValidationError) -> NoReturn:
    # Of the complaints about a field that has several forms, the deepest is about the form that was meant.
    problem = max(error.errors(), key=lambda each: len(each["loc"]))
    param = ".".join(str(part) for part in problem["loc"][1:] if "[" not in str(part))[:200]
    raise ApiError(400, f"{param or 'the body'}: {problem['msg']:.500}", param=param or None)


async def _unroutable(request: Request, error: HTTPException) -> NoReturn:
    raise ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path:.200}")
