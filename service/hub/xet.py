"""This module receives uploads by Xet, the Hub's chunked protocol, which a server cannot tell a client to avoid.

A client remembers for three weeks which xorbs (bundles of chunks) it has sent to a URL, and then refers to them without
sending them. So each upload gets a session with a URL of its own, whose xorbs are deleted once its files have been
joined into blobs. Joining waits for the commit, because that request has no timeout. Downloads are plain HTTP.
"""

import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Self

from blockport.converters.tensors.sequence import in_order
from blockport.service.http.bodies import as_file
from blockport.service.hub.xet_format import WITHOUT_XET, Chunk, Segment, read_chunks, read_shard, unpack, unusable
from blockport.service.infra.errors import TooLargeError, UploadError
from blockport.service.storage.blobs import BLOCK_SIZE, Blob, PartStore
from blockport.service.zoo.catalogue import Zoo
from blockport.service.zoo.names import ModelName
from blockport.service.zoo.uploads.resumable import keep

PURPOSE = "xet"
# Clients keep both xorbs and shards to about 64 MiB.
_MAX_BODY_SIZE = 80 * 2**20
_FILE = "file-"
_THREADS = 3


@dataclass(frozen=True)
class Session:
    name: str

    @classmethod
    def of(cls, model: ModelName, session: str) -> Self:
        return cls(_prefix(model) + session)

    @classmethod
    def holding(cls, zoo: Zoo, model: ModelName, sha256: str) -> Self | None:
        """Find the session that received the file with this hash, if any did."""
        name = zoo.data.parts.find(_prefix(model), _FILE + sha256)
        return None if name is None else cls(name)

    def receive_xorb(self, zoo: Zoo, xorb: str, body: Iterable[bytes]) -> None:
        # The xorb's hash is not checked, since only this session can use it and each file's sha256 is checked.
        zoo.data.parts.put(self.name, xorb, _bounded(body))

    def receive_shard(self, zoo: Zoo, body: Iterable[bytes]) -> None:
        blocks = _bounded(body)
        xorbs = set(zoo.data.parts.pieces(self.name))
        for count, (sha256, segments) in enumerate(read_shard(as_file(blocks)), 1):
            zoo.limits.check("max_files", count)
            zoo.limits.check("max_unpacked_size", sum(segment.size for segment in segments))
            if not xorbs.issuperset(segment.xorb for segment in segments):
                raise unusable("The Xet shard refers to a xorb that has not been sent.")
            zoo.data.parts.put(self.name, _FILE + sha256, [json.dumps(segments).encode()])
        for _ in blocks:
            pass

    def join(self, zoo: Zoo, model: ModelName, sha256: str) -> Blob:
        """Join a file's chunks into a blob, and check its hash."""
        with zoo.data.parts.open(self.name, _FILE + sha256) as file:
            segments = [Segment(*fields) for fields in json.load(file)]
        with zoo.data.staging() as workspace:
            try:
                return keep(zoo, model, workspace.stage(self.read(zoo.data.parts, segments)), sha256)
            except UploadError:
                self.forget(zoo, sha256)  # A later, sound upload must not find this one.
                raise

    def forget(self, zoo: Zoo, sha256: str) -> None:
        zoo.data.parts.drop(self.name, _FILE + sha256)
        if not any(name.startswith(_FILE) for name in zoo.data.parts.pieces(self.name)):
            zoo.data.parts.discard(self.name)

    def read(self, parts: PartStore, segments: list[Segment]) -> Iterator[bytes]:
        """Yield a file's bytes. They are unpacked on other threads, while this one reads on."""
        return in_order(lambda batch: b"".join(map(unpack, batch)), _batches(self._chunks(parts, segments)), _THREADS)

    def _chunks(self, parts: PartStore, segments: list[Segment]) -> Iterator[Chunk]:
        offsets: Callable[[str], list[int]] = functools.lru_cache(64)(lambda _: [0])
        for xorb, run in groupby(segments, lambda segment: segment.xorb):
            with parts.open(self.name, xorb) as file:
                for segment in run:
                    left = segment.size
                    for chunk in read_chunks(file, offsets(xorb), segment.first_chunk, segment.end_chunk):
                        if (left := left - chunk.size) < 0:
                            break
                        yield chunk
                    if left:
                        raise unusable("A file's chunks do not have the size that the Xet shard gives.")


def _batches(chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    batch, size = [], 0
    for chunk in chunks:
        batch.append(chunk)
        if (size := size + max(chunk.size, len(chunk.data), 1)) >= BLOCK_SIZE:
            yield batch
            batch, size = [], 0
    yield batch


def _prefix(model: ModelName) -> str:
    return f"xet-{hashlib.sha256(model.key.encode()).hexdigest()}-"


def _bounded(body: Iterable[bytes]) -> Iterator[bytes]:
    size = 0
    for block in body:
        if (size := size + len(block)) > _MAX_BODY_SIZE:
            raise TooLargeError(f"A xorb or a Xet shard may have at most {_MAX_BODY_SIZE:,} bytes. {WITHOUT_XET}")
        yield block
