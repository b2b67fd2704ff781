"""The whole server around one worker: the model APIs, and the routes for sessions, rollouts and health."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request
from starlette.responses import Response

from agentrl.concurrency import cancel_all, uninterrupted
from agentrl.engines.pool import EnginePool
from agentrl.rollouts.group import Job
from agentrl.rollouts.worker import AgentLoopWorker
from agentrl.server.apis.base import Json
from agentrl.server.apis.chat_completions import with_function_calls
from agentrl.server.dispatcher import Dispatcher
from agentrl.server.feed import SessionFeed
from agentrl.server.http_responses import json_response
from agentrl.server.listener import Listener
from agentrl.server.model_routes import build_app
from agentrl.server.rollout_route import RolloutRoute
from agentrl.server.sessions import Finish, Sessions, SessionStart, TurnReward


@asynccontextmanager
async def run_standalone(
    listener: Listener,
    dispatcher: Dispatcher,
    worker: AgentLoopWorker,
    *,
    jobs: Mapping[str, Job],
    feed: SessionFeed | None = None,
    api_key: str | None = None,
    engines: EnginePool | None = None,
) -> AsyncIterator[Sessions]:
    """Serves until the block ends. All sessions are then in the worker's store, the open ones as journals."""
    sessions = Sessions(dispatcher, worker, feed)
    await sessions.restore()
    app = build_app(dispatcher, sessions.directory, unrecorded=sessions.unrecorded, api_key=api_key)
    _add_session_routes(app, sessions)
    app.post("/rollouts", name="rollouts")(RolloutRoute(sessions=sessions, worker=worker, jobs=jobs).answer)

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok", "training": sessions.training, "step": engines.version if engines else 0}

    async def stop() -> None:
        await cancel_all([tidying])
        sessions.close()
        await listener.aclose()
        await sessions.tidy()

    listener.start(app)
    tidying = asyncio.create_task(sessions.keep_tidy())
    try:
        yield sessions
    finally:
        await uninterrupted(stop())


def _add_session_routes(app: FastAPI, sessions: Sessions) -> None:
    @app.post("/sessions")
    async def create(request: Request, body: SessionStart | None = None) -> Json:
        conversation = await sessions.create(body or SessionStart())
        base_url = conversation.base_url(str(request.base_url).rstrip("/"))
        return {"id": conversation.id, "base_url": base_url, "trained": conversation.trained}

    @app.post("/sessions/{session}/reward")
    async def reward(session: str, body: TurnReward) -> Json:
        await sessions.reward(session, body.reward, body.turn)
        return {"id": session}

    @app.post("/sessions/{session}/finish")
    async def finish(session: str, body: Finish | None = None) -> Response:
        body = body or Finish()
        messages = (
            None if body.messages is None else await sessions.dispatcher.plain(with_function_calls(body.messages))
        )
        episode = await uninterrupted(sessions.finish(session, body, messages))
        return json_response(episode.exported())
