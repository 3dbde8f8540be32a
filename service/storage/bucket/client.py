"""This module reads and writes an S3 bucket. It is the only one that imports obstore.

A file is stored as numbered objects of 16 MiB under a key that is used once. Each is one atomic PUT, so nothing is ever
overwritten, a file has no largest size, and what a killed writer leaves shows in a listing, which the parts of an
abandoned multipart upload do not.
"""

import datetime
import functools
import logging
import os
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from obstore.exceptions import BaseError, NotFoundError, PermissionDeniedError, UnauthenticatedError
from obstore.store import S3Store

from blockport.converters.tensors.sequence import in_order
from blockport.errors import UnavailableError
from blockport.service.infra.errors import lost_blob
from blockport.service.storage.blobs import Blocks
from blockport.service.storage.bucket.read_ahead import BLOCK_SIZE, ReadAhead

SEGMENT_SIZE = 16 * 2**20
"""This size is part of the stored format, so it cannot change."""
_THREADS = 3
_STREAM_SIZE = 4 * 2**20
_CACHED_SIZE = 2**18
_DELETED_AT_ONCE = 1000
_REGION_VARIABLES = {"AWS_REGION", "AWS_DEFAULT_REGION"}
_ADDRESS_VARIABLES = {
    "AWS_ENDPOINT",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_S3_EXPRESS",
    "AWS_VIRTUAL_HOSTED_STYLE_REQUEST",
}

_logger = logging.getLogger(__name__)
_environment_lock = threading.Lock()
_read_ahead = ReadAhead()


@dataclass(frozen=True)
class Bucket:
    url: str
    endpoint: str | None = None
    region: str | None = None
    access_key_id: str | None = field(default=None, repr=False)
    secret_access_key: str | None = field(default=None, repr=False)
    retries: bool = True
    """If this is set, obstore repeats a failed request for some seconds."""

    def put(self, path: str, data: bytes | bytearray) -> None:
        with self._client() as client:
            client.put(path, data, use_multipart=False)

    def get(self, path: str) -> bytes | None:
        with self._client() as client:
            try:
                return bytes(client.get(path).bytes())
            except (FileNotFoundError, NotFoundError):
                return None

    def objects(self, prefix: str) -> Iterator[tuple[str, datetime.datetime]]:
        """Yield the path of each object under a folder, and when it was written."""
        with self._client() as client:
            for page in client.list(prefix, chunk_size=1000):
                yield from ((each["path"], each["last_modified"]) for each in page)

    def folders(self, prefix: str) -> list[str]:
        with self._client() as client:
            return [path.rpartition("/")[2] for path in client.list_with_delimiter(prefix)["common_prefixes"]]

    def delete(self, paths: Iterable[str]) -> None:
        listed = list(paths)
        with self._client() as client:
            for start in range(0, len(listed), _DELETED_AT_ONCE):
                client.delete(listed[start : start + _DELETED_AT_ONCE])

    def write(self, key: str, blocks: Blocks) -> "BucketFile":
        def send(numbered: tuple[int, bytearray]) -> int:
            self.put(_segment(key, numbered[0]), numbered[1])
            return len(numbered[1])

        return BucketFile(self, key, sum(in_order(send, enumerate(_segments(blocks)), _THREADS)))

    def get_range(self, key: str, offset: int, length: int) -> memoryview:
        """Read a range of a file. The range must lie within one segment."""
        number, start = divmod(offset, SEGMENT_SIZE)
        with self._client() as client:
            try:
                data = memoryview(client.get_range(_segment(key, number), start=start, length=length))
            except (FileNotFoundError, NotFoundError):
                raise lost_blob(key) from None
            except BaseError as error:
                if "InvalidRange" in str(error):
                    raise lost_blob(key) from None
                raise
        if len(data) != length:
            raise lost_blob(key)
        return data

    @contextmanager
    def _client(self) -> Iterator[S3Store]:
        try:
            yield _connect(self)
        except (BaseError, FileNotFoundError) as error:
            text = str(error).partition("\n\nDebug source")[0]
            _logger.warning("The bucket failed: %.500s", " ".join(text.split()))
            code = re.search(r"<Code>(\w+)</Code>", text)
            refused = isinstance(error, PermissionDeniedError | UnauthenticatedError)
            cause = "refuses the credentials" if refused else "cannot be used" if code else "does not answer"
            advice = "Check the keys and their rights" if refused else "Try again, or check the store and its settings"
            raise UnavailableError(f"The bucket {cause}{f' ({code[1]})' if code else ''}. {advice}.") from None


def ignored_variables(*, own_endpoint: bool, own_keys: bool) -> list[str]:
    """List the AWS_* variables that are set but must neither override nor join blockport's own settings.

    If blockport has keys of its own, the variables describe some other account, and only their region is a default.
    """
    names = sorted(name for name in os.environ if name.startswith("AWS_"))
    if own_keys:
        return [name for name in names if name not in _REGION_VARIABLES]
    return [name for name in names if own_endpoint and name in _ADDRESS_VARIABLES]


@contextmanager
def _without_variables(names: list[str]) -> Iterator[None]:
    """Hide variables while obstore makes a client, since it has no argument that unsets what it finds in them."""
    with _environment_lock:
        for name in names:
            os.unsetenv(name)
        try:
            yield
        finally:
            for name in names:
                os.putenv(name, os.environ[name])


@functools.cache
def _connect(bucket: Bucket) -> S3Store:
    names = ("endpoint", "region", "access_key_id", "secret_access_key")
    given: dict[str, Any] = {name: value for name in names if (value := getattr(bucket, name))}
    second = datetime.timedelta(seconds=1)
    with _without_variables(ignored_variables(own_endpoint=bool(bucket.endpoint), own_keys=bool(bucket.access_key_id))):
        return S3Store.from_url(
            bucket.url,
            client_options={
                "allow_http": (bucket.endpoint or "").startswith("http://"),
                "timeout": (120 if bucket.retries else 5) * second,
            },
            retry_config={
                "max_retries": 6 if bucket.retries else 0,
                "backoff": {"init_backoff": 0.2 * second, "max_backoff": 4 * second, "base": 3},
                "retry_timeout": 150 * second,
            },
            **given,
        )


def _segment(key: str, number: int) -> str:
    return f"{key}/{number:06}"


def _segments(blocks: Blocks) -> Iterator[bytearray]:
    segment = bytearray()
    for block in blocks:
        rest = memoryview(block)
        while rest:
            room = SEGMENT_SIZE - len(segment)
            segment += rest[:room]
            rest = rest[room:]
            if len(segment) == SEGMENT_SIZE:
                yield segment
                segment = bytearray()
    if segment:
        yield segment


def _aligned(start: int, end: int, size: int) -> Iterator[tuple[int, int]]:
    """Yield offsets and lengths that cover a range, and cross no multiple of `size`."""
    while start < end:
        length = min(size - start % size, end - start)
        yield start, length
        start += length


@dataclass(frozen=True)
class BucketFile:
    bucket: Bucket
    key: str
    size: int

    def fetch(self, offset: int, length: int) -> memoryview:
        return self.bucket.get_range(self.key, offset, length)

    def read(self, offset: int, into: memoryview) -> None:
        short = len(into) <= BLOCK_SIZE // 2
        for start, length in _aligned(offset, offset + len(into), BLOCK_SIZE if short else SEGMENT_SIZE):
            place = into[start - offset :][:length]
            if short and (block := _read_ahead.block_at(self, start - start % _CACHED_SIZE)) is not None:
                place[:] = block[start % BLOCK_SIZE :][:length]
            elif length < _CACHED_SIZE:
                # Headers and small tensors lie side by side, so their neighbours are fetched with them.
                for at, count in _aligned(start, start + length, _CACHED_SIZE):
                    place[at - start :][:count] = _cached_block(self, at // _CACHED_SIZE)[at % _CACHED_SIZE :][:count]
            else:
                place[:] = self.fetch(start, length)

    def stream(self, start: int, end: int) -> Iterator[bytes]:
        spans = _aligned(start, end, _STREAM_SIZE)
        # An abandoned download is closed on the event loop, which must not wait for a stalled store.
        return in_order(lambda span: bytes(self.fetch(*span)), spans, _THREADS, wait=False)


@functools.lru_cache(64)
def _cached_block(file: BucketFile, number: int) -> memoryview:
    start = number * _CACHED_SIZE
    return file.fetch(start, min(_CACHED_SIZE, file.size - start))
