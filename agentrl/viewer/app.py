"""The viewer's routes, behind the server's guard."""

import asyncio
import os
import sys
import time
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from agentrl.concurrency import uninterrupted
from agentrl.errors import AgentRLError, ConfigError
from agentrl.render.markup import stylesheet
from agentrl.server.errors import ApiError
from agentrl.server.guard import Guard
from agentrl.server.limits import Limits
from agentrl.server.listener import Listener
from agentrl.terminal import printable
from agentrl.viewer.pages import Page
from agentrl.viewer.runs import RunFinder

PORT = 8700
STARTING_SECONDS = 20
"""How long a folder that is not there is waited for. A run that has just been started needs a while to make it."""
PAGES = {
    f"/{page.__name__}": page
    for page in (Page.curves, Page.points, Page.episodes, Page.tasks, Page.episode, Page.group)
}
SCRIPTS = ("controls.js", "charts.js", "live.js")
HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache, private",
}


def build_app(finder: RunFinder, api_key: str | None = None) -> ASGIApp:
    """The viewer as an ASGI app. No part of a request ever names a file."""
    own = files("agentrl.viewer")
    assets = {
        "/viewer.css": (stylesheet() + (own / "viewer.css").read_text(encoding="utf-8"), "text/css"),
        "/viewer.js": ("".join((own / name).read_text(encoding="utf-8") for name in SCRIPTS), "text/javascript"),
        "/health": ('{"status": "ok"}', "application/json"),  # the guard asks no key here, so it must tell nothing
    }

    async def answer(request: Request) -> Response:
        path = request.scope["path"]
        if request.method not in ("GET", "HEAD"):
            raise ApiError(405, "the viewer only reads")
        if path in assets:
            return Response(assets[path][0], headers=HEADERS, media_type=assets[path][1])
        runs = finder.find()
        try:
            if path == "/":  # only training has curves
                trained = any("train" in run.folder.identity.get("command", "train") for run in runs.values())
                return Response(None, 307, HEADERS | {"location": "curves" if trained else "episodes"})
            if path not in PAGES:
                raise ApiError(404, f"there is no page {path!r:.80}")
            page = Page(runs, request.query_params)
            body = await PAGES[path](page)
            return Response(body, page.status, HEADERS, "application/json" if path == "/points" else "text/html")
        except (AgentRLError, OSError) as error:
            status = 400 if isinstance(error, ConfigError) else 500
            if isinstance(error, ApiError):
                status = error.status
            return Response(Page(runs, QueryParams()).problem(str(error)), status, HEADERS, "text/html")

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        await (await answer(Request(scope)))(scope, receive, send)

    return Guard(app, Limits(max_body_mb=0.01), api_key, _refuse, for_browsers=True)


def _refuse(error: ApiError, scope: Scope) -> Response:
    extra = {401: {"www-authenticate": 'Basic realm="agentrl", charset="UTF-8"'}, 405: {"allow": "GET, HEAD"}}
    return Response(str(error), error.status, HEADERS | extra.get(error.status, {}), "text/plain")


async def _wait_for(folders: Sequence[Path]) -> None:
    deadline = time.monotonic() + STARTING_SECONDS
    for folder in folders:
        if not folder.exists():
            notice = f"{folder} does not exist. Waiting {STARTING_SECONDS} s, in case a run is about to make it"
            print(printable(notice), file=sys.stderr, flush=True)
        while not folder.exists() and time.monotonic() < deadline:
            await asyncio.sleep(0.1)


async def view(
    folders: Sequence[Path], *, host: str = "127.0.0.1", port: int | None = None, tokenizer: Path | None = None
) -> None:
    """Serves until it is cancelled."""
    await _wait_for(folders)
    finder = RunFinder(folders, tokenizer)
    runs = finder.find()
    api_key = os.environ.get("AGENTRL_API_KEY")
    try:
        listener = Listener.bind_guarded(host, PORT if port is None else port, api_key)
    except ConfigError:
        if port is not None:
            raise
        listener = Listener.bind_guarded(host, 0, api_key)
    try:
        listener.start(build_app(finder, api_key))
        hint = "; the password is AGENTRL_API_KEY" if api_key else ""
        print(printable(f"viewing {', '.join(runs)} at {listener.url} (Ctrl-C stops{hint})"), flush=True)
        next(iter(runs.values())).stored.refresh()
        await asyncio.Event().wait()
    finally:
        await uninterrupted(listener.aclose())
