"""This module compares lazy tensors bit for bit. It reads strips that fit the cache, on every core, without torch."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import accumulate, product
from typing import TypeVar

import numpy as np

from blockport.converters.tensors import algebra
from blockport.converters.tensors.casts import Bits, bits_type, decode
from blockport.converters.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, WEIGHT_TYPES, DType
from blockport.converters.tensors.evaluate import Evaluator
from blockport.converters.tensors.lazy import LazyTensor
from blockport.converters.tensors.nodes import Joined, Node, Stored, Transposed
from blockport.converters.tensors.stream import usable_cores
from blockport.converters.tensors.tasks import transposes

T = TypeVar("T")
Pair = tuple[LazyTensor, LazyTensor]

_STRIP_BYTES = 1 << 20
_TILE_BYTES = 8 << 20
_TRANSPOSED_BYTES = 48 << 20
"""The threads share this much for each side. The larger a transposed tile is, the longer are its reads."""
_SMALL_BYTES = 8 << 20
"""Below this, threads cost more than they save."""
_MOST_THREADS = 8
"""This many threads exhaust the memory's bandwidth, and each may hold two tiles."""
_INFINITY = {FLOAT64: 0x7FF << 52, FLOAT32: 0xFF << 23, BFLOAT16: 0xFF << 7, FLOAT16: 0x1F << 10}
"""These are the bits of infinity. Those of a NaN are a larger number, apart from the sign."""


@dataclass(frozen=True, slots=True)
class Comparison:
    changed: int
    """This many values differ in some bit."""
    finite: bool
    """This is false if the second tensor holds a NaN or an infinity."""


def compare_bits(pairs: Sequence[Pair], advance: Callable[[int], None] = lambda _: None) -> list[Comparison]:
    """Compare pairs of tensors that have the same shape and type."""

    def compare(index: int, first: Bits, second: Bits) -> tuple[int, bool]:
        changed = 0 if same_bits(first, second) else int(np.count_nonzero(first != second))
        return changed, _is_finite(second, pairs[index][1].dtype)

    return [
        Comparison(sum(changed for changed, _ in found), all(finite for _, finite in found))
        for found in map_strips(pairs, compare, advance)
    ]


def same_bits(first: Bits, second: Bits) -> bool:
    if first.nbytes % 8 == 0 and first.flags.c_contiguous and second.flags.c_contiguous:
        first, second = (each.reshape(-1).view(np.uint64) for each in (first, second))
    return np.array_equal(first, second)


def _is_finite(bits: Bits, dtype: DType) -> bool:
    if dtype not in _INFINITY:
        return True
    # The largest signed integer is the largest positive value, and the largest unsigned one the largest negative value.
    sign = 1 << (8 * dtype.size - 1)
    return int(bits.view(f"<i{dtype.size}").max()) < _INFINITY[dtype] and int(bits.max()) < sign | _INFINITY[dtype]


def map_strips(
    pairs: Sequence[Pair], measure: Callable[[int, Bits, Bits], T], advance: Callable[[int], None] = lambda _: None
) -> list[list[T]]:
    """Call `measure` with a pair's index and the bits of the same strip of both its tensors, which have one shape.

    The strips cover each value once, in no fixed order or orientation, and their buffers are reused after the call.
    The result lists what the calls returned for each pair. `advance` gets the bytes done of the second tensors.
    """
    threads = min(usable_cores(), _MOST_THREADS)
    tiles = (
        (index, tile)
        for index, (first, second) in enumerate(pairs)
        if first.size
        for piece in _pieces(first.node, second.node)
        for tile in _tiles(*piece, threads)
    )
    results: list[list[T]] = [[] for _ in pairs]
    lock, stop = threading.Lock(), threading.Event()

    def work() -> None:
        with Evaluator() as mine, Evaluator() as theirs, ExitStack() as stack:
            stack.callback(stop.set)  # A thread ends on an error, or when no tile is left.
            while not stop.is_set():
                with lock:
                    task = next(tiles, None)
                if task is None:
                    return
                index, tile = task
                found = [measure(index, *strips) for strips in tile.strips(mine, theirs)]
                with lock:
                    results[index] += found
                    advance(tile.height * tile.width * tile.second.dtype.size)

    if sum(second.nbytes for _, second in pairs) < _SMALL_BYTES:
        work()
        return results
    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(threads))
        stack.callback(stop.set)
        for future in [pool.submit(work) for _ in range(threads)]:
            future.result()
    return results


def _pieces(first: Node, second: Node) -> Iterator[tuple[Node, Node]]:
    """Cut both matrices where either joins rows, and turn both where that leaves less to transpose."""
    joined = next((each for each in (first, second) if isinstance(each, Joined) and each.axis == 0), None)
    if joined:
        heights = [part.rows for part in joined.parts]
        for start, height in zip(accumulate(heights, initial=0), heights, strict=False):
            yield from _pieces(algebra.cut(first, 0, start, height), algebra.cut(second, 0, start, height))
    elif transposes(first) and transposes(second):
        turned = algebra.transpose(first), algebra.transpose(second)
        yield min((first, second), turned, key=_transposed_bytes)
    else:
        yield first, second


def _transposed_bytes(nodes: Sequence[Node]) -> int:
    return sum(each.nbytes for node in nodes for each in node.walk() if isinstance(each, Transposed))


@dataclass(frozen=True, slots=True)
class _Tile:
    first: Node
    second: Node
    row: int
    column: int
    height: int
    width: int
    read_whole: bool
    """A transposition and a remote file are read a tile at a time. Otherwise each strip is read into the cache."""

    def strips(self, mine: Evaluator, theirs: Evaluator) -> Iterator[tuple[Bits, Bits]]:
        strip = max(_STRIP_BYTES // max(self.first.dtype.size, self.second.dtype.size) // self.width, 1)
        step = self.height if self.read_whole else min(strip, self.height)
        with (
            mine.scratch(step, self.width, bits_type(self.first.dtype)) as first_buffer,
            theirs.scratch(step, self.width, bits_type(self.second.dtype)) as second_buffer,
        ):
            for top in range(0, self.height, step):
                first, second = first_buffer[: self.height - top], second_buffer[: self.height - top]
                mine.fill(self.first, self.row + top, self.column, first)
                theirs.fill(self.second, self.row + top, self.column, second)
                yield from (
                    (first[row : row + strip], second[row : row + strip]) for row in range(0, len(first), strip)
                )


def _tiles(first: Node, second: Node, threads: int) -> Iterator[_Tile]:
    """Yield bands of whole rows, or squares for a wide transposition, so that the reads of neither side are tiny."""
    rows, columns, size = first.rows, first.columns, max(first.dtype.size, second.dtype.size)
    turned = transposes(first) or transposes(second)
    values = (_TRANSPOSED_BYTES // threads if turned else _TILE_BYTES) // size
    height = min(rows, max(values // columns, math.isqrt(values) if turned else 1))
    width = min(columns, values // height)
    stored = (node for side in (first, second) for node in side.walk() if isinstance(node, Stored))
    remote = any(extent.file.path is None for node in stored for extent in node.extents)
    for row, column in product(range(0, rows, height), range(0, columns, width)):
        yield _Tile(first, second, row, column, min(height, rows - row), min(width, columns - column), turned or remote)


def read_strips(tensor: LazyTensor) -> Iterator[Bits]:
    """Yield the tensor's bits in order, a few rows at a time."""
    node = tensor.node
    height = max(_TILE_BYTES // FLOAT32.size // max(node.columns, 1), 1)
    with Evaluator() as evaluator:
        for row in range(0, node.rows, height):
            yield evaluator.rectangle(node, row, 0, min(height, node.rows - row), node.columns)


def first_difference(first: LazyTensor, second: LazyTensor) -> int | None:
    """Return the row-major index of the first value whose bits differ, in tensors of the same shape and type."""
    start = 0
    for mine, theirs in zip(read_strips(first), read_strips(second), strict=True):
        if not same_bits(mine, theirs):
            return start + int(np.argmax(mine != theirs))
        start += mine.size
    return None


def is_zero(tensor: LazyTensor) -> bool:
    floats = tensor.dtype.name in WEIGHT_TYPES
    return not any((decode(bits, tensor.dtype) if floats else bits).any() for bits in read_strips(tensor))
