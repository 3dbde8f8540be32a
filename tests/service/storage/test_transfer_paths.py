"""A file is hashed while it is written, and short reads of a bucket become few requests."""

import hashlib
import os
import random
import struct
import time

import lz4.frame
import pytest
from obstore.store import MemoryStore

from blockport.converters.io.files import Extent, SourceFile
from blockport.converters.tensors import stream, tasks
from blockport.converters.tensors.dtypes import FLOAT32
from blockport.converters.tensors.lazy import LazyTensor
from blockport.errors import UnavailableError
from blockport.service.hub.xet import Session
from blockport.service.hub.xet_format import Segment
from blockport.service.infra.errors import UploadError
from blockport.service.storage.bucket import client
from blockport.service.storage.bucket.parts import BucketParts
from blockport.service.storage.disk.parts import FileParts

MIB = 2**20
CONTENT = random.Random(0).randbytes(18 * MIB + 5)


@pytest.fixture
def requests(monkeypatch):
    """The length of each range that is asked of a bucket in memory."""
    store, lengths, get_range = MemoryStore(), [], client.Bucket.get_range
    monkeypatch.setattr(client, "_connect", lambda _: store)
    monkeypatch.setattr(client.Bucket, "get_range", lambda *given: lengths.append(given[3]) or get_range(*given))
    return lengths


@pytest.fixture
def bucket(requests, owner):
    return client.Bucket(f"s3://{owner}")


@pytest.mark.parametrize("size", [5000, 2**18, MIB + 1, 5 * MIB])
def test_a_run_of_reads_takes_few_requests(bucket, requests, size):
    file = SourceFile.at(bucket.write("file", [CONTENT]), "file")
    assert b"".join(file.read(offset, size) for offset in range(0, file.size, size)) == CONTENT
    assert len(requests) <= 7
    assert sum(requests) < 1.1 * file.size


def test_a_header_fetches_no_large_block(bucket, requests):
    file = SourceFile.at(bucket.write("file", [CONTENT]), "file")
    assert file.read(0, 8) + file.read(8, 50_000) == CONTENT[:50_008]
    assert requests == [2**18]


def test_reads_in_any_order_are_right_and_a_failure_is_not_remembered(bucket):
    file, rng = SourceFile.at(client.BucketFile(bucket, "file", len(CONTENT)), "file"), random.Random(1)
    for offset in (0, MIB):
        with pytest.raises(UnavailableError):
            file.read(offset, 10)
    bucket.write("file", [CONTENT])
    for offset, size in [(MIB, 10), *((rng.randrange(file.size), 2 ** rng.randrange(23)) for _ in range(200))]:
        assert file.read(offset, size) == CONTENT[offset : offset + size]


def test_a_xet_file_is_joined_in_one_pass(bucket, requests):
    chunks = [CONTENT[start : start + 2**16] for start in range(0, 16 * MIB, 2**16)]
    packed = [lz4.frame.compress(chunk) for chunk in chunks]
    xorb = b"".join(struct.pack("<II", len(data) << 8, 2**16 << 8 | 1) + data for data in packed) + b"XETBLOB footer"
    parts, session = BucketParts(bucket), Session("session")
    for name in "ab":
        parts.put(session.name, name, [xorb])
    ranges = [("a", 0, 200), ("a", 7, 8), ("b", 100, 256), ("a", 199, 256), ("b", 0, 1)]
    segments = [Segment(name, (end - first) * 2**16, first, end) for name, first, end in ranges]

    assert b"".join(session.read(parts, segments)) == b"".join(b"".join(chunks[a:b]) for _, a, b in ranges)
    assert len(requests) <= 12
    with pytest.raises(UploadError, match="do not have the size"):
        list(session.read(parts, [Segment("a", 2 * 2**16, 255, 257)]))


@pytest.mark.parametrize(
    ("order", "left"),
    [("abc", 0), ("cba", 0), ("bAac", 300), ("Abca", 300), ("aBcb", 300), ("Cabc", 300), ("Ccab", 0), ("abcB", 300)],
)
def test_parts_are_hashed_as_they_arrive_and_again_if_one_is_replaced(tmp_path, monkeypatch, order, left):
    parts, last = FileParts(tmp_path), {}
    for letter in order:
        number = "abc".index(letter.lower())
        last[number] = letter.encode() * 100
        parts.write_part("upload", number + 1, 100 * number, [last[number]])
    read, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *given: read.append(pread(*given)) or read[-1])
    with parts.finish("upload", tmp_path) as blob:
        assert blob.sha256 == hashlib.sha256(last[0] + last[1] + last[2]).hexdigest()
    assert len(b"".join(read)) <= left


def test_what_is_settled_does_not_change(tmp_path, monkeypatch):
    (tmp_path / "source").write_bytes(CONTENT)
    extent = Extent(SourceFile.at(tmp_path / "source", "source"), 0, 4 * 300 * 80, "weight")
    tensor = LazyTensor.stored((300, 80), FLOAT32, extent)
    monkeypatch.setattr(tasks, "LARGE_TILE_BYTES", 4096)  # The transposition is then written in squares.
    monkeypatch.setattr(stream, "_SMALL_BYTES", 0)
    run, seen = stream._Worker.run, []
    monkeypatch.setattr(stream._Worker, "run", lambda *given: time.sleep(given[2] % 3 / 500) or run(*given))
    content = [b"header", tensor.transpose().node, tensor.node, b"end"]

    stream.write_files(
        {tmp_path / "out": content}, lambda _: None, lambda path, end: seen.append(path.read_bytes()[:end])
    )
    assert all(map((tmp_path / "out").read_bytes().startswith, seen))
    assert len(set(seen)) > 2
