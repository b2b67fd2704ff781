"""An answer's body over HTTP: whole, or in pieces."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send


def json_response(value: Any) -> Response:
    return Response(json.dumps(value), media_type="application/json")


class Stream(Response):
    """Unlike Starlette's, it sends no status before its first piece, and it closes its generator when cancelled."""

    def __init__(self, pieces: AsyncGenerator[str, None], media_type: str) -> None:
        self.pieces = pieces
        self.media_type = media_type
        self.background = None
        self.init_headers({"cache-control": "no-cache"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self.pieces):
            piece: str | None = await anext(self.pieces, "")
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            while piece is not None:
                await send({"type": "http.response.body", "body": piece.encode(), "more_body": True})
                piece = await anext(self.pieces, None)
        await send({"type": "http.response.body"})
