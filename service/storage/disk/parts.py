"""This part store keeps unfinished uploads on a disk.

An upload is a folder of named pieces. A file sent in parts is written in place, so finishing it copies nothing; an
empty piece named by a part's number records that the part is on disk. The server hashes the parts as they
arrive, so that finishing has little left to read. A restart only loses that head start.
"""

import fcntl
import os
import secrets
import shutil
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from blockport.converters.io.disk import EagerWriter, sync
from blockport.service.infra.errors import upload_ended
from blockport.service.storage.blobs import StagedBlob, gather
from blockport.service.storage.disk.blobs import staged_at
from blockport.service.storage.hashing import TrailingHash

_CONTENT = "content"


@dataclass
class _Arrivals:
    """This records which parts of one file have arrived, and hashes those before the first gap."""

    digest: TrailingHash = field(default_factory=TrailingHash)
    _ends: dict[int, int] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def add(self, start: int, end: int) -> None:
        with self._lock:
            self._ends[start] = end
            while self.digest.final in self._ends:
                self.digest.final = self._ends.pop(self.digest.final)


@dataclass(frozen=True)
class FileParts:
    root: Path
    _arrivals: dict[str, dict[int, _Arrivals]] = field(default_factory=dict, compare=False)
    """These are kept by upload and then by inode, since a late sender may still hold a file that has been replaced."""

    def write_part(self, upload: str, number: int, offset: int, blocks: Iterable[bytes]) -> None:
        folder = self._folder(upload)
        with _unless_ended(), os.fdopen(os.open(folder / _CONTENT, os.O_RDWR | os.O_CREAT, 0o644), "r+b") as file:
            (folder / str(number)).unlink(missing_ok=True)
            file.seek(offset)
            writer, position = EagerWriter(file), offset
            for block in gather(blocks):
                # The lock is taken for each block, so that a stalled sender cannot hold up the one that replaced it.
                with _locked(file, folder / _CONTENT, fcntl.LOCK_SH):
                    try:
                        writer.write(block)
                        file.flush()
                    finally:  # A part that is sent again may differ from what has been hashed.
                        if position < self._arrived(upload, file).digest.final:
                            self._arrivals.pop(upload, None)
                position += len(block)
            os.fsync(file.fileno())
            with _locked(file, folder / _CONTENT, fcntl.LOCK_SH):
                (folder / str(number)).touch()
                (arrived := self._arrived(upload, file)).add(offset, position)
            arrived.digest.catch_up(file.fileno())

    @contextmanager
    def finish(self, upload: str, area: Path) -> Iterator[StagedBlob]:
        path = self.root / upload / _CONTENT
        if not path.exists():  # A process died after it had moved the content, and the parts only seem to be there.
            self.discard(upload)
        with _unless_ended(), path.open("rb") as file, _locked(file, path, fcntl.LOCK_EX):
            blob = staged_at(path, self._arrived(upload, file).digest.finish(file.fileno()))
            try:
                yield blob
            finally:
                self.discard(upload)

    def put(self, upload: str, name: str, blocks: Iterable[bytes]) -> None:
        partial = self._folder(upload) / f".{secrets.token_hex(8)}"
        try:
            with _unless_ended():
                with partial.open("xb") as file:
                    file.writelines(blocks)
                sync(partial)
                partial.rename(partial.with_name(name))
        finally:
            partial.unlink(missing_ok=True)

    def open(self, upload: str, name: str) -> IO[bytes]:
        with _unless_ended():
            return (self.root / upload / name).open("rb")

    def drop(self, upload: str, name: str) -> None:
        (self.root / upload / name).unlink(missing_ok=True)

    def pieces(self, upload: str) -> list[str]:
        return [path.name for path in (self.root / upload).glob("*")]

    def find(self, prefix: str, name: str) -> str | None:
        return next((path.parent.name for path in self.root.glob(f"{prefix}*/{name}")), None)

    def discard(self, upload: str) -> None:
        shutil.rmtree(self.root / upload, ignore_errors=True)
        self._arrivals.pop(upload, None)

    def discard_idle(self, seconds: float) -> None:
        for folder in self.root.iterdir():
            with suppress(FileNotFoundError):
                if folder.stat().st_mtime < time.time() - seconds:
                    self.discard(folder.name)

    def _arrived(self, upload: str, file: IO[bytes]) -> _Arrivals:
        return self._arrivals.setdefault(upload, {}).setdefault(os.fstat(file.fileno()).st_ino, _Arrivals())

    def _folder(self, upload: str) -> Path:
        (self.root / upload).mkdir(exist_ok=True)
        return self.root / upload


@contextmanager
def _locked(file: IO[bytes], path: Path, mode: int) -> Iterator[None]:
    """Lock an open file that is still at `path`. filelock has no shared lock for a file that is already open."""
    fcntl.flock(file, mode)
    try:
        if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
            raise FileNotFoundError
        yield
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)


@contextmanager
def _unless_ended() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise upload_ended() from None
