"""File contents, each stored once and known by its sha256."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol

from blockport.converters.io.remote import Remote
from blockport.converters.tensors.tasks import Content

BLOCK_SIZE = 2**20
SMALL_FILE_SIZE = 2**20
"""Hub clients know a file up to this size by its git hash, and a larger one by its sha256."""

Blocks = Iterable[bytes | memoryview]


@dataclass(frozen=True)
class Blob:
    size: int
    sha256: str
    key: str | None = None
    """Where it is in a bucket. On a disk, the hash gives the place."""


@dataclass(frozen=True)
class StagedBlob(Blob):
    """Whole and durable, but gone with its workspace unless the catalogue takes it."""

    git_sha1: str | None = None
    path: Path | None = None


class BlobStore(Protocol):
    """It knows no database, and can be sent to a child process. An `area` is the folder of a workspace."""

    def stage(self, area: Path, blocks: Blocks) -> StagedBlob: ...

    def stage_content(self, area: Path, content: Content, advance: Callable[[int], None]) -> StagedBlob: ...

    def stage_file(self, area: Path, path: Path) -> StagedBlob:
        """The file is no longer at `path` afterwards."""

    def locate(self, blob: Blob) -> Path | Remote: ...

    def read(self, blob: Blob, start: int, end: int) -> Iterator[bytes]:
        """Raises UnavailableError where bytes are missing."""

    def places(self) -> Iterator[str]:
        """List the path or the key of every blob that is really there, perhaps more than once."""


class PartStore(Protocol):
    """Where unfinished uploads wait, for any process to go on with. An upload is a set of named pieces."""

    def write_part(self, upload: str, number: int, offset: int, blocks: Iterable[bytes]) -> None:
        """Makes the piece named by the number."""

    def finish(self, upload: str, area: Path) -> AbstractContextManager[StagedBlob]:
        """The joined parts. No late part can change them once they are hashed, and the upload ends with the block."""

    def put(self, upload: str, name: str, blocks: Iterable[bytes]) -> None:
        """A piece is there whole or not at all."""

    def open(self, upload: str, name: str) -> IO[bytes]: ...

    def drop(self, upload: str, name: str) -> None: ...

    def pieces(self, upload: str) -> list[str]: ...

    def find(self, prefix: str, name: str) -> str | None:
        """An upload whose name starts with `prefix` and which has this piece."""

    def discard(self, upload: str) -> None: ...

    def discard_idle(self, seconds: float) -> None: ...


def git_hash(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False).hexdigest()


def gather(blocks: Blocks) -> Iterator[bytes]:
    """Join small blocks. Each hash or write gives up the interpreter's lock, and must then queue to get it back."""
    batch, size = [], 0
    for block in blocks:
        batch.append(block)
        if (size := size + len(block)) >= BLOCK_SIZE:
            yield b"".join(batch)
            batch, size = [], 0
    if size:
        yield b"".join(batch)
