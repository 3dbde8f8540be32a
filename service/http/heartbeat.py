"""A proxy gives up on a silent request, so a slow answer can be preceded by spaces, which JSON ignores."""

import asyncio
import re
from contextlib import suppress

from starlette.datastructures import QueryParams
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_SECONDS = 15
# A Hub client makes this URL itself, so it cannot ask.
_HUB_COMMIT = re.compile(r"/api/models/[^/]+/[^/]+/commit/")
# The second header keeps nginx from holding the spaces back.
_HEADERS = [(b"content-type", b"application/json"), (b"x-accel-buffering", b"no")]


class Heartbeat:
    """This middleware serves a POST that has `heartbeat=true` in its query, and a Hub client's commit.

    If the answer is slow to begin, the status 200 goes out, and then a space at intervals. An error that comes after
    that is sent as the body, and the connection is then cut, so that no client can take it for a success.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not _wants_heartbeat(scope):
            await self._app(scope, receive, send)
            return
        ready = asyncio.Event()
        begun = failed = False

        async def beat() -> None:
            nonlocal begun
            while True:
                with suppress(TimeoutError):
                    await asyncio.wait_for(ready.wait(), _SECONDS)
                    return
                if not begun:
                    begun = True
                    await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
                await send({"type": "http.response.body", "body": b" ", "more_body": True})

        async def send_after_beats(message: Message) -> None:
            nonlocal failed
            ready.set()
            await beating
            if not begun:
                await send(message)
            elif message["type"] == "http.response.start":
                failed = message["status"] >= 400
            else:
                await send({**message, "more_body": True} if failed else message)

        beating = asyncio.create_task(beat())
        try:
            await self._app(scope, receive, send_after_beats)
        finally:
            beating.cancel()


def _wants_heartbeat(scope: Scope) -> bool:
    if scope["method"] != "POST":
        return False
    return QueryParams(scope["query_string"]).get("heartbeat") == "true" or bool(_HUB_COMMIT.match(scope["path"]))
