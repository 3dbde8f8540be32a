"""This module hashes the files that a report is about, in threads that run beside the checks."""

import hashlib
import threading
from collections.abc import Collection, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.evidence import Side
from blockport.converters.core.report import REPORT_FILE, Checksums
from blockport.converters.io.files import unreadable
from blockport.converters.io.litter import is_litter
from blockport.converters.io.source import Source

_THREADS = 4
_BLOCK_BYTES = 1 << 20


class Hasher:
    """A hasher begins on files as they are added. Without a pool it does nothing."""

    def __init__(self, pool: ThreadPoolExecutor | None, stop: threading.Event) -> None:
        self._pool, self._stop = pool, stop
        self._folders: dict[Side, dict[str, Future[str]]] = {}
        self._reference: Future[str] | None = None

    def add_folder(self, side: Side, folder: Source | None, without: Collection[str] = ()) -> None:
        if self._pool and folder is not None:
            files = _files(folder, {*without, REPORT_FILE})  # A report cannot hold its own hash.
            self._folders[side] = {name: self._pool.submit(self._sha256, file) for name, file in files}

    def add_checkpoint(self, side: Side, checkpoint: Checkpoint | None) -> None:
        if checkpoint is not None:
            self.add_folder(side, checkpoint.folder, checkpoint.unrelated)

    def add_reference(self, file: Source | None) -> None:
        if self._pool and file is not None:
            self._reference = self._pool.submit(self._sha256, file)

    def result(self) -> Checksums | None:
        """Wait for the hashes, or return None if no folder was hashed."""
        if not self._folders:
            return None
        found = {side: {name: each.result() for name, each in files.items()} for side, files in self._folders.items()}
        return Checksums(
            source=found.get("source", {}),
            output=found.get("output", {}),
            reference=self._reference.result() if self._reference else None,
        )

    def _sha256(self, source: Source) -> str:
        if source.known_sha256:
            return source.known_sha256
        file, digest = source.file(), hashlib.sha256()
        try:
            with file.open() as stream:
                while block := stream.read(_BLOCK_BYTES):
                    if self._stop.is_set():
                        raise CancelledError
                    digest.update(block)
        except OSError as error:
            raise unreadable(file, error) from None
        file.require_unchanged()
        return digest.hexdigest()


@contextmanager
def hashing(wanted: bool) -> Iterator[Hasher]:
    """Give a hasher whose threads end with the block. If hashes are not `wanted`, it does nothing."""
    pool, stop = ThreadPoolExecutor(_THREADS) if wanted else None, threading.Event()
    try:
        yield Hasher(pool, stop)
    finally:
        stop.set()
        if pool:
            pool.shutdown(cancel_futures=True)


def _files(folder: Source, without: Collection[str], prefix: str = "") -> Iterator[tuple[str, Source]]:
    """Yield a checkpoint's files as `push` sends them, but for the files and folders in `without`."""
    for name in folder.names():
        child = folder / name
        if is_litter(name) or prefix + name in without:
            continue
        if child.is_file():
            yield prefix + name, child
        elif child.is_folder():
            yield from _files(child, without, f"{prefix}{name}/")
