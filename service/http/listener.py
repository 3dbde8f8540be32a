"""This module listens on a port, and answers HTTP requests until it is told to stop."""

import asyncio
import errno
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

from blockport.errors import UsageError
from blockport.service.http.connections import connection_protocol
from blockport.service.http.heartbeat import Heartbeat
from blockport.service.http.traffic import Traffic

_GRACE_SECONDS = 2
_LAST_SECONDS = 10
# A load balancer reuses an idle connection for up to ten minutes, and answers 502 if the server has just closed it.
_KEEP_ALIVE_SECONDS = 620


def listen(host: str, port: int, setting: str) -> socket.socket:
    # asyncio turns Nagle's algorithm off only on sockets that name their protocol.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        listener.listen()
    except OSError as error:
        listener.close()
        port_refused = error.errno in (errno.EADDRINUSE, errno.EACCES)
        advice = f"Choose another with {setting}" if port_refused else "Set --host or BLOCKPORT_HOST to a local address"
        raise UsageError(f"Cannot listen on {host} port {port}: {error.strerror}. {advice}.") from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"


class HttpServer(uvicorn.Server):
    def __init__(
        self, app: FastAPI, stop: threading.Event, on_started: Callable[[], None], on_stopping: Callable[[], None]
    ) -> None:
        super().__init__(
            uvicorn.Config(
                Heartbeat(Traffic(app)),
                log_config=None,
                access_log=False,
                lifespan="off",
                http=connection_protocol(),
                ws="none",
                proxy_headers=False,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            )
        )
        self._stop = stop
        self._on_started = on_started
        self._on_stopping = on_stopping

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the process's own handlers, which drain running jobs and set `stop`."""
        yield

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._stop.is_set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_started()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._on_stopping()
        # uvicorn would wait for every transfer and event stream, or cancel their handlers with a traceback each.
        # A dropped connection is something that the handlers already deal with.
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._drop_connections)
        # Joining a large upload goes on without its connection. Its parts are kept for the client to try again.
        self.config.timeout_graceful_shutdown = _LAST_SECONDS
        await super().shutdown(sockets)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
