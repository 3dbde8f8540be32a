"""The bytes of a remote file lie elsewhere, such as in a bucket or on a Hub, and are fetched by range."""

import io
import os
from typing import Any, Protocol


class Remote(Protocol):
    """A remote file never changes, and can be hashed and pickled."""

    @property
    def size(self) -> int: ...

    def read(self, offset: int, into: memoryview) -> None:
        """Fill `into`, which does not reach past the end."""


class RemoteStream(io.RawIOBase):
    """This presents a remote file to code that expects a seekable stream."""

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
