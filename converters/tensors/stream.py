"""This module writes files as fast as the disk takes them.

A file is cut into tasks that each know their offset, so a few threads can read, compute and write at once. Bytes that
do not change are copied by the kernel. Each task starts the write-back of its range, and the calling thread syncs as
they go, which leaves little for the final sync.
"""

import errno
import mmap
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from blockport.converters.io.disk import is_in_memory, start_reading, start_write_back, sync
from blockport.converters.io.files import Extent, OpenFiles
from blockport.converters.tensors.tasks import LARGE_TILE_BYTES, TILE_BYTES, Content, Tile, Work, content_size, cut

if TYPE_CHECKING:
    from blockport.converters.tensors.evaluate import Evaluator

_FEWEST_THREADS, _MOST_THREADS = 3, 8
_LARGE_TILES = 3
_COPY_BYTES = 8 << 20
_WORTH_MAPPING = 1 << 18
_SMALL_BYTES = 8 << 20
"""Below this, threads cost more than they save."""
_SYNC_PAUSE = 0.02
_NO_RANGE_COPY = {errno.EXDEV, errno.ENOSYS, errno.EINVAL, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EPERM, errno.EBADF}


def _write_all(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        count = os.pwrite(descriptor, data, offset)
        data, offset = data[count:], offset + count


def _copy_range(source: int, start: int, descriptor: int, offset: int, length: int) -> int:
    return os.copy_file_range(source, descriptor, length, start, offset)


def _send(source: int, start: int, descriptor: int, offset: int, length: int) -> int:
    """Unlike a range copy, this works from one file system to another."""
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.sendfile(descriptor, source, start, length)


def _allocate(size: int) -> memoryview:
    import numpy as np  # It leaves the pages untouched, and asks for huge ones.

    return np.empty(size, np.uint8).data


class _Shared:
    """The threads that write one output take turns at these."""

    def __init__(self, cores: int) -> None:
        # The kernel serialises writes to one file anyway, but a thread that waits there spins. On this lock it sleeps.
        self.write_lock = threading.Lock()
        self.spare_cores = threading.Semaphore(cores - 1)
        self._large_tiles = threading.Semaphore(_LARGE_TILES)
        self._large_buffers: list[memoryview] = []

    @contextmanager
    def large_buffer(self) -> Iterator[memoryview]:
        """Lend one of a few buffers, so that memory does not grow with the number of threads."""
        with self._large_tiles:
            try:
                buffer = self._large_buffers.pop()
            except IndexError:
                buffer = _allocate(LARGE_TILE_BYTES)
            try:
                yield buffer
            finally:
                self._large_buffers.append(buffer)


class _Worker:
    def __init__(self, shared: _Shared) -> None:
        self._shared = shared
        self._files = OpenFiles()
        self._kernel_copies = [_copy_range, _send] if hasattr(os, "copy_file_range") else []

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
        descriptor = os.open(path, os.O_RDWR)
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
        if self._copy_through_mapping(extent, descriptor, offset):
            return extent.length
        done = 0
        while done < extent.length and self._kernel_copies and extent.file.path:
            try:
                source = self._files.descriptor(extent.file)
                start_reading(source, extent.offset + done, extent.length - done)
                with self._shared.write_lock:
                    copy = self._kernel_copies[0]
                    count = copy(source, extent.offset + done, descriptor, offset + done, extent.length - done)
            except OSError as error:
                if error.errno not in _NO_RANGE_COPY:
                    raise
                count = 0
            # Nothing copied means a file system without this call, or a shrunken source; a plain read tells which.
            if not count:
                del self._kernel_copies[0]
            done += count
        while done < extent.length:
            chunk = self._buffer[: extent.length - done]
            self._files.read(extent.file, extent.offset + done, chunk)
            _write_all(descriptor, chunk, offset + done)
            done += len(chunk)
        start_write_back(descriptor, offset, done)
        return done

    def _copy_through_mapping(self, extent: Extent, descriptor: int, offset: int) -> bool:
        """Copy into tmpfs while another thread is writing, if a core is spare, and return whether that was done.

        Most of a write to tmpfs is allocating pages, under the file's lock. A mapping allocates them without it. Only
        the kernel touches the mapping, so a full file system ends the read early and raises no SIGBUS. The plain
        write that follows then names the cause.
        """
        worthwhile = extent.file.path and extent.length >= _WORTH_MAPPING and self._shared.write_lock.locked()
        if not (worthwhile and is_in_memory(descriptor) and self._shared.spare_cores.acquire(blocking=False)):
            return False
        lead, flags = offset % mmap.ALLOCATIONGRANULARITY, mmap.MAP_SHARED | mmap.MAP_POPULATE
        try:
            source = self._files.descriptor(extent.file)
            start_reading(source, extent.offset, extent.length)
            with (
                mmap.mmap(descriptor, lead + extent.length, flags, offset=offset - lead) as mapping,
                memoryview(mapping)[lead:] as into,
            ):
                return os.preadv(source, [into], extent.offset) == extent.length
        except OSError:
            return False
        finally:
            self._shared.spare_cores.release()

    def _compute(self, tile: Tile, descriptor: int, offset: int) -> int:
        import numpy as np

        from blockport.converters.tensors.casts import bits_type

        node = tile.node
        stride, length = node.columns * node.dtype.size, tile.width * node.dtype.size
        size = tile.height * length
        with self._shared.large_buffer() if size > TILE_BYTES else nullcontext(self._buffer) as buffer:
            data = buffer[:size]
            out = np.frombuffer(data, bits_type(node.dtype)).reshape(tile.height, tile.width)
            self._evaluator.fill(node, tile.row, tile.column, out)
            with self._shared.write_lock:
                if length == stride:
                    _write_all(descriptor, data, offset)
                else:
                    for line in range(tile.height):
                        _write_all(descriptor, data[line * length : (line + 1) * length], offset + line * stride)
        if tile.ends_its_rows:
            start_write_back(descriptor, offset - tile.column * node.dtype.size, tile.height * stride)
        return size


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def write_files(
    files: Mapping[Path, Content], advance: Callable[[int], None], settle: Callable[[Path, int], None] = lambda *_: None
) -> None:
    """Create these files, and call `advance` with each finished piece's size. The caller must do the final sync.

    Several threads may call `settle` at once, each with a file and an offset before which it will not change again.
    """
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as stream:
            stream.truncate(content_size(content))
    tasks = enumerate((path, *task) for path, content in files.items() for task in cut(content, _COPY_BYTES))
    begun: dict[int, tuple[Path, int]] = {}  # The unfinished tasks are here in order, each with where its rows start.
    touched: set[Path] = set()
    cores = usable_cores()
    threads = min(max(cores + 1, _FEWEST_THREADS), _MOST_THREADS)
    lock, shared, stop = threading.Lock(), _Shared(cores), threading.Event()

    def work() -> None:
        worker = _Worker(shared)
        try:
            while not stop.is_set():
                with lock:
                    if (task := next(tasks, None)) is None:
                        return
                    number, (path, offset, piece) = task
                    begun[number] = (
                        path,
                        offset - (piece.column * piece.node.dtype.size if isinstance(piece, Tile) else 0),
                    )
                size = worker.run(path, offset, piece)
                with lock:
                    # Syncing rows that are only partly written would cost thousands of small writes.
                    if not isinstance(piece, Tile) or piece.ends_its_rows:
                        touched.add(path)
                    advance(size)
                    earliest = next(iter(begun.values()))
                    del begun[number]
                settle(*earliest)
        finally:
            worker.close()

    if sum(map(content_size, files.values())) < _SMALL_BYTES:
        work()
        return
    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(threads))
        stack.callback(stop.set)
        running = {pool.submit(work) for _ in range(threads)}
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
