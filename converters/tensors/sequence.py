"""This module produces a file's bytes from first to last, for a destination such as a bucket that cannot seek."""

import dataclasses
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TypeVar

from blockport.converters.io.files import Extent, OpenFiles, SourceFile
from blockport.converters.tensors.nodes import Node, Stored
from blockport.converters.tensors.stream import write_files
from blockport.converters.tensors.tasks import TILE_BYTES, Content, Tile, Work, cut, transposes

T = TypeVar("T")
R = TypeVar("R")

_THREADS = 4


def in_order(function: Callable[[T], R], items: Iterable[T], threads: int, *, wait: bool = True) -> Iterator[R]:
    """Map a function on threads. Unlike `Executor.map`, this runs at most `threads` items ahead of the consumer.

    If the consumer stops early, `wait` says whether to wait for the calls that are under way.
    """
    pool = ThreadPoolExecutor(threads)
    try:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait, cancel_futures=True)


def read_content(content: Content, scratch: Path) -> Iterator[bytes | memoryview]:
    """Yield the bytes in order. A large transposed tensor passes through `scratch`, which needs room for it twice."""
    for scattered, pieces in groupby(content, _is_scattered):
        if not scattered:
            yield from in_order(_produce, (work for _, work in cut(list(pieces), TILE_BYTES)), _THREADS)
            continue
        for piece in pieces:
            assert isinstance(piece, Node)
            yield from _spooled(piece, scratch)


def _is_scattered(piece: bytes | Node) -> bool:
    """Return whether this is a large transposition, each of whose rows needs a little of every source row."""
    return isinstance(piece, Node) and piece.nbytes > TILE_BYTES and transposes(piece)


def _produce(work: Work) -> bytes | memoryview:
    with closing(OpenFiles()) as files:
        match work:
            case bytes():
                return work
            case Extent():
                block = memoryview(bytearray(work.length))
                files.read(work.file, work.offset, block)
                return block
            case Tile():
                from blockport.converters.tensors.evaluate import Evaluator

                out = Evaluator(files).rectangle(work.node, work.row, work.column, work.height, work.width)
                return out.reshape(-1).data.cast("B")


def _spooled(node: Node, scratch: Path) -> Iterator[bytes]:
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        remote = {
            each for each in node.walk() if isinstance(each, Stored) and not all(e.file.path for e in each.extents)
        }
        copies = {leaf: Path(name, str(number)) for number, leaf in enumerate(remote)}
        write_files({path: [leaf] for leaf, path in copies.items()}, lambda _: None)
        result = Path(name, "result")
        write_files({result: [_from_copies(node, copies)]}, lambda _: None)
        with result.open("rb") as file:
            yield from iter(partial(file.read, TILE_BYTES), b"")


def _from_copies(node: Node, copies: dict[Stored, Path]) -> Node:
    if isinstance(node, Stored) and node in copies:
        extent = Extent(SourceFile.at(copies[node], node.extents[0].file.label), 0, node.nbytes, node.extents[0].tensor)
        return dataclasses.replace(node, extents=(extent,))
    return node.with_children([_from_copies(child, copies) for child in node.children])
