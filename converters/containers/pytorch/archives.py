"""This module opens what `torch.save` wrote: a pickle, and the storages that hold its tensors' values.

That is a zip archive or, before PyTorch 1.6, five pickles followed by the storages.
"""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from blockport.converters.containers.pytorch.pickles import Name, PickleError, Record, read_pickle
from blockport.converters.io.files import COPY_AGAIN, SourceFile
from blockport.converters.io.remote import RemoteStream
from blockport.converters.tensors.dtypes import BY_CODE, DType
from blockport.errors import CheckpointError

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_OLD_MAGIC = 0x1950A86A20F9469CFC6C
_OLD_PICKLES_BYTES = 16 << 20
_EDGE_BYTES = 2048
_STORAGE_CODES = {"Double": "F64", "Float": "F32", "Half": "F16", "BFloat16": "BF16", "Long": "I64", "Int": "I32"}
_STORAGE_CODES |= {"Short": "I16", "Char": "I8", "Byte": "U8", "Bool": "BOOL"}
_STORAGE_TYPES = {f"torch.{name}Storage": BY_CODE[code] for name, code in _STORAGE_CODES.items()}
_STORAGE_TYPES["torch.storage.UntypedStorage"] = BY_CODE["U8"]


class Span:
    """A span is the part of a file that holds one archive. A distributed checkpoint has many in each file."""

    def __init__(self, file: SourceFile, start: int, size: int) -> None:
        self.file, self.start, self.size = file, start, size
        # A small archive has all its headers at its two ends, so two requests to a bucket open it.
        edges = {0, max(size - _EDGE_BYTES, 0)}
        self._edges = {edge: file.read(start + edge, min(_EDGE_BYTES, size)) for edge in edges}

    def read(self, offset: int, into: memoryview) -> None:
        into[:] = self.bytes_at(offset, len(into))

    def bytes_at(self, offset: int, count: int) -> bytes:
        if not 0 <= offset <= self.size - count:
            raise EOFError("it is cut short")
        for edge, data in self._edges.items():
            if edge <= offset <= edge + len(data) - count:
                return data[offset - edge : offset - edge + count]
        if len(data := self.file.read(self.start + offset, count)) < count:
            raise self.file.changed()
        return data

    @contextmanager
    def parsing(self) -> Iterator[None]:
        """Report the many errors that a damaged archive raises as one that names the file."""
        try:
            yield
        except (
            *(PickleError, zipfile.BadZipFile, zlib.error, struct.error),
            *(EOFError, ValueError, OverflowError, RuntimeError),
        ) as error:
            place = f" at byte {self.start:,}" if self.size < self.file.size else ""
            raise CheckpointError(
                f"{self.file}: expected a PyTorch weight file{place}, found a damaged one "
                f"({ascii(str(error))[1:-1]:.200}). {COPY_AGAIN}"
            ) from None


@dataclass(frozen=True, eq=False)
class Storage:
    """A storage is a run of bytes, of which one or several tensors are views."""

    span: Span
    size: int
    place: int | zipfile.ZipInfo

    def offset(self) -> int | None:
        """Return where the bytes lie in the file, or None if they are compressed. This may read from the file."""
        with self.span.parsing():
            start = self.place
            if isinstance(start, zipfile.ZipInfo):
                if start.compress_type != zipfile.ZIP_STORED:
                    return None
                mark, *lengths = _LOCAL_HEADER.unpack(self.span.bytes_at(start.header_offset, _LOCAL_HEADER.size))
                if mark != b"PK\3\4":
                    raise ValueError("a member has no header")
                start = start.header_offset + _LOCAL_HEADER.size + sum(lengths)
            if start + self.size > self.span.size:
                raise EOFError("it is cut short")
            return self.span.start + start

    def read(self, start: int, count: int) -> bytes:
        with self.span.parsing():
            if (offset := self.offset()) is not None:
                return self.span.bytes_at(offset - self.span.start + start, count)
            assert isinstance(self.place, zipfile.ZipInfo)
            with zipfile.ZipFile(RemoteStream(self.span)) as archive, archive.open(self.place) as member:
                member.seek(start)
                if len(data := member.read(count)) < count:
                    raise EOFError("a member is cut short")
                return data


@dataclass(frozen=True)
class Archive:
    span: Span
    value: Any
    """This is what was saved, with a `Record` in the place of each tensor."""
    storages: dict[str, Storage]
    little_endian: bool


def open_archive(span: Span) -> Archive:
    with span.parsing():
        return _open_zip(span) if span.bytes_at(0, 2) == b"PK" else _open_old(span)


def storage_type(name: object) -> DType | None:
    return _STORAGE_TYPES.get(name.path) if isinstance(name, Name) else None


def _open_zip(span: Span) -> Archive:
    with zipfile.ZipFile(RemoteStream(span)) as archive:
        entries = [entry for entry in archive.infolist() if not entry.is_dir()]
    members = {entry.filename.partition("/")[2]: Storage(span, entry.file_size, entry) for entry in entries}
    if len(members) < len(entries) or "data.pkl" not in members:
        raise ValueError("it is an archive of something else")
    if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
        raise ValueError("it is compressed in a way that PyTorch does not read")
    if members["data.pkl"].size > 4 * span.size + (1 << 20):
        raise ValueError("its pickle is far larger than itself")
    value = read_pickle(io.BytesIO(members["data.pkl"].read(0, members["data.pkl"].size)))
    big = "byteorder" in members and members["byteorder"].read(0, min(members["byteorder"].size, 3)) == b"big"
    storages = {name.removeprefix("data/"): each for name, each in members.items() if name.startswith("data/")}
    return Archive(span, value, storages, little_endian=not big)


def _open_old(span: Span) -> Archive:
    stream = io.BytesIO(span.bytes_at(0, min(span.size, _OLD_PICKLES_BYTES)))
    if read_pickle(stream) != _OLD_MAGIC:
        raise ValueError("it is a pickle that torch.save did not write")
    references: list[Record] = []
    _version, _machine, value, keys = (read_pickle(stream, references) for _ in range(4))
    sizes = {}
    for reference in references:
        match reference.arguments:
            case ("storage", kind, str(key), _, int(count), *_) if count >= 0 and (dtype := storage_type(kind)):
                sizes[key] = count * dtype.size
    if not isinstance(keys, list) or not all(isinstance(key, str) and key in sizes for key in keys):
        raise ValueError("it has values of an unknown type")
    storages, position = {}, stream.tell()
    for key in keys:  # Each storage follows its length, which takes eight bytes.
        storages[key] = Storage(span, sizes[key], position + 8)
        position += 8 + sizes[key]
    if position != span.size:
        raise ValueError("it is cut short" if position > span.size else "something was appended to it")
    return Archive(span, value, storages, little_endian=True)
