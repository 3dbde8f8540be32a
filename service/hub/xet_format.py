"""This module reads Xet's two binary formats, which https://huggingface.co/docs/xet/shard and its neighbours describe.

A xorb is a run of compressed chunks. A shard says which chunks of which xorbs make up each file.
"""

import struct
from collections.abc import Iterator
from typing import IO, NamedTuple

import lz4.frame

from blockport.service.infra.errors import UploadError

WITHOUT_XET = "Upload again with HF_HUB_DISABLE_XET=1."

_RECORD_SIZE = 48
_SHARD_TAG = b"HFRepoMetaData"
_BOOKEND = b"\xff" * 32
_FILE = struct.Struct("<32sII8x")
_SEGMENT = struct.Struct("<32s4xIII")
_HAS_VERIFICATION, _HAS_SHA256 = 1 << 31, 1 << 30

_CHUNK_HEADER_SIZE = 8
_MAX_CHUNKS = 1 << 16
_RAW, _LZ4, _GROUPED_LZ4 = range(3)


class Segment(NamedTuple):
    xorb: str
    size: int
    first_chunk: int
    end_chunk: int


class Chunk(NamedTuple):
    scheme: int
    size: int
    """The chunk has this many bytes once it is unpacked."""
    data: bytes


def unusable(cause: str) -> UploadError:
    return UploadError(f"{cause} {WITHOUT_XET}")


def read_shard(shard: IO[bytes]) -> Iterator[tuple[str, list[Segment]]]:
    """Yield each file's sha256 and segments. The rest of a shard serves deduplication, and is left unread."""

    def record() -> bytes:
        if len(data := shard.read(_RECORD_SIZE)) < _RECORD_SIZE:
            raise unusable("The Xet shard is cut short.")
        return data

    if not record().startswith(_SHARD_TAG):
        raise unusable("The body is not a Xet shard.")
    while True:
        file_hash, flags, count = _FILE.unpack(record())
        if file_hash == _BOOKEND:
            return
        if not flags & _HAS_SHA256:
            raise unusable("A file in the Xet shard has no sha256.")
        segments = [Segment(_hex(xorb), *rest) for xorb, *rest in (_SEGMENT.unpack(record()) for _ in range(count))]
        for _ in range(count if flags & _HAS_VERIFICATION else 0):
            record()
        yield _hex(record()[:32]), segments


def _hex(digest: bytes) -> str:
    """Xet stores a hash as four little-endian words."""
    return "".join(f"{word:016x}" for word in struct.unpack("<4Q", digest))


def read_chunks(xorb: IO[bytes], offsets: list[int], first: int, end: int) -> Iterator[Chunk]:
    """Yield a range of chunks, in one pass. `offsets` starts as [0], and gains the place of each chunk that is met."""
    number = min(first, len(offsets) - 1)
    position = xorb.seek(offsets[number])
    # A chunk's header starts with its version, 0. Anything else is the xorb's footer.
    while number < end and len(header := xorb.read(_CHUNK_HEADER_SIZE)) == _CHUNK_HEADER_SIZE and header[0] == 0:
        if number == _MAX_CHUNKS:
            raise unusable(f"A xorb has more than {_MAX_CHUNKS:,} chunks.")
        data = xorb.read(int.from_bytes(header[1:4], "little"))
        if number >= first:
            yield Chunk(header[4], int.from_bytes(header[5:], "little"), data)
        number, position = number + 1, position + _CHUNK_HEADER_SIZE + len(data)
        if number == len(offsets):
            offsets.append(position)


def unpack(chunk: Chunk) -> bytes:
    scheme, size, data = chunk
    if scheme in (_LZ4, _GROUPED_LZ4):
        try:
            data = lz4.frame.LZ4FrameDecompressor().decompress(data, max_length=size + 1)
        except RuntimeError:
            raise unusable("A chunk of a xorb is not valid LZ4.") from None
    elif scheme != _RAW:
        raise unusable(f"A chunk of a xorb has the unknown compression {scheme}.")
    if len(data) != size:
        raise unusable("A chunk of a xorb does not have the size that its header gives.")
    return _ungroup(data) if scheme == _GROUPED_LZ4 else data


def _ungroup(data: bytes) -> bytes:
    """Undo Xet's byte grouping, which puts every fourth byte first, then the bytes after those, and so on."""
    import numpy as np  # It takes under half the time of a bytearray's slices, but is slow to import.

    grouped, plain, start = np.frombuffer(data, np.uint8), np.empty(len(data), np.uint8), 0
    for lane in range(4):
        end = start + len(range(lane, len(data), 4))
        plain[lane::4], start = grouped[start:end], end
    return plain.tobytes()
