"""Byte ranges of source files."""

import io
import os
import stat
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from blockport.converters.io.remote import Remote, RemoteStream, behind
from blockport.errors import CheckpointError

COPY_AGAIN = "Copy or download it again from where the checkpoint was saved."

_OPEN_FILES = 32
_SHORT_READS = threading.Lock()
"""Each gives up the interpreter's lock, and threads that hand it back and forth that often spend their time waking."""


@dataclass(frozen=True, slots=True)
class SourceFile:
    """A file as it was when its header was read."""

    path: Path
    size: int
    modified: int
    remote: Remote | None = field(default=None, compare=False)

    @classmethod
    def at(cls, path: Path) -> Self:
        try:
            status = path.stat()
        except FileNotFoundError:
            raise CheckpointError(f"{path}: expected this file, but it is missing. {COPY_AGAIN}") from None
        except OSError as error:
            raise unreadable(path, error) from None
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(f"{path}: expected a file, found something else. {COPY_AGAIN}")
        remote = behind(status)
        return cls(path, remote.size if remote else status.st_size, status.st_mtime_ns, remote)

    def open(self) -> io.BufferedReader:
        return io.BufferedReader(RemoteStream(self.remote)) if self.remote else self.path.open("rb")

    def changed(self) -> CheckpointError:
        return CheckpointError(
            f"{self.path} changed while it was being read. Wait for its writer to finish, and try again."
        )

    def require_unchanged(self) -> None:
        if not self.path.exists() or self.at(self.path) != self:
            raise self.changed()


def unreadable(path: Path, error: OSError) -> CheckpointError:
    advice = "Get the right to read it" if isinstance(error, PermissionError) else "Check the path and its disk"
    return CheckpointError(f"{path} cannot be read: {error.strerror or error}. {advice}, and try again.")


@dataclass(frozen=True, slots=True)
class Extent:
    file: SourceFile
    offset: int
    length: int
    tensor: str
    """The name, in the source, of the tensor that these bytes belong to."""


def cut_extents(extents: Iterable[Extent], start: int, length: int) -> Iterator[Extent]:
    """A byte range of the extents laid end to end."""
    for extent in extents:
        if length <= 0:
            return
        if start < extent.length:
            taken = min(extent.length - start, length)
            yield Extent(extent.file, extent.offset + start, taken, extent.tensor)
            length -= taken
        start = max(start - extent.length, 0)


def join_extents(first: Sequence[Extent], second: Sequence[Extent]) -> tuple[Extent, ...]:
    if first and second:
        a, b = first[-1], second[0]
        if (a.file, a.tensor, a.offset + a.length) == (b.file, b.tensor, b.offset):
            return (*first[:-1], Extent(a.file, a.offset, a.length + b.length, a.tensor), *second[1:])
    return (*first, *second)


def _read_into(descriptor: int, into: memoryview, offset: int) -> int:
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, [into], offset)
    data = os.pread(descriptor, len(into), offset)
    into[: len(data)] = data
    return len(data)


class OpenFiles:
    """The descriptors of one thread. Few stay open, because a training checkpoint may have thousands of files."""

    def __init__(self) -> None:
        self._descriptors: dict[Path, int] = {}

    def descriptor(self, file: SourceFile) -> int:
        if file.path not in self._descriptors:
            if len(self._descriptors) >= _OPEN_FILES:
                self.close()
            try:
                self._descriptors[file.path] = os.open(file.path, os.O_RDONLY)
            except OSError as error:
                raise unreadable(file.path, error) from None
        return self._descriptors[file.path]

    def read(self, file: SourceFile, offset: int, into: memoryview) -> None:
        if file.remote:
            file.remote.read(offset, into)
            return
        descriptor = self.descriptor(file)
        try:
            while into:
                count = _read_into(descriptor, into, offset)
                if not count:
                    raise file.changed()
                into, offset = into[count:], offset + count
        except OSError as error:
            raise unreadable(file.path, error) from None

    def read_spaced(self, file: SourceFile, offset: int, stride: int, lines: Sequence[memoryview]) -> None:
        with nullcontext() if file.remote else _SHORT_READS:
            for number, line in enumerate(lines):
                self.read(file, offset + number * stride, line.cast("B"))

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])
