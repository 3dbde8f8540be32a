"""Connections never take all of the process's file descriptors, so there is always room for one more client."""

import asyncio
import resource
from collections import Counter
from contextlib import suppress

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from blockport.service.http.requesters import token_of

_WANTED_DESCRIPTORS = 65536
_SHARE_FOR_CONNECTIONS = 0.65
"""The other descriptors are for the database, stored files and child processes."""


def connection_protocol() -> type[asyncio.Protocol]:
    """Raise the limit on open files as far as the system allows, and return the class for one server's connections."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _WANTED_DESCRIPTORS)
    with suppress(ValueError):  # macOS allows less than its hard limit says.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = int(_SHARE_FOR_CONNECTIONS * min(soft, wanted))
    # Each connection moves to the end when it has been answered.
    by_age: dict[HttpToolsProtocol, None] = {}

    class Connection(HttpToolsProtocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            if len(by_age) >= most:
                dropped = _least_needed(by_age)
                del by_age[dropped]
                dropped.transport.abort()
            by_age[self] = None

        def on_response_complete(self) -> None:
            super().on_response_complete()
            if self in by_age:
                by_age[self] = by_age.pop(self)

        def connection_lost(self, exc: Exception | None) -> None:
            by_age.pop(self, None)
            super().connection_lost(exc)

    return Connection


def _least_needed(connections: dict[HttpToolsProtocol, None]) -> HttpToolsProtocol:
    """Choose the one that has been idle for longest, or else the newest of the token that has the most."""
    for each in connections:
        if each.cycle is None or (each.cycle.response_complete and not each.transport.get_write_buffer_size()):
            return each
    tokens = {each: token_of(each.cycle.scope) for each in connections}
    ((busiest, _),) = Counter(tokens.values()).most_common(1)
    return next(each for each in reversed(tokens) if tokens[each] == busiest)
