"""A few child processes do what requests need parsed, planned or rendered, so that the server stays free to answer."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from typing import Protocol, TypeVar

from blockport.converters.core.option_names import options_as_fields
from blockport.converters.io.processes.child import Child, ChildDiedError, Parent, Supervisor
from blockport.converters.io.processes.fork_server import ForkServer
from blockport.service.infra.errors import BusyTokenError, ClientLeftError, LimitError, WorkerLostError
from blockport.service.infra.memory import memory_of

T = TypeVar("T")

MAX_CALLS_PER_TOKEN = 100
_POLL_SECONDS = 0.2
_LONG_SECONDS = 2
"""A process that has worked this long is replaced, since Python would keep the memory that it took."""


class Requester(Protocol):
    """The pool knows this much about the request that a call serves."""

    @property
    def token_id(self) -> str | None: ...

    def has_left(self) -> bool: ...

    def waiting(self) -> AbstractContextManager[None]:
        """Within this block, the request's thread does not count against those that serve other requests."""


requester = ContextVar[Requester | None]("requester", default=None)


class Pool:
    """This pool has no processes, and works in the caller's thread. It suits a command, which serves nobody else."""

    def call(self, function: Callable[[], T]) -> T:
        """Return or raise what the function does. It must pickle, as must its result, and be safe to call twice."""
        with options_as_fields():
            return function()


class ProcessPool(Pool):
    """Calls are served in order, but one token gets at most half of the processes at a time.

    The calls that serve no request, such as those of a batch, count as one more token.
    """

    def __init__(self, fork_server: ForkServer, max_memory: int, size: int = max(4, os.cpu_count() or 1)) -> None:
        self._max_memory = max_memory
        self._share = size // 2
        self._idle = [Child(fork_server) for _ in range(size)]
        self._changed = threading.Condition()
        self._waiting: dict[object, str] = {}
        self._running = Counter[str]()

    def call(self, function: Callable[[], T]) -> T:
        asker = requester.get()
        work, supervisor = partial(_work, function), Supervisor(partial(self._check, asker))
        with asker.waiting() if asker else nullcontext(), self._turn(asker) as child:
            with suppress(ChildDiedError):  # It may have been killed while it was idle.
                return child.call(work, supervisor)
            try:
                return child.call(work, supervisor)
            except ChildDiedError:
                raise WorkerLostError(
                    "The process that worked on the request died. Look in the server's log for the cause."
                ) from None

    @contextmanager
    def _turn(self, asker: Requester | None) -> Iterator[Child]:
        token = f"token {asker.token_id}" if asker else "server"
        child, started = self._take(token, asker), time.monotonic()
        try:
            yield child
        finally:
            if time.monotonic() - started > _LONG_SECONDS:
                child.close()
            with self._changed:
                self._running[token] -= 1
                self._idle.append(child)
                self._changed.notify_all()

    def _take(self, token: str, asker: Requester | None) -> Child:
        place = object()

        def is_next() -> bool:
            ready = (each for each, owner in self._waiting.items() if self._running[owner] < self._share)
            return bool(self._idle) and next(ready, None) is place

        with self._changed:
            if asker and self._running[token] + list(self._waiting.values()).count(token) >= MAX_CALLS_PER_TOKEN:
                raise BusyTokenError(
                    f"The server is already working on {MAX_CALLS_PER_TOKEN} heavy requests with this token. "
                    "Wait for their answers, and send this one again."
                )
            self._waiting[place] = token
        try:
            while True:
                with self._changed:
                    if self._changed.wait_for(is_next, _POLL_SECONDS):
                        self._running[token] += 1
                        return self._idle.pop()
                _require_present(asker)
        finally:
            with self._changed:
                del self._waiting[place]
                self._changed.notify_all()

    def _check(self, asker: Requester | None, pid: int) -> None:
        _require_present(asker)
        if memory_of(pid) > self._max_memory:
            raise LimitError(
                f"The request was stopped for using over {self._max_memory:,} bytes of memory. "
                "Do this work with the command line, or on a server with more memory."
            )


def _require_present(asker: Requester | None) -> None:
    if asker and asker.has_left():
        raise ClientLeftError


def _work(function: Callable[[], T], _: Parent) -> T:
    return Pool().call(function)
