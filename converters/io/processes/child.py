"""Calling a function in a process of its own, which can be killed and which dies with its parent."""

import logging
import signal
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

import psutil

from blockport.converters.core.options import Progress
from blockport.converters.io.processes.fork_server import ForkServer
from blockport.errors import BlockportError
from blockport.service.infra.errors import WorkerLostError

T = TypeVar("T")

_POLL_SECONDS = 0.2
_PROGRESS_SECONDS = 0.5


class Parent(logging.Handler):
    """What a child can say. Any of its threads may. Its log goes this way too, to get the job's id and the format."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection
        self._lock = threading.Lock()
        self._stage = ""
        self._sent_at = 0.0

    def report(self, stage: str, done: int, total: int) -> None:
        """Passes on the start of each stage, and little after, since each message is a database write."""
        with self._lock:
            if stage != self._stage or time.monotonic() - self._sent_at >= _PROGRESS_SECONDS:
                self._stage, self._sent_at = stage, time.monotonic()
                self._connection.send(("progress", (stage, done, total)))

    def emit(self, record: logging.LogRecord) -> None:
        with self._lock:
            self._connection.send(("logged", (record.levelno, "%s", self.format(record))))

    def ask(self, *question: object) -> Any:
        """Waits for the supervisor's `answer`."""
        with self._lock:
            self._connection.send(("asked", question))
            return self._connection.recv()


@dataclass(frozen=True)
class Supervisor:
    """Any of these ends the child by raising."""

    check: Callable[[int], None] = lambda _: None
    """Called often, with the bytes of memory that the child holds."""
    report: Progress = lambda *_: None
    answer: Callable[..., object] = lambda *_: None


def call_in_child(fork_server: ForkServer, function: Callable[[Parent], T], supervisor: Supervisor) -> T:
    """Return or raise what `function` does. It and its result must pickle."""
    ours, theirs = Pipe()
    with ours:
        with theirs:
            try:
                pid = fork_server.fork(theirs)
            except ConnectionError:
                raise WorkerLostError(
                    "The job's process died as it started. Look in the worker's log for the cause."
                ) from None
        try:
            ours.send(partial(_call, function))
            kind, value = _supervise(ours, pid, supervisor)
        except (EOFError, ConnectionError):
            kind = "died"
        finally:
            status = fork_server.end(pid)
    if kind == "died":
        raise WorkerLostError(_describe_death(status))
    if kind == "raised":
        raise value
    result: T = value
    return result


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
            supervisor.check(_memory_of(pid))
            checked_at = time.monotonic()


def _memory_of(pid: int) -> int:
    """Without the pages of mapped files, such as torch's libraries, which the system can drop."""
    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    return int(memory.rss - getattr(memory, "shared", 0))


def _describe_death(status: int) -> str:
    if status == -signal.SIGKILL:
        return "The job's process was killed. Check whether the machine ran out of memory, which is the usual cause."
    how = f"signal {-status}" if status < 0 else f"exit status {status}"
    return f"The job's process ended with {how}. Look in the worker's log for the cause."


def _call(function: Callable[[Parent], object], connection: Connection) -> None:
    parent = Parent(connection)
    logging.basicConfig(handlers=[parent], format="%(message)s", force=True)
    logging.captureWarnings(True)
    try:
        outcome = ("returned", function(parent))
    except (BlockportError, OSError) as error:
        outcome = ("raised", error)
    except Exception:
        # As text, because unpickling another library's exception would import that library into the server.
        outcome = ("raised", RuntimeError(traceback.format_exc()))
    connection.send(outcome)
