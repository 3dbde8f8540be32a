"""Files whose bytes lie elsewhere, such as in a bucket, and are fetched by range.

The readers take folders, so a remote file has a stand-in there. It is empty: code that opens it by its path, and not
through `SourceFile`, fails instead of reading zeros.
"""

import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol


class Remote(Protocol):
    """Its content never changes."""

    @property
    def size(self) -> int: ...

    def read(self, offset: int, into: memoryview) -> None:
        """Fill `into`, which does not reach past the end."""


Identity = tuple[int, int]
"""A stand-in's device and inode, which a rename or a link keeps."""

_mounted: dict[Identity, Remote] = {}


def make_stand_in(path: Path) -> Identity:
    path.touch(exist_ok=False)
    status = path.stat()
    return status.st_dev, status.st_ino


def mount(stand_ins: Mapping[Identity, Remote]) -> None:
    """From now on, this process reads these stand-ins as their remote files."""
    _mounted.update(stand_ins)


def unmount(stand_ins: Iterable[Identity]) -> None:
    """Before they are deleted, since the next new file may get the same inode."""
    for identity in stand_ins:
        _mounted.pop(identity, None)


def behind(status: os.stat_result) -> Remote | None:
    return None if status.st_size else _mounted.get((status.st_dev, status.st_ino))


class RemoteStream(io.RawIOBase):
    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._remote.size}[whence]
        self._position = max(origin + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        into = memoryview(buffer).cast("B")[: max(self._remote.size - self._position, 0)]
        if into:
            self._remote.read(self._position, into)
        self._position += len(into)
        return len(into)
