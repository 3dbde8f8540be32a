"""This module calls a function in a child process, and carries the messages between that child and its parent."""

import logging
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from blockport.converters.io.processes.fork_server import ForkServer
from blockport.errors import BlockportError

T = TypeVar("T")

_POLL_SECONDS = 0.2


class ChildDiedError(Exception):
    def __init__(self, status: int | None) -> None:
        """The status is negative for a signal, and None if the child died as it started."""
        self.status = status


class Parent(logging.Handler):
    """Any thread of a child talks to the parent through this object, which also forwards the child's log."""

    def __init__(self, connection: Connection, progress_seconds: float) -> None:
        super().__init__()
        self._progress_seconds = progress_seconds
        self._connection = connection
        self._lock = threading.Lock()
        self._stage = ""
        self._sent_at = 0.0

    def report(self, stage: str, done: int, total: int) -> None:
        """Pass on the start of each stage, and after that one report in each interval, since reports may be costly."""
        with self._lock:
            if stage != self._stage or time.monotonic() - self._sent_at >= self._progress_seconds:
                self._stage, self._sent_at = stage, time.monotonic()
                self._connection.send(("progress", (stage, done, total)))

    def emit(self, record: logging.LogRecord) -> None:
        with self._lock:
            self._connection.send(("logged", (record.levelno, "%s", self.format(record))))

    def ask(self, *question: object) -> Any:
        """Pass the arguments to the supervisor's `answer`, and return its result."""
        with self._lock:
            self._connection.send(("asked", question))
            return self._connection.recv()


@dataclass(frozen=True)
class Supervisor:
    """The parent calls these functions while a child works. Any of them stops the child by raising."""

    check: Callable[[int], None] = lambda _: None
    """This function is called several times a second with the child's process id."""
    report: Callable[[str, int, int], None] = lambda *_: None
    answer: Callable[..., object] = lambda *_: None


class Child:
    """A child process runs one function at a time. It is forked at the first call, and again after it has died."""

    def __init__(self, fork_server: ForkServer, progress_seconds: float = 0.5) -> None:
        self._fork_server = fork_server
        self._progress_seconds = progress_seconds
        self._process: tuple[int, Connection] | None = None

    def call(self, function: Callable[[Parent], T], supervisor: Supervisor) -> T:
        """Return or raise what `function` does. The function and its result must pickle."""
        pid, connection = self._process = self._process or self._fork()
        try:
            connection.send(partial(_call, function, self._progress_seconds))
            kind, value = _supervise(connection, pid, supervisor)
        except (EOFError, ConnectionError):
            raise ChildDiedError(self.close()) from None
        except BaseException:
            self.close()
            raise
        if kind == "raised":
            raise value
        result: T = value
        return result

    def close(self) -> int | None:
        """Stop the process if there is one, and return its exit code."""
        if self._process is None:
            return None
        (pid, connection), self._process = self._process, None
        connection.close()
        return self._fork_server.end(pid)

    def _fork(self) -> tuple[int, Connection]:
        ours, theirs = Pipe()
        with theirs:
            try:
                return self._fork_server.fork(theirs), ours
            except ConnectionError:
                ours.close()
                raise ChildDiedError(None) from None


def _supervise(connection: Connection, pid: int, supervisor: Supervisor) -> tuple[str, Any]:
    checked_at = time.monotonic()
    while True:
        kind, value = connection.recv() if connection.poll(_POLL_SECONDS) else ("silent", ())
        if kind in ("returned", "raised"):
            return kind, value
        if kind == "asked":
            connection.send(supervisor.answer(*value))
        elif kind == "progress":
            supervisor.report(*value)
        elif kind == "logged":
            logging.getLogger(__name__).log(*value)
        if time.monotonic() - checked_at >= _POLL_SECONDS:
            supervisor.check(pid)
            checked_at = time.monotonic()


def _call(function: Callable[[Parent], object], progress_seconds: float, connection: Connection) -> None:
    parent = Parent(connection, progress_seconds)
    logging.basicConfig(handlers=[parent], format="%(message)s", force=True)
    logging.captureWarnings(True)
    try:
        outcome = ("returned", function(parent))
    except (BlockportError, OSError) as error:
        outcome = ("raised", error)
    except Exception:
        # The error travels as text, because unpickling it could import another library into the parent.
        outcome = ("raised", RuntimeError(traceback.format_exc()))
    connection.send(outcome)
