"""The whole server around one worker: the model APIs, and the routes for sessions, rollouts and health."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated

from fastapi import FastAPI, Request
from pydantic import AliasChoices, BaseModel, ConfigDict, Field
from starlette.responses import Response

from agentrl.concurrency import cancel_all, uninterrupted
from agentrl.engines.pool import EnginePool
from agentrl.rollouts.group import Job
from agentrl.rollouts.worker import AgentLoopWorker
from agentrl.sampling import Sampling
from agentrl.server.apis.base import Json
from agentrl.server.apis.chat_completions import ChatMessage
from agentrl.server.dispatcher import Dispatcher, json_response
from agentrl.server.feed import SessionFeed
from agentrl.server.listener import Listener
from agentrl.server.model_routes import build_app
from agentrl.server.rollout_route import NewRollouts, RolloutRoute
from agentrl.server.sessions import Sessions

Reward = Annotated[float, Field(ge=-1e12, le=1e12, strict=True)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class SessionStart(Body):
    group: str | None = Field(None, min_length=1, max_length=256, validation_alias=AliasChoices("group", "group_id"))
    task: Json = Field(default_factory=dict, description="Kept with the episode.")


class TurnReward(Body):
    reward: Reward
    turn: int | str = Field(-1, description="The id of a reply, or its index.")


class Finish(Body):
    reward: Reward | None = Field(None, description="By default, the sum of the turns' rewards.")
    messages: list[ChatMessage] | None = Field(None, description="The final history.")
    error: str | None = Field(
        None, max_length=10_000, description="Why the agent failed. It counts against the policy."
    )
    outage: bool = Field(False, description="The policy was not at fault. The session is then left out.")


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
    """Serves until the block ends. Finished sessions are then in the worker's store, and open ones are dropped."""
    settings = worker.config
    sampling = Sampling(temperature=settings.temperature, top_p=settings.top_p, max_new_tokens=settings.max_new_tokens)
    new_session = partial(worker.new_session, sampling=sampling, max_tokens=settings.max_tokens)
    sessions = Sessions(dispatcher, new_session, worker.episodes, feed)
    await sessions.restore()
    app = build_app(dispatcher, sessions.directory, unrecorded=sessions.unrecorded, api_key=api_key)
    _add_session_routes(app, sessions)
    route = RolloutRoute(sessions=sessions, worker=worker, jobs=jobs)

    @app.post("/rollouts")
    async def rollouts(body: NewRollouts) -> Response:
        return await route.answer(body)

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
        conversation = sessions.create(body.group, body.task) if body else sessions.create(None, {})
        base_url = conversation.base_url(str(request.base_url).rstrip("/"))
        return {"id": conversation.id, "base_url": base_url, "trained": conversation.trained}

    @app.post("/sessions/{session}/reward")
    async def reward(session: str, body: TurnReward) -> Json:
        sessions.reward(session, body.reward, body.turn)
        return {"id": session}

    @app.post("/sessions/{session}/finish")
    async def finish(session: str, body: Finish | None = None) -> Response:
        given = body or Finish.model_validate({})
        messages = None if given.messages is None else await sessions.dispatcher.plain(given.messages)
        return json_response(
            await uninterrupted(sessions.finish(session, given.reward, messages, given.error, given.outage))
        )
