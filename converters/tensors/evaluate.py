"""This module computes any rectangle of an expression, in strips that fit the processor's cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from blockport.converters.io.files import OpenFiles, cut_extents
from blockport.converters.tensors import algebra
from blockport.converters.tensors.casts import Bits, CastOverflowError, Floats, bits_type, decode, encode, recode
from blockport.converters.tensors.lazy import LazyTensor
from blockport.converters.tensors.nodes import (
    Affine,
    BlockScaled,
    Cast,
    Constant,
    Drawn,
    Flattened,
    Gathered,
    Held,
    Joined,
    LowRankSum,
    Node,
    Stored,
    Transposed,
    Window,
)
from blockport.errors import UsageError

_STRIP_VALUES = 1 << 17
_TRANSPOSE_ROWS = 256
_TRANSPOSE_COLUMNS = 8192
_CACHE_LINE = 64
_SKIPPABLE_BYTES = 16384
"""Reading past this many unwanted bytes of a row costs about as much as one more system call."""
_DRAW_VALUES = 1 << 18
"""Each group of rows with this many values has its own random stream, so changing it changes what a seed gives."""


def _strips(out: Bits, values: int = _STRIP_VALUES) -> Iterator[tuple[int, Bits]]:
    height = max(values // out.shape[1], 1)
    return ((top, out[top : top + height]) for top in range(0, len(out), height))


class Evaluator:
    """An evaluator holds open files and scratch buffers, so each thread needs its own."""

    def __init__(self, files: OpenFiles | None = None) -> None:
        self._files = files or OpenFiles()
        self._spare: list[NDArray[np.uint8]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._files.close()

    def bits(self, tensor: LazyTensor) -> Bits:
        return self.rectangle(tensor.node, 0, 0, tensor.node.rows, tensor.node.columns).reshape(tensor.shape)

    def rectangle(self, node: Node, row: int, column: int, height: int, width: int) -> Bits:
        out = np.empty((height, width), bits_type(node.dtype))
        if out.size:
            self.fill(node, row, column, out)
        return out

    def values(self, tensor: LazyTensor) -> Floats:
        return decode(self.bits(tensor), tensor.dtype)

    @contextmanager
    def scratch(self, rows: int, columns: int, dtype: np.dtype[Any]) -> Iterator[Bits]:
        """Lend a buffer. Buffers are reused, because fresh memory costs a page fault every 4 KiB."""
        size = rows * columns * dtype.itemsize
        buffer = self._spare.pop() if self._spare and self._spare[-1].size >= size else None
        if buffer is None:
            del self._spare[-1:]
            buffer = np.empty(size, np.uint8)
        try:
            yield buffer[:size].view(dtype).reshape(rows, columns)
        finally:
            self._spare.append(buffer)

    def fill(self, node: Node, row: int, column: int, out: Bits) -> None:
        """Write into `out` the rectangle of `node` whose corner is at (row, column)."""
        match node:
            case Stored():
                self._read(node, row, column, out)
            case Held():
                rows = np.frombuffer(node.fetch(row, len(out)), out.dtype).reshape(len(out), node.columns)
                out[...] = rows[:, column : column + out.shape[1]]
            case Window():
                start = (row, column + node.start) if node.axis else (row + node.start, column)
                self.fill(node.source, *start, out)
            case Joined():
                self._fill_joined(node, row, column, out)
            case Flattened():
                self._fill_flattened(node, row, out)
            case Transposed():
                self._fill_transposed(node, row, column, out)
            case Gathered():
                self._fill_gathered(node, row, column, out)
            case _:
                for top, strip in _strips(out, _DRAW_VALUES * 8 if isinstance(node, Drawn) else _STRIP_VALUES):
                    self._fill_computed(node, row + top, column, strip)

    def _read(self, node: Stored, row: int, column: int, out: Bits) -> None:
        height, width = out.shape
        stride = node.columns * out.itemsize
        if out.flags.c_contiguous and (width == node.columns or height == 1):
            into = out.reshape(-1).data.cast("B")
            for extent in cut_extents(node.extents, row * stride + column * out.itemsize, len(into)):
                self._files.read(extent.file, extent.offset, into[: extent.length])
                into = into[extent.length :]
        elif (node.columns - width) * out.itemsize > _SKIPPABLE_BYTES:
            self._read_lines(node, row, column, out)
        else:
            for top, strip in _strips(out, _STRIP_VALUES * 2 * width // node.columns):
                with self.scratch(len(strip), node.columns, out.dtype) as whole:
                    self._read(node, row + top, 0, whole)
                    strip[...] = whole[:, column : column + width]

    def _read_lines(self, node: Stored, row: int, column: int, out: Bits) -> None:
        stride = node.columns * out.itemsize
        start, *others = cut_extents(node.extents, row * stride, len(out) * stride)
        if others:
            for line in range(len(out)):
                self._read(node, row + line, column, out[line : line + 1])
        else:
            self._files.read_spaced(
                start.file, start.offset + column * out.itemsize, stride, [line.data for line in out]
            )

    def _fill_joined(self, node: Joined, row: int, column: int, out: Bits) -> None:
        sizes = (part.size(node.axis) for part in node.parts)
        for index, start, offset, size in algebra.overlaps(sizes, (row, column)[node.axis], out.shape[node.axis]):
            if node.axis:
                self.fill(node.parts[index], row, start, out[:, offset : offset + size])
            else:
                self.fill(node.parts[index], start, column, out[offset : offset + size])

    def _fill_flattened(self, node: Flattened, row: int, out: Bits) -> None:
        sizes = (part.rows * part.columns for part in node.parts)
        for index, start, offset, size in algebra.overlaps(sizes, row, len(out)):
            for piece in algebra.flat_range(node.parts[index], start, size):
                with self.scratch(piece.rows, piece.columns, out.dtype) as values:
                    self.fill(piece, 0, 0, values)
                    out[offset : offset + values.size] = values.reshape(-1, 1)
                offset += values.size

    def _fill_transposed(self, node: Transposed, row: int, column: int, out: Bits) -> None:
        for top in range(0, len(out), _TRANSPOSE_COLUMNS):
            band = out[top : top + _TRANSPOSE_COLUMNS]
            step = max(_TRANSPOSE_ROWS, _STRIP_VALUES // len(band))
            for left in range(0, out.shape[1], step):
                block = band[:, left : left + step]
                # Rows a power of two apart share their cache sets. Spacing them out makes this four times as fast.
                with self.scratch(block.shape[1], len(block) + _CACHE_LINE // out.itemsize, out.dtype) as spaced:
                    rows = spaced[:, : len(block)]
                    self.fill(node.source, column + left, row + top, rows)
                    block[...] = rows.T

    def _fill_gathered(self, node: Gathered, row: int, column: int, out: Bits) -> None:
        for top, strip in _strips(out, 4 * _STRIP_VALUES):
            order = np.array(node.order[row + top : row + top + len(strip)])
            first, span = int(order.min()), int(np.ptp(order)) + 1
            if span * out.shape[1] <= 16 * _STRIP_VALUES:
                with self.scratch(span, out.shape[1], out.dtype) as rows:
                    self.fill(node.source, first, column, rows)
                    strip[...] = rows[order - first]
            else:
                for line, source_row in enumerate(order.tolist()):
                    self.fill(node.source, source_row, column, strip[line : line + 1])

    def _fill_computed(self, node: Node, row: int, column: int, out: Bits) -> None:
        try:
            if isinstance(node, Cast):
                with self.scratch(len(out), out.shape[1], bits_type(node.source.dtype)) as bits:
                    self.fill(node.source, row, column, bits)
                    recode(bits, node.source.dtype, node.dtype, out)
            else:
                encode(self._compute(node, row, column, len(out), out.shape[1]), node.dtype, out)
        except CastOverflowError as error:
            names = ", ".join(LazyTensor((), node).sources()) or "A new tensor"
            raise UsageError(
                f"{names} holds the value {error.args[0]:g}, which overflows {node.dtype}. Choose a wider dtype."
            ) from None

    def _compute(self, node: Node, row: int, column: int, height: int, width: int) -> Floats:
        match node:
            case Constant():
                return np.full((height, width), node.value)
            case Affine():
                return self._doubles(node.source, row, column, height, width) * node.scale + node.shift
            case LowRankSum():
                up = self._doubles(node.up, row, 0, height, node.up.columns)
                down = self._doubles(node.down, 0, column, node.down.rows, width)
                return self._doubles(node.source, row, column, height, width) + node.scale * (up @ down)
            case BlockScaled():
                return self._scaled(node, row, column, height, width)
            case Drawn():
                return _draw(node, row, height)[:, column : column + width]
        raise TypeError(f"Unknown node {type(node).__name__}.")

    def _scaled(self, node: BlockScaled, row: int, column: int, height: int, width: int) -> Floats:
        rows = np.arange(row, row + height) // node.block[0]
        columns = np.arange(column, column + width) // node.block[1]
        top, left = int(rows[0]), int(columns[0])
        grid = self.rectangle(node.scales, top, left, int(rows[-1]) - top + 1, int(columns[-1]) - left + 1)
        scales = decode(grid, node.scales.dtype).astype(np.float32)
        if scales.shape[1] > 1:
            scales = scales.take(columns - left, axis=1)
        with self.scratch(height, width, bits_type(node.source.dtype)) as bits:
            self.fill(node.source, row, column, bits)
            return decode(bits, node.source.dtype) * scales.take(rows - top, axis=0)

    def _doubles(self, node: Node, row: int, column: int, height: int, width: int) -> NDArray[np.float64]:
        with self.scratch(height, width, bits_type(node.dtype)) as bits:
            self.fill(node, row, column, bits)
            return decode(bits, node.dtype).astype(np.float64)


def _draw(node: Drawn, row: int, height: int) -> Floats:
    run = max(_DRAW_VALUES // node.columns, 1)
    runs = [
        node.initialization.sample(
            (min(run, node.rows - index * run), node.columns), np.random.default_rng([*node.seed, index])
        )
        for index in range(row // run, (row + height - 1) // run + 1)
    ]
    return np.concatenate(runs)[row % run : row % run + height]
