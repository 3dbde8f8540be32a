"""This module tells the pool of processes whose request it is working on, and whether they still want the answer."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

import anyio
from fastapi import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from blockport.service.infra.pool import requester

_STOPPED_SECONDS = 60
"""An event loop that has been silent for this long has stopped, and the work must not keep the process alive."""


def token_of(scope: Scope) -> str | None:
    """Return the id of the token that a request has been admitted with, if it has one."""
    return getattr(scope.get("state", {}).get("caller"), "token_id", None)


def tracking_requesters(app: ASGIApp) -> ASGIApp:
    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        client = _Client(scope, receive)
        previous = requester.set(client)
        try:
            await app(scope, client.receive, send)
        finally:
            requester.reset(previous)

    return answer


class _Client:
    """The event loop makes this object and calls `receive`. A handler's thread calls the rest."""

    def __init__(self, scope: Scope, receive: Receive) -> None:
        self._scope, self._receive = scope, receive
        self._loop = asyncio.get_running_loop()
        self._threads = anyio.to_thread.current_default_thread_limiter()
        self._body_is_read = scope.get("method") in ("GET", "HEAD")

    async def receive(self) -> Message:
        message = await self._receive()
        self._body_is_read = not message.get("more_body")
        return message

    @property
    def token_id(self) -> str | None:
        return token_of(self._scope)

    def has_left(self) -> bool:
        # Asking takes the next message, which must not be a part of the body.
        if not self._body_is_read:
            return False
        asking = asyncio.run_coroutine_threadsafe(Request(self._scope, self._receive).is_disconnected(), self._loop)
        return asking.result(timeout=_STOPPED_SECONDS)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._loop.call_soon_threadsafe(self._add_threads, 1)
        try:
            yield
        finally:
            self._loop.call_soon_threadsafe(self._add_threads, -1)

    def _add_threads(self, count: int) -> None:
        self._threads.total_tokens += count
