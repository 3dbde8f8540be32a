"""This module measures the memory of a child process."""

import psutil


def memory_of(pid: int) -> int:
    """Return the bytes that a process holds, without the mapped files, such as libraries, that the system can drop."""
    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    return int(memory.rss - getattr(memory, "shared", 0))
