"""A request to a bucket takes as long as moving megabytes, so runs of short reads are served from large blocks."""

import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

BLOCK_SIZE = 4 * 2**20
_AHEAD = 3
_KEPT_BLOCKS = 12
_KEPT_VISITS = 1024


class File(Protocol):
    """A file never changes, and can be hashed."""

    @property
    def size(self) -> int: ...

    def fetch(self, offset: int, length: int) -> memoryview: ...


class ReadAhead:
    """A block is fetched whole once two places in it are read. If the block before it was too, the next ones follow."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(2 * _AHEAD)
        self._blocks: OrderedDict[tuple[File, int], Future[memoryview]] = OrderedDict()
        self._visits: OrderedDict[tuple[File, int], int] = OrderedDict()

    def block_at(self, file: File, place: int) -> memoryview | None:
        """Return the block that holds this offset, or None if nothing suggests that more of it will be needed."""
        number = place // BLOCK_SIZE
        with self._lock:
            in_a_run = (file, number - 1) in self._blocks
            if not (in_a_run or (file, number) in self._blocks or self._visited_elsewhere(file, number, place)):
                return None
            block = self._start(file, number)
            for later in range(number + 1, number + 1 + _AHEAD * in_a_run):
                if later * BLOCK_SIZE < file.size:
                    self._start(file, later)
        return block.result()

    def _visited_elsewhere(self, file: File, number: int, place: int) -> bool:
        first = self._visits.setdefault((file, number), place)
        if len(self._visits) > _KEPT_VISITS:
            self._visits.popitem(last=False)
        return first != place

    def _start(self, file: File, number: int) -> Future[memoryview]:
        block = self._blocks.pop((file, number), None)
        if block is None or (block.done() and block.exception()):
            start = number * BLOCK_SIZE
            block = self._pool.submit(file.fetch, start, min(BLOCK_SIZE, file.size - start))
        self._blocks[file, number] = block
        if len(self._blocks) > _KEPT_BLOCKS:
            self._blocks.popitem(last=False)
        return block
