"""This module finds out how much memory this machine has for jobs, and whether it has a GPU."""

import ctypes
import logging
from contextlib import suppress
from pathlib import Path

import psutil

from blockport.converters.io.processes.child import Parent, Supervisor
from blockport.converters.io.processes.fork_server import ForkServer
from blockport.errors import BlockportError, require_torch
from blockport.service.jobs.process.calls import call_in_child


def memory_size() -> int:
    """Return the machine's memory in bytes, or the container's if that has less."""
    sizes = [psutil.virtual_memory().total]
    with suppress(OSError, ValueError):
        sizes.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return int(min(sizes))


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
