"""Deleting a model begins with a write to the database, so some space is set aside for when the disk is full."""

import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_MOST_BYTES = 16 * 2**20
_BLOCKS = 16


class Reserve:
    """The reserve is a file without a name. No backup copies it, and a restart on a full disk has its space."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._size = min(_MOST_BYTES, shutil.disk_usage(folder).total // 8)
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115 - `close` closes it
        self._lock = threading.Lock()
        self._borrowers = 0

    def disk_is_full(self) -> bool:
        return shutil.disk_usage(self._folder).free < self._size

    def fill(self) -> None:
        """Take as much of the reserve as fits, but leave the database a quarter of its size to go on with."""
        with self._lock, suppress(OSError):
            spare = shutil.disk_usage(self._folder).free - self._size // 4
            missing = 0 if self._borrowers else min(self._size - self._file.tell(), spare)
            if missing >= _BLOCKS:
                block = os.urandom(missing // _BLOCKS)  # A file system that compresses would store zeros in no space.
                self._file.writelines([block] * _BLOCKS)

    @contextmanager
    def lent(self) -> Iterator[None]:
        with self._lock:
            self._borrowers += 1
            if self.disk_is_full():
                self._file.truncate(self._file.seek(0))
        try:
            yield
        finally:
            with self._lock:
                self._borrowers -= 1
            self.fill()

    def close(self) -> None:
        self._file.close()
