"""Each token gets a share of the server's threads, and no work is done for a client that has left."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import anyio
from fastapi import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from blockport.service.infra.errors import ClientLeftError
from blockport.service.infra.pool import requester

THREADS_PER_TOKEN = 10
"""The server has 40."""
_STOPPED_SECONDS = 60
"""An event loop that has been silent for this long has stopped, and the work must not keep the process alive."""

_Shares = defaultdict[str | None, asyncio.Semaphore]


def token_of(scope: Mapping[str, Any]) -> str | None:
    """Return the id of the token that a request has been admitted with, if it has one."""
    return getattr(scope.get("state", {}).get("caller"), "token_id", None)


def tracking_requesters(app: ASGIApp) -> ASGIApp:
    shares = _Shares(lambda: asyncio.Semaphore(THREADS_PER_TOKEN))

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        client = scope["requester"] = _Client(scope, receive, send, shares)
        previous = requester.set(client)
        try:
            await app(scope, client.receive, client.send)
        finally:
            client.end_turn()
            requester.reset(previous)

    return answer


async def take_turn(request: Request) -> None:
    """Wait until the token has a thread to spare. A public route, such as a probe, waits for nobody."""
    if hasattr(request.state, "caller"):
        await request.scope["requester"].take_turn()


def end_turn() -> None:
    """Let the token's next request begin, since this one will use none of the shared threads for a while."""
    if isinstance(client := requester.get(), _Client):
        client.end_turn()


class _Client:
    """A turn lasts until the answer begins, or until the handler waits for its body or for the pool of processes."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, shares: _Shares) -> None:
        self._scope, self._receive, self._send, self._shares = scope, receive, send, shares
        self._loop = asyncio.get_running_loop()
        self._threads = anyio.to_thread.current_default_thread_limiter()
        self._turn: asyncio.Semaphore | None = None
        self._body_is_read = scope.get("method") in ("GET", "HEAD")

    async def take_turn(self) -> None:
        share = self._shares[self.token_id]
        had_to_wait = share.locked()
        await share.acquire()
        self._turn = share
        if had_to_wait and await self._is_disconnected():
            raise ClientLeftError

    def end_turn(self) -> None:
        if self._turn is not None:
            self._turn.release()
            self._turn = None

    async def receive(self) -> Message:
        self.end_turn()
        message = await self._receive()
        self._body_is_read = not message.get("more_body")
        return message

    async def send(self, message: Message) -> None:
        self.end_turn()
        await self._send(message)

    async def _is_disconnected(self) -> bool:
        # Asking takes the next message, which must not be a part of the body.
        return self._body_is_read and await Request(self._scope, self._receive).is_disconnected()

    @property
    def token_id(self) -> str | None:
        return token_of(self._scope)

    def has_left(self) -> bool:
        return asyncio.run_coroutine_threadsafe(self._is_disconnected(), self._loop).result(_STOPPED_SECONDS)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._loop.call_soon_threadsafe(self.end_turn)
        self._loop.call_soon_threadsafe(self._add_threads, 1)
        try:
            yield
        finally:
            self._loop.call_soon_threadsafe(self._add_threads, -1)

    def _add_threads(self, count: int) -> None:
        self._threads.total_tokens += count
