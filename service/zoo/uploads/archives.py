"""This module reads the files out of an uploaded tar or zip. Nothing is ever written under a name from the archive.

stream-unzip is not used, because it never reads a zip's table of contents. It takes a symbolic link for a file, accepts
a zip whose end is missing, and refuses an uncompressed zip that was written to a pipe.
"""

import bz2
import copy
import gzip
import io
import lzma
import shutil
import stat
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, Self

import inflate64

from blockport.service.infra.errors import UploadError
from blockport.service.infra.limits import Limits
from blockport.service.storage.blobs import BLOCK_SIZE

AddFile = Callable[[str, Iterable[bytes]], None]

_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")
_ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_OTHER_SUFFIXES = (
    ".7z",
    ".rar",
    ".zst",
    ".tzst",
    ".lz4",
    ".lzma",
    ".gz",
    ".bz2",
    ".xz",
    ".tbz2",
    ".txz",
    ".cab",
    ".iso",
)
_OTHER_MAGIC = (b"7z\xbc\xaf\x27\x1c", b"Rar!\x1a\x07", b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18")
_REPACK = f"Send the checkpoint's files themselves, or pack them as one of {', '.join(_SUFFIXES)}."
_DAMAGE = (
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    ValueError,
    NotImplementedError,
    RecursionError,
)
# Folders and litter are entries too, so an archive may have more entries than files.
_ENTRIES_PER_FILE = 4
_BYTES_PER_ENTRY = 1024
# Windows Explorer turns to this method for large files, and zipfile does not know it.
_DEFLATE64 = 9


def may_be_archive(filename: str) -> bool:
    """Judge by the name, since torch's own files are zips too. A file without a suffix may be anything."""
    return not PurePosixPath(filename).suffix or filename.lower().endswith(_SUFFIXES)


def is_archive(filename: str, content: io.BufferedReader) -> bool:
    if PurePosixPath(filename).suffix:
        return may_be_archive(filename)
    head = content.peek(tarfile.BLOCKSIZE)
    return head.startswith((*_ZIP_MAGIC, *_DECOMPRESSORS)) or head[257:262] == b"ustar"


def refuse_unread_archive(filename: str, head: bytes) -> None:
    """Raise UploadError if an upload's only file, which begins with `head`, is an archive that was not unpacked."""
    if filename.lower().endswith(_SUFFIXES):
        raise UploadError(f"The archive holds only another archive, {filename!r}. Send that one by itself.")
    if filename.lower().endswith(_OTHER_SUFFIXES) or head.startswith(_OTHER_MAGIC):
        raise UploadError(f"{filename!r} is an archive of a kind that this server does not unpack. {_REPACK}")


def unpack(filename: str, content: io.BufferedReader, scratch: Path, limits: Limits, add: AddFile) -> None:
    try:
        if content.peek(4).startswith(_ZIP_MAGIC):
            _unpack_zip(content, scratch, limits, add)
        else:
            _unpack_tar(content, limits, add)
    except (*_DAMAGE, OSError) as error:
        # gzip and bz2 report damage as an OSError without a number. One with a number is the server's own.
        if isinstance(error, OSError) and error.errno is not None:
            raise
        raise UploadError(f"{filename!r} is damaged or is not a tar or zip archive: {error}. {_REPACK}") from None


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a cut or garbled header for the end of the archive, which would lose the remaining files."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(f"no valid header at byte {archive.offset}") from None


class _ForwardReader(io.RawIOBase):
    """This lets tarfile read a stream as a file. tarfile's own stream mode copies each byte three times more."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._position = 0

    def read(self, size: int | None = -1) -> bytes:
        # Files are read a block at a time. tarfile reads an extended header whole, whatever size it claims.
        if size is None or not 0 <= size <= BLOCK_SIZE:
            raise tarfile.ReadError(f"it has a header of over {BLOCK_SIZE:,} bytes")
        data = self._stream.read(size)
        self._position += len(data)
        return data

    def tell(self) -> int:
        return self._position

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        if whence != io.SEEK_SET or position < self._position:
            raise tarfile.ReadError("its members overlap")
        while self._position < position and self.read(min(position - self._position, BLOCK_SIZE)):
            pass
        return self._position


def _unpack_tar(content: io.BufferedReader, limits: Limits, add: AddFile) -> None:
    head = content.peek(8)
    stream = next((opener(content) for magic, opener in _DECOMPRESSORS.items() if head.startswith(magic)), content)
    size = 0
    with tarfile.open(fileobj=_ForwardReader(stream), mode="r:", tarinfo=_StrictHeader, encoding="utf-8") as archive:
        for count, member in enumerate(archive):
            limits.check("max_files", count // _ENTRIES_PER_FILE)
            limits.check("max_unpacked_size", size := size + max(member.size, 0))
            if member.isfile() and (file := archive.extractfile(member)):
                add(member.name, _blocks(file))
            elif not member.isdir():
                raise _not_a_file(member.name)
            member.pax_headers = {}  # tarfile keeps every member.
    for count, _ in enumerate(_blocks(stream)):  # The checksum comes last.
        limits.check("max_unpacked_size", size + count * BLOCK_SIZE)


class _Spool(io.BufferedRandom):
    """This file refuses an oversized table of contents, which zipfile would load with a single read."""

    limits: Limits

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > 2 * BLOCK_SIZE:
            self.limits.check("max_files", size // _BYTES_PER_ENTRY)
        return super().read(size)


def _unpack_zip(content: io.BufferedReader, scratch: Path, limits: Limits, add: AddFile) -> None:
    # A zip's table of contents is at its end, so it cannot be unpacked while it arrives.
    with tempfile.TemporaryFile(dir=scratch, buffering=0) as raw, _Spool(raw) as spool:
        spool.limits = limits
        shutil.copyfileobj(content, spool, BLOCK_SIZE)
        with zipfile.ZipFile(spool) as archive:
            limits.check("max_files", len(archive.infolist()) // _ENTRIES_PER_FILE)
            limits.check("max_unpacked_size", sum(member.file_size for member in archive.infolist()))
            for member in archive.infolist():
                if not member.filename.endswith(("/", "\\")):
                    _check_zip_member(member)
                    add(_zip_name(member), _zip_content(archive, member))


def _check_zip_member(member: zipfile.ZipInfo) -> None:
    if stat.S_IFMT(member.external_attr >> 16) not in (0, stat.S_IFREG):
        raise _not_a_file(member.filename)
    if member.flag_bits & 1:
        raise UploadError(f"{member.filename!r} in the archive is encrypted. Pack the files without a password.")
    # zipfile inflates its other methods without a bound on memory.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, _DEFLATE64):
        raise UploadError(f"{member.filename!r} in the zip is neither stored nor deflated. Send a tar, or the files.")
    if member.header_offset < 0:
        raise zipfile.BadZipFile("part of it is missing")


def _zip_content(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[bytes]:
    if member.compress_type != _DEFLATE64:
        with archive.open(member) as file:
            yield from _blocks(file)
        return
    raw = copy.copy(member)
    raw.compress_type, raw.file_size = zipfile.ZIP_STORED, member.compress_size
    del raw.CRC
    # Pieces are small, since a byte may stand for thousands. inflate64 never frees its input, so one buffer is reused.
    inflater, checksum, piece = inflate64.Inflater(), 0, bytearray(2048)
    with archive.open(raw) as file:
        while data := file.read(len(piece)):
            piece[: len(data)] = data
            block = inflater.inflate(piece if len(data) == len(piece) else data)
            checksum = zlib.crc32(block, checksum)
            yield block
    if checksum != member.CRC:
        raise zipfile.BadZipFile(f"the checksum of {member.filename!r} is wrong")


def _zip_name(member: zipfile.ZipInfo) -> str:
    """Return a member's name. macOS writes UTF-8 without the flag for it, which zipfile reads as code page 437."""
    try:
        return member.filename if member.flag_bits & 0x800 else member.filename.encode("cp437").decode()
    except UnicodeError:
        return member.filename


def _blocks(file: IO[bytes]) -> Iterable[bytes]:
    return iter(partial(file.read, BLOCK_SIZE), b"")


def _not_a_file(name: str) -> UploadError:
    return UploadError(
        f"{name!r} in the archive is a link or a special file. Pack the files themselves, "
        "as `tar --dereference --hard-dereference` does."
    )
