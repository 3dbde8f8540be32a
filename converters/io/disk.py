"""These calls start disk transfers early and make files durable. A hint that the system lacks is skipped."""

import errno
import fcntl
import os
from contextlib import suppress
from pathlib import Path
from typing import IO

_WORTH_STARTING = 1 << 17
_WRITEBACK_SIZE = 16 << 20


def start_reading(descriptor: int, offset: int, length: int) -> None:
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_WILLNEED)


def start_write_back(descriptor: int, offset: int, length: int) -> None:
    """Have the disk begin on a range, so that the closing sync has little left to wait for."""
    # On dirty pages this advice starts the write-back, without waiting for it and without dropping them.
    if hasattr(os, "posix_fadvise") and length >= _WORTH_STARTING:
        with suppress(OSError):
            os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_DONTNEED)


def is_in_memory(descriptor: int) -> bool:
    """Tell whether a file lies on tmpfs, which is where Linux knows of seals."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_GET_SEALS)
    except (AttributeError, OSError):
        return False
    return True


class EagerWriter:
    """This writer starts the write-back to disk as it goes, so that the final sync is short."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._submitted = self._position = file.tell()

    def write(self, block: bytes) -> None:
        self._position += self._file.write(block)
        if (waiting := self._position - self._submitted) >= _WRITEBACK_SIZE:
            start_write_back(self._file.fileno(), self._submitted, waiting)
            self._submitted = self._position


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        # On macOS, fsync stops at the drive's own cache. Network volumes there do not know the call.
        if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
            with suppress(OSError):
                fcntl.fcntl(descriptor, full_sync)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Not every file system can sync a folder.
            raise
    finally:
        os.close(descriptor)
