"""This module writes files as fast as the disk takes them.

A file is cut into tasks that each know their offset, so a few threads can read, compute and write at once. Bytes that
do not change are copied by the kernel. Each task starts the write-back of its range, and the calling thread syncs as
they go, which leaves little for the final sync.
"""

import errno
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from blockport.converters.io.disk import start_reading, start_write_back, sync
from blockport.converters.io.files import Extent, OpenFiles
from blockport.converters.tensors.tasks import TILE_BYTES, Content, Tile, Work, content_size, cut

if TYPE_CHECKING:
    from blockport.converters.tensors.evaluate import Evaluator

_THREADS = 3
_COPY_BYTES = 16 << 20
_SMALL_BYTES = 8 << 20
"""Below this, threads cost more than they save."""
_SYNC_PAUSE = 0.02
_NO_RANGE_COPY = {errno.EXDEV, errno.ENOSYS, errno.EINVAL, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EPERM, errno.EBADF}


def _write_all(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        count = os.pwrite(descriptor, data, offset)
        data, offset = data[count:], offset + count


class _Worker:
    def __init__(self, write_lock: threading.Lock) -> None:
        # The kernel serialises writes to one file anyway, but a thread that waits there spins. On this lock it sleeps.
        self._write_lock = write_lock
        self._files = OpenFiles()
        self._range_copy = hasattr(os, "copy_file_range")

    @cached_property
    def _evaluator(self) -> "Evaluator":
        # A conversion that only renames never pays for importing NumPy.
        from blockport.converters.tensors.evaluate import Evaluator

        return Evaluator(self._files)

    @cached_property
    def _buffer(self) -> memoryview:
        return memoryview(bytearray(TILE_BYTES))

    def close(self) -> None:
        self._files.close()

    def run(self, path: Path, offset: int, work: Work) -> int:
        """Write one piece of work at this offset of the file, and return the number of bytes written."""
        descriptor = os.open(path, os.O_WRONLY)
        try:
            match work:
                case bytes():
                    _write_all(descriptor, memoryview(work), offset)
                    return len(work)
                case Extent():
                    return self._copy(work, descriptor, offset)
                case Tile():
                    return self._compute(work, descriptor, offset)
        finally:
            os.close(descriptor)

    def _copy(self, extent: Extent, descriptor: int, offset: int) -> int:
        done = 0
        while done < extent.length and self._range_copy and extent.file.path:
            try:
                source = self._files.descriptor(extent.file)
                start_reading(source, extent.offset + done, extent.length - done)
                with self._write_lock:
                    count = os.copy_file_range(
                        source, descriptor, extent.length - done, extent.offset + done, offset + done
                    )
            except OSError as error:
                if error.errno not in _NO_RANGE_COPY:
                    raise
                count = 0
            # Nothing copied means a file system without range copies, or a shrunken source; a plain read tells which.
            self._range_copy = count > 0
            done += count
        while done < extent.length:
            chunk = self._buffer[: extent.length - done]
            self._files.read(extent.file, extent.offset + done, chunk)
            _write_all(descriptor, chunk, offset + done)
            done += len(chunk)
        start_write_back(descriptor, offset, done)
        return done

    def _compute(self, tile: Tile, descriptor: int, offset: int) -> int:
        from blockport.converters.tensors.casts import bits_type

        node = tile.node
        stride, length = node.columns * node.dtype.size, tile.width * node.dtype.size
        with self._evaluator.scratch(tile.height, tile.width, bits_type(node.dtype)) as out:
            self._evaluator.fill(node, tile.row, tile.column, out)
            data = out.reshape(-1).data.cast("B")
            with self._write_lock:
                if length == stride:
                    _write_all(descriptor, data, offset)
                else:
                    for line in range(tile.height):
                        _write_all(descriptor, data[line * length : (line + 1) * length], offset + line * stride)
        if tile.ends_its_rows:
            start_write_back(descriptor, offset - tile.column * node.dtype.size, tile.height * stride)
        return tile.height * length


def write_files(files: Mapping[Path, Content], advance: Callable[[int], None]) -> None:
    """Create these files, and call `advance` with each finished piece's size. The caller must do the final sync."""
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as stream:
            stream.truncate(content_size(content))
    tasks = ((path, *task) for path, content in files.items() for task in cut(content, _COPY_BYTES))
    touched: set[Path] = set()
    lock, write_lock, stop = threading.Lock(), threading.Lock(), threading.Event()

    def work() -> None:
        worker = _Worker(write_lock)
        try:
            while not stop.is_set():
                with lock:
                    task = next(tasks, None)
                if task is None:
                    return
                path, _, piece = task
                size = worker.run(*task)
                with lock:
                    # Syncing rows that are only partly written would cost thousands of small writes.
                    if not isinstance(piece, Tile) or piece.ends_its_rows:
                        touched.add(path)
                    advance(size)
        finally:
            worker.close()

    if sum(map(content_size, files.values())) < _SMALL_BYTES:
        work()
        return
    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(_THREADS))
        stack.callback(stop.set)
        running = {pool.submit(work) for _ in range(_THREADS)}
        while running:
            finished, running = wait(running, _SYNC_PAUSE, FIRST_EXCEPTION)
            for future in finished:
                future.result()
            # A disk empties its own cache only when told to. Telling it now overlaps that with the writing.
            with lock:
                due = list(touched) if running else []
                touched.clear()
            for path in due:
                sync(path)
