"""A job's work gets a `Run`, through which it reaches the zoo, reports progress and starts its child process."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from sqlalchemy.orm import Session

from blockport.converters.io.processes.child import Parent, Supervisor
from blockport.converters.io.processes.fork_server import ForkServer
from blockport.errors import UnavailableError
from blockport.service.infra.errors import LimitError
from blockport.service.infra.memory import memory_of
from blockport.service.infra.settings import Settings
from blockport.service.jobs.engine.claim import Claim
from blockport.service.jobs.engine.schemas import PARENT_QUEUE, JobState, Progress, Result
from blockport.service.jobs.engine.store import JobStore
from blockport.service.jobs.process.calls import call_in_child
from blockport.service.storage.workspace import Workspace
from blockport.service.zoo.catalogue import Zoo

T = TypeVar("T")

_RETRY_SECONDS = (0.5, 1, 2, 4, 8, 15, 30)


class WorkerStoppingError(Exception):
    """The job is to go back in the queue, through no fault of its own."""


@dataclass(frozen=True)
class WorkerContext:
    """All the jobs of a process share these resources."""

    zoo: Zoo
    settings: Settings
    store: JobStore
    fork_server: ForkServer
    torch_fork_server: ForkServer
    max_memory: int
    draining: threading.Event = field(default_factory=threading.Event)
    """Once this event is set, no job may start."""
    stopping: threading.Event = field(default_factory=threading.Event)
    """Once this event is set, running jobs must stop."""

    def retry_write(self, write: Callable[[], T]) -> T:
        """Retry a write for about a minute while the database is away, so that finished work is not lost."""
        for seconds in _RETRY_SECONDS:
            try:
                return write()
            except UnavailableError:
                if self.stopping.wait(seconds):
                    raise
        return write()


@dataclass(frozen=True)
class Run:
    """A run is one start of a job on one worker."""

    claim: Claim
    workspace: Workspace
    context: WorkerContext
    _started: float = field(default_factory=time.monotonic)

    @property
    def job(self) -> JobState:
        return self.claim.job

    @property
    def zoo(self) -> Zoo:
        return self.context.zoo

    @property
    def settings(self) -> Settings:
        return self.context.settings

    def in_child(
        self, function: Callable[[Parent], T], answer: Callable[..., object] = lambda *_: None, *, torch: bool = False
    ) -> T:
        """Do heavy work in a process that a cancellation kills. `function` and its result must pickle."""
        # A GPU job imports torch itself, since an import that touches CUDA would spoil it for every fork.
        fork_server = self.context.torch_fork_server if torch and self.job.queue == "cpu" else self.context.fork_server
        supervisor = Supervisor(self._check_child, self.report, answer)
        return call_in_child(fork_server, partial(self.workspace.visit, function), supervisor)

    def report(self, stage: str, done: int, total: int) -> None:
        with suppress(UnavailableError):
            self.claim.report(Progress(stage=stage, done=done, total=total))

    def check(self, after: float = 0) -> None:
        """Wait for `after` seconds, and raise an exception if the job must stop."""
        # A parent job only waits for its children, and another worker can do that just as well.
        stop = self.context.draining if self.job.queue == PARENT_QUEUE else self.context.stopping
        if stop.wait(after):
            raise WorkerStoppingError
        with suppress(UnavailableError):  # The job may go on, since it cannot publish without the database.
            self.claim.check()

    def _check_child(self, pid: int) -> None:
        self.check()
        seconds, most = self.settings.max_job_seconds, self.context.max_memory
        if time.monotonic() - self._started > seconds:
            raise LimitError(
                f"The job was stopped after {seconds:g} seconds. Raise BLOCKPORT_MAX_JOB_SECONDS, and retry it."
            )
        if memory_of(pid) > most:
            raise LimitError(
                f"The job was stopped for using over {most:,} bytes of memory. "
                "Raise BLOCKPORT_MAX_JOB_MEMORY, and retry it."
            )


Publish = Callable[[Session], Result]
"""This function stores what a job has made, in the transaction that ends the job, and returns the job's result."""
