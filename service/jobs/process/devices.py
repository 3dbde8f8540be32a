"""This module finds out whether this machine has a GPU for jobs."""

import ctypes
import logging

from blockport.converters.io.processes.child import Parent, Supervisor
from blockport.converters.io.processes.fork_server import ForkServer
from blockport.errors import BlockportError, require_torch
from blockport.service.jobs.process.calls import call_in_child


def has_cuda(fork_server: ForkServer) -> bool:
    """Ask a child process, so that the server holds neither torch nor a CUDA context."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:  # Without a driver, start-up is spared the seconds that importing torch takes.
        return False
    try:
        return call_in_child(fork_server, _look_for_cuda, Supervisor())
    except (BlockportError, OSError, RuntimeError) as error:
        logging.getLogger(__name__).warning("There is a CUDA driver, but GPU jobs will not run here: %s", error)
        return False


def _look_for_cuda(_: Parent) -> bool:
    require_torch("A GPU job")
    from blockport.converters.runtime.weights import find_device

    find_device("cuda")
    return True
