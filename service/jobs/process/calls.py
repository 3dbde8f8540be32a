"""Each job's heavy work gets a child process of its own."""

import signal
from collections.abc import Callable
from contextlib import closing
from typing import TypeVar

from blockport.converters.io.processes.child import Child, ChildDiedError, Parent, Supervisor
from blockport.converters.io.processes.fork_server import ForkServer
from blockport.service.infra.errors import WorkerLostError

T = TypeVar("T")


def call_in_child(fork_server: ForkServer, function: Callable[[Parent], T], supervisor: Supervisor) -> T:
    """Return or raise what `function` does in a new process. The function and its result must pickle."""
    try:
        with closing(Child(fork_server)) as child:
            return child.call(function, supervisor)
    except ChildDiedError as error:
        raise WorkerLostError(_describe_death(error.status)) from None


def _describe_death(status: int | None) -> str:
    if status is None:
        return "The job's process died as it started. Look in the worker's log for the cause."
    if status == -signal.SIGKILL:
        return "The job's process was killed. Check whether the machine ran out of memory, which is the usual cause."
    how = f"signal {-status}" if status < 0 else f"exit status {status}"
    return f"The job's process ended with {how}. Look in the worker's log for the cause."
