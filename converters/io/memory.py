"""This module tells how much memory the process may use. psutil knows the machine, but not the limits of a cgroup."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_ROOT = Path("/")
# For each version of cgroups: its controllers, its mount point, the file with the limit, and the figure of
# `memory.stat` that counts what the kernel cannot reclaim.
_CGROUPS = (("", "", "memory.max", "anon"), ("memory", "memory", "memory.limit_in_bytes", "total_rss"))


def total_memory() -> int:
    """Return the machine's memory in bytes, or the limit of a container or a Slurm job if that is less."""
    return min([int(psutil.virtual_memory().total), *(limit for limit, _ in _limits())])


def available_memory() -> int:
    """Return how many more bytes the process can take before the system kills it."""
    return min([int(psutil.virtual_memory().available), *(max(limit - used, 0) for limit, used in _limits())])


def _limits() -> Iterator[tuple[int, int]]:
    """Yield the limit and the use of each cgroup that holds the process. Slurm limits one of the outer groups."""
    try:
        memberships = [line.split(":", 2) for line in (_ROOT / "proc/self/cgroup").read_text().splitlines()]
    except OSError:  # Only Linux has cgroups.
        return
    for controller, mount, limit_file, figure in _CGROUPS:
        own = [PurePosixPath(path.lstrip("/")) for _, names, path in memberships if controller in names.split(",")]
        for group in (each for path in own for each in (path, *path.parents)):
            folder = _ROOT / "sys/fs/cgroup" / mount / group
            with suppress(OSError, ValueError, KeyError):  # A container hides this group, or it has no limit.
                figures = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield int((folder / limit_file).read_text()), int(figures[figure])
