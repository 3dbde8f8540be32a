"""This blob store keeps plain files, each named by its sha256."""

import hashlib
import secrets
import shutil
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from blockport.converters.io.disk import sync
from blockport.converters.tensors.stream import write_files
from blockport.converters.tensors.tasks import Content, content_size
from blockport.errors import DiskFullError
from blockport.service.infra.errors import lost_blob
from blockport.service.storage.blobs import BLOCK_SIZE, SMALL_FILE_SIZE, Blob, Blocks, StagedBlob, git_hash
from blockport.service.storage.hashing import TrailingHash, write_hashed

# In a download, each chunk costs a hop to a thread and back.
_CHUNK_SIZE = 4 * 2**20


def staged_at(path: Path, sha256: str | None = None) -> StagedBlob:
    sync(path)
    if sha256 is None:
        with path.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    size = path.stat().st_size
    return StagedBlob(
        size, sha256, git_sha1=git_hash(path.read_bytes()) if size <= SMALL_FILE_SIZE else None, path=path
    )


@dataclass(frozen=True)
class FileBlobs:
    root: Path

    def stage(self, area: Path, blocks: Blocks) -> StagedBlob:
        path, digest = _new_path(area), hashlib.sha256()
        with path.open("xb") as file:
            write_hashed(file, blocks, digest)
        return staged_at(path, digest.hexdigest())

    def stage_content(self, area: Path, content: Content, advance: Callable[[int], None]) -> StagedBlob:
        # The database is on this disk too, so it is not filled to find out.
        if shutil.disk_usage(area).free < content_size(content):
            raise DiskFullError
        path, digest = _new_path(area), TrailingHash()
        write_files({path: content}, advance, partial(_hash_up_to, digest))
        with path.open("rb") as file:
            return staged_at(path, digest.finish(file.fileno()))

    def stage_file(self, area: Path, path: Path) -> StagedBlob:
        return staged_at(path.rename(_new_path(area)))

    def locate(self, blob: Blob) -> Path:
        if isinstance(blob, StagedBlob) and blob.path is not None:
            return blob.path
        return self._path(blob.sha256)

    def read(self, blob: Blob, start: int, end: int) -> Iterator[bytes]:
        with suppress(FileNotFoundError), self.locate(blob).open("rb") as file:
            file.seek(start)
            while block := file.read(min(_CHUNK_SIZE, end - start)):
                start += len(block)
                yield block
        if start < end:
            raise lost_blob(blob.sha256)

    def add(self, blobs: Iterable[StagedBlob], replacing: Container[str]) -> None:
        """Move staged files in. A blob is there whole or not at all."""
        folders = {self.root}
        for blob in blobs:
            path = self._path(blob.sha256)
            folders.add(path.parent)
            # A transaction that is tried again finds some of its files moved already.
            if self.locate(blob).exists() if blob.sha256 in replacing else not path.exists():
                path.parent.mkdir(exist_ok=True)
                self.locate(blob).rename(path)
                path.chmod(0o444)
        for folder in folders:
            sync(folder)

    def remove(self, sha256: str, trash: Path) -> None:
        """Move a blob to the trash, which is much quicker than deleting a large file."""
        with suppress(FileNotFoundError):
            self._path(sha256).rename(trash / sha256)

    def places(self) -> Iterator[str]:
        return (str(path) for path in self.root.glob("*/*"))

    def has(self, sha256: str) -> bool:
        return self._path(sha256).exists()

    def _path(self, sha256: str) -> Path:
        return self.root / sha256[:2] / sha256


def _hash_up_to(digest: TrailingHash, path: Path, offset: int) -> None:
    if offset >= digest.final + BLOCK_SIZE:
        digest.final = offset
        with path.open("rb") as file:
            digest.catch_up(file.fileno())


def _new_path(area: Path) -> Path:
    return area / f"blob-{secrets.token_hex(8)}"
