"""These classes hash a file while it is being written, since hashing takes about as long as writing."""

import hashlib
import os
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO

from blockport.converters.io.disk import EagerWriter
from blockport.service.storage.blobs import BLOCK_SIZE, Blocks, gather

_HASH_BACKLOG = 4
_SYNC_BLOCKS = 32


def write_hashed(file: IO[bytes], blocks: Blocks, digest: "hashlib._Hash") -> None:
    """Write blocks to a file, and add them to `digest` on another thread. The caller must do the final sync."""
    writer = EagerWriter(file)
    with ThreadPoolExecutor(1) as hasher, ThreadPoolExecutor(1) as syncer:
        pending: deque[Future[None]] = deque()
        syncing: Future[None] | None = None
        for number, block in enumerate(gather(blocks), start=1):
            writer.write(block)
            pending.append(hasher.submit(digest.update, block))
            if len(pending) > _HASH_BACKLOG:
                pending.popleft().result()
            # A disk empties its own cache only when told to, which would otherwise all happen at the end.
            if number % _SYNC_BLOCKS == 0 and (syncing is None or (syncing.done() and not syncing.exception())):
                syncing = syncer.submit(os.fsync, file.fileno())
        if syncing is not None:
            syncing.result()


class TrailingHash:
    """This hashes a file that is written out of order, by reading back each stretch once it is final."""

    def __init__(self) -> None:
        self.final = 0
        """The bytes before this offset may have been hashed, so a write to them makes the hash worthless."""
        self._hashed = 0
        self._digest = hashlib.sha256()
        self._lock = threading.Lock()

    def catch_up(self, descriptor: int) -> None:
        """Hash as far as `final`, unless another thread is doing that."""
        if self._lock.acquire(blocking=False):
            try:
                self._read(descriptor)
            finally:
                self._lock.release()

    def finish(self, descriptor: int) -> str:
        """Hash the rest of the file, and return its sha256."""
        with self._lock:
            self.final = os.fstat(descriptor).st_size
            self._read(descriptor)
            return self._digest.hexdigest()

    def _read(self, descriptor: int) -> None:
        while block := os.pread(descriptor, max(min(self.final - self._hashed, BLOCK_SIZE), 0), self._hashed):
            self._digest.update(block)
            self._hashed += len(block)
