"""This blob store keeps its blobs in a bucket.

A file's hash is known only once it has been sent, and S3 cannot rename. So a blob stays under the key that it was
written to, `blobs/WORKSPACE/RANDOM`, and the catalogue records that key.
"""

import hashlib
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from blockport.converters.tensors.sequence import read_content
from blockport.converters.tensors.tasks import Content
from blockport.model.config.section import known
from blockport.service.storage.blobs import BLOCK_SIZE, SMALL_FILE_SIZE, Blob, Blocks, StagedBlob, gather, git_hash
from blockport.service.storage.bucket.client import Bucket, BucketFile


def prefix_of(area: Path) -> str:
    return f"blobs/{area.name}"


@dataclass(frozen=True)
class BucketBlobs:
    bucket: Bucket

    def stage(self, area: Path, blocks: Blocks) -> StagedBlob:
        digest, head = hashlib.sha256(), bytearray()

        def hashed() -> Iterator[bytes]:
            for block in gather(blocks):
                digest.update(block)
                head.extend(block[: SMALL_FILE_SIZE - len(head)])
                yield block

        file = self.bucket.write(f"{prefix_of(area)}/{secrets.token_hex(8)}", hashed())
        git_sha1 = git_hash(bytes(head)) if file.size <= SMALL_FILE_SIZE else None
        return StagedBlob(file.size, digest.hexdigest(), file.key, git_sha1)

    def stage_content(self, area: Path, content: Content, advance: Callable[[int], None]) -> StagedBlob:
        def counted() -> Iterator[bytes | memoryview]:
            for block in read_content(content, area):
                yield block
                advance(len(block))

        return self.stage(area, counted())

    def stage_file(self, area: Path, path: Path) -> StagedBlob:
        with path.open("rb") as file:
            blob = self.stage(area, iter(partial(file.read, BLOCK_SIZE), b""))
        path.unlink()
        return blob

    def locate(self, blob: Blob) -> BucketFile:
        return BucketFile(self.bucket, known(blob.key), blob.size)

    def read(self, blob: Blob, start: int, end: int) -> Iterator[bytes]:
        return self.locate(blob).stream(start, end)

    def places(self) -> Iterator[str]:
        return (path.rpartition("/")[0] for path, _ in self.bucket.objects("blobs"))
