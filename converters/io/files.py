"""Tensors refer to byte ranges of source files, which are read only when the bytes are needed."""

import io
import os
import stat
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from blockport.converters.io.remote import Remote, RemoteStream
from blockport.errors import CheckpointError

ONE_SAVE = "Copy the whole checkpoint again, so that its config and weights come from the same save."
COPY_AGAIN = "Copy or download it again from where the checkpoint was saved."

_OPEN_FILES = 32
_REMOTE_BUFFER = 1 << 17
_SHORT_READS = threading.Lock()
"""Threads take turns at runs of short reads. Otherwise they spend their time passing the interpreter's lock around."""


@dataclass(frozen=True, slots=True)
class SourceFile:
    """This records a file as it was when its header was read. Messages call it by its `label`."""

    label: str
    location: Path | Remote
    size: int
    modified: int = 0

    @classmethod
    def at(cls, location: Path | Remote, label: str) -> Self:
        if not isinstance(location, Path):
            return cls(label, location, location.size)
        try:
            status = location.stat()
        except FileNotFoundError:
            raise missing(label) from None
        except OSError as error:
            raise unreadable(label, error) from None
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(f"{label}: expected a file, found something else. {COPY_AGAIN}")
        return cls(label, location, status.st_size, status.st_mtime_ns)

    def __str__(self) -> str:
        return self.label

    @property
    def path(self) -> Path | None:
        """A remote file has no path."""
        return self.location if isinstance(self.location, Path) else None

    def open(self) -> io.BufferedReader:
        if isinstance(self.location, Path):
            return self.location.open("rb")
        return io.BufferedReader(RemoteStream(self.location), _REMOTE_BUFFER)

    def read(self, offset: int, count: int) -> bytes:
        """Return `count` bytes, or fewer where the file ends. No others are fetched."""
        try:
            with self.open() as stream:
                exact = stream if self.path else stream.raw
                exact.seek(offset, os.SEEK_SET)
                return exact.read(max(min(count, self.size - offset), 0)) or b""
        except OSError as error:
            raise unreadable(self, error) from None

    def changed(self) -> CheckpointError:
        return CheckpointError(f"{self} changed while it was being read. Wait for its writer to finish, and try again.")

    def require_unchanged(self) -> None:
        if self.path and (not self.path.exists() or self.at(self.path, self.label) != self):
            raise self.changed()


def missing(name: object) -> CheckpointError:
    return CheckpointError(f"{name}: expected this file, but it is missing. {COPY_AGAIN}")


def unreadable(name: object, error: OSError) -> CheckpointError:
    advice = "Get the right to read it" if isinstance(error, PermissionError) else "Check the path and its disk"
    return CheckpointError(f"{name} cannot be read: {error.strerror or error}. {advice}, and try again.")


@dataclass(frozen=True, slots=True)
class Extent:
    file: SourceFile
    offset: int
    length: int
    tensor: str
    """These bytes belong to the tensor that has this name in the source."""


def cut_extents(extents: Iterable[Extent], start: int, length: int) -> Iterator[Extent]:
    """Yield the pieces that make up a byte range of these extents, laid end to end."""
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
    """This holds one thread's file descriptors. It keeps few, since a checkpoint may have thousands of files."""

    def __init__(self) -> None:
        self._descriptors: dict[Path, int] = {}

    def descriptor(self, file: SourceFile) -> int:
        assert file.path is not None
        if file.path not in self._descriptors:
            if len(self._descriptors) >= _OPEN_FILES:
                self.close()
            try:
                self._descriptors[file.path] = os.open(file.path, os.O_RDONLY)
            except OSError as error:
                raise unreadable(file, error) from None
        return self._descriptors[file.path]

    def read(self, file: SourceFile, offset: int, into: memoryview) -> None:
        if not isinstance(file.location, Path):
            file.location.read(offset, into)
            return
        descriptor = self.descriptor(file)
        try:
            while into:
                count = _read_into(descriptor, into, offset)
                if not count:
                    raise file.changed()
                into, offset = into[count:], offset + count
        except OSError as error:
            raise unreadable(file, error) from None

    def read_spaced(self, file: SourceFile, offset: int, stride: int, lines: Sequence[memoryview]) -> None:
        with _SHORT_READS if file.path else nullcontext():
            for number, line in enumerate(lines):
                self.read(file, offset + number * stride, line.cast("B"))

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])
