"""This part store keeps unfinished uploads in a bucket.

A piece is a file under `uploads/UPLOAD/data/`, and exists once `uploads/UPLOAD/pieces/NAME` points to it.
"""

import datetime
import io
import json
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from blockport.converters.io.remote import RemoteStream
from blockport.errors import UnavailableError
from blockport.service.infra.database import now
from blockport.service.infra.errors import upload_ended
from blockport.service.storage.blobs import StagedBlob
from blockport.service.storage.bucket.blobs import BucketBlobs
from blockport.service.storage.bucket.client import Bucket, BucketFile

_ROOT = "uploads"


@dataclass(frozen=True)
class BucketParts:
    bucket: Bucket

    def write_part(self, upload: str, number: int, offset: int, blocks: Iterable[bytes]) -> None:
        self.put(upload, str(number), blocks)

    @contextmanager
    def finish(self, upload: str, area: Path) -> Iterator[StagedBlob]:
        parts = (self._file(upload, name) for name in sorted(self.pieces(upload), key=int))
        blob = BucketBlobs(self.bucket).stage(area, (block for part in parts for block in part.stream(0, part.size)))
        outage = False
        try:
            yield blob
        except UnavailableError:  # The parts are sound, and the client can ask again.
            outage = True
            raise
        finally:
            if not outage:
                self.discard(upload)

    def put(self, upload: str, name: str, blocks: Iterable[bytes]) -> None:
        file = self.bucket.write(f"{_ROOT}/{upload}/data/{secrets.token_hex(8)}", blocks)
        self.bucket.put(_pointer(upload, name), json.dumps({"key": file.key, "size": file.size}).encode())

    def open(self, upload: str, name: str) -> IO[bytes]:
        return io.BufferedReader(RemoteStream(self._file(upload, name)))

    def drop(self, upload: str, name: str) -> None:
        self.bucket.delete([_pointer(upload, name)])

    def pieces(self, upload: str) -> list[str]:
        return [path.rpartition("/")[2] for path, _ in self.bucket.objects(f"{_ROOT}/{upload}/pieces")]

    def find(self, prefix: str, name: str) -> str | None:
        candidates = (upload for upload in self.bucket.folders(_ROOT) if upload.startswith(prefix))
        return next((upload for upload in candidates if self.bucket.get(_pointer(upload, name))), None)

    def discard(self, upload: str) -> None:
        # The pointers go first, so that a stop in between leaves no piece without its content.
        for folder in ("pieces", "data"):
            self.bucket.delete(path for path, _ in self.bucket.objects(f"{_ROOT}/{upload}/{folder}"))

    def discard_idle(self, seconds: float) -> None:
        latest: dict[str, datetime.datetime] = {}
        for path, written in self.bucket.objects(_ROOT):
            upload = path.split("/")[1]
            latest[upload] = max(written, latest.get(upload, written))
        for upload, written in latest.items():
            if (now() - written).total_seconds() > seconds:
                self.discard(upload)

    def _file(self, upload: str, name: str) -> BucketFile:
        if (pointer := self.bucket.get(_pointer(upload, name))) is None:
            raise upload_ended()
        return BucketFile(self.bucket, **json.loads(pointer))


def _pointer(upload: str, name: str) -> str:
    return f"{_ROOT}/{upload}/pieces/{name}"
