"""A blob is the content of a file. It is stored once, and known by its sha256."""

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
    """This is the blob's place in a bucket. On a disk, the hash gives the place."""


@dataclass(frozen=True)
class StagedBlob(Blob):
    """A staged blob is complete and durable, but is deleted with its workspace unless the catalogue takes it."""

    git_sha1: str | None = None
    path: Path | None = None


class BlobStore(Protocol):
    """A blob store uses no database, so a child process can have one. An `area` is the folder of a workspace."""

    def stage(self, area: Path, blocks: Blocks) -> StagedBlob: ...

    def stage_content(self, area: Path, content: Content, advance: Callable[[int], None]) -> StagedBlob: ...

    def stage_file(self, area: Path, path: Path) -> StagedBlob:
        """Stage a local file, and remove it from `path`."""

    def locate(self, blob: Blob) -> Path | Remote: ...

    def read(self, blob: Blob, start: int, end: int) -> Iterator[bytes]:
        """Yield a range of the blob, or raise UnavailableError if some of it is missing."""

    def places(self) -> Iterator[str]:
        """List the path or the key of every blob that is really there, perhaps more than once."""


class PartStore(Protocol):
    """A part store keeps unfinished uploads, which any process can continue. An upload is a set of named pieces."""

    def write_part(self, upload: str, number: int, offset: int, blocks: Iterable[bytes]) -> None:
        """Store one part of a file, as the piece whose name is the part's number."""

    def finish(self, upload: str, area: Path) -> AbstractContextManager[StagedBlob]:
        """Join the parts into a blob that no late part can change. The upload is deleted as the block ends."""

    def put(self, upload: str, name: str, blocks: Iterable[bytes]) -> None:
        """Store a piece, which appears whole or not at all."""

    def open(self, upload: str, name: str) -> IO[bytes]: ...

    def drop(self, upload: str, name: str) -> None: ...

    def pieces(self, upload: str) -> list[str]: ...

    def find(self, prefix: str, name: str) -> str | None:
        """Find an upload whose name starts with `prefix` and which has this piece."""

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
