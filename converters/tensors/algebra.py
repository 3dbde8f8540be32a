"""These functions build expressions. Steps that only move values fuse or cancel, so a rename is a plain copy."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from blockport.converters.io.files import cut_extents, join_extents
from blockport.converters.tensors.dtypes import DType, common_type
from blockport.converters.tensors.nodes import (
    Axis,
    Cast,
    Constant,
    Gathered,
    Joined,
    Node,
    Stored,
    Transposed,
    Window,
)


def _other(axis: Axis) -> Axis:
    return 0 if axis else 1


def _resized(node: Node, axis: Axis, size: int) -> tuple[int, int, DType]:
    return (node.rows, size, node.dtype) if axis else (size, node.columns, node.dtype)


def overlaps(sizes: Iterable[int], start: int, size: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield (index, start in the part, start in the range, length) for each part that a range overlaps."""
    position = 0
    for index, length in enumerate(sizes):
        begin, end = max(start, position), min(start + size, position + length)
        if begin < end:
            yield index, begin - position, begin - start, end - begin
        position += length
        if position >= start + size:
            return


def cut(node: Node, axis: Axis, start: int, size: int) -> Node:
    if not 0 <= start < start + size <= node.size(axis):
        raise ValueError(f"Cannot take {size} from {start} along an axis of {node.size(axis)}.")
    if size == node.size(axis):
        return node
    header = _resized(node, axis, size)
    match node:
        case Stored() if axis == 0 or node.rows == 1:
            stride = node.dtype.size * (1 if axis else node.columns)
            return Stored(*header, tuple(cut_extents(node.extents, start * stride, size * stride)))
        case Constant():
            return Constant(*header, node.value)
        case Joined() if node.axis == axis:
            touched = overlaps((part.size(axis) for part in node.parts), start, size)
            return join([cut(node.parts[index], axis, begin, count) for index, begin, _, count in touched], axis)
        case Joined():
            return join([cut(part, axis, start, size) for part in node.parts], node.axis)
        case Window() if node.axis == axis:
            return Window(*header, node.source, axis, node.start + start)
        case Transposed():
            return transpose(cut(node.source, _other(axis), start, size))
        case Gathered() if axis == 0:
            return gather(node.source, node.order[start : start + size])
        case Cast():
            return cast(cut(node.source, axis, start, size), node.dtype)
    return Window(*header, node, axis, start)


def _merge(a: Node, b: Node, axis: Axis) -> Node | None:
    """Return a single node for two neighbours if they can be read as one, or else None."""
    size = a.size(axis) + b.size(axis)
    match a, b:
        case Stored(), Stored() if axis == 0 or a.rows == 1:
            return Stored(*_resized(a, axis, size), join_extents(a.extents, b.extents))
        case Window(), Window() if (a.source, a.axis, b.axis, a.start + a.size(axis)) == (
            b.source,
            axis,
            axis,
            b.start,
        ):
            return cut(a.source, axis, a.start, size)
        case Transposed(), Transposed():
            merged = _merge(a.source, b.source, _other(axis))
            return merged and transpose(merged)
    return None


def join(parts: Sequence[Node], axis: Axis) -> Node:
    """Concatenate along an axis. Parts of different types are widened to a type that holds them all."""
    if len({part.size(_other(axis)) for part in parts}) != 1:
        raise ValueError("The parts do not fit together.")
    dtype = common_type({part.dtype for part in parts})
    merged: list[Node] = []
    for whole in parts:
        for part in whole.parts if isinstance(whole, Joined) and whole.axis == axis else (whole,):
            part = cast(part, dtype)
            if merged and (both := _merge(merged[-1], part, axis)):
                merged[-1] = both
            else:
                merged.append(part)
    if len(merged) == 1:
        return merged[0]
    return Joined(*_resized(merged[0], axis, sum(part.size(axis) for part in merged)), tuple(merged), axis)


def transpose(node: Node) -> Node:
    match node:
        case Transposed():
            return node.source
        case Joined():
            return join([transpose(part) for part in node.parts], _other(node.axis))
        case Constant():
            return replace(node, rows=node.columns, columns=node.rows)
        case Stored() if 1 in (node.rows, node.columns):
            return replace(node, rows=node.columns, columns=node.rows)
    return Transposed(node.columns, node.rows, node.dtype, node)


def gather(node: Node, order: Sequence[int]) -> Node:
    if isinstance(node, Gathered):
        return gather(node.source, [node.order[row] for row in order])
    first, last = min(order), max(order)
    touched = cut(node, 0, first, last + 1 - first)
    order = tuple(row - first for row in order) if first else tuple(order)
    if order == tuple(range(touched.rows)):
        return touched
    return Gathered(len(order), node.columns, node.dtype, touched, order)


def cast(node: Node, dtype: DType) -> Node:
    """Cast before any join or transposition, so that rows are cast as they are read. Two casts never cancel."""
    if node.dtype == dtype:
        return node
    match node:
        case Constant(value=0 | 1) | Stored(extents=()):
            return replace(node, dtype=dtype)
        case Joined():
            return replace(node, dtype=dtype, parts=tuple(cast(part, dtype) for part in node.parts))
        case Transposed():
            return replace(node, dtype=dtype, source=cast(node.source, dtype))
    return Cast(node.rows, node.columns, dtype, node)


def flat_range(node: Node, start: int, size: int) -> list[Node]:
    """Cut a range of row-major values into up to three pieces: the end of a row, whole rows, the start of a row."""
    row, column = divmod(start, node.columns)
    pieces = []
    while size:
        if column or size < node.columns:
            piece = cut(cut(node, 0, row, 1), 1, column, min(size, node.columns - column))
        else:
            piece = cut(node, 0, row, size // node.columns)
        pieces.append(piece)
        row, column, size = row + piece.rows, 0, size - piece.rows * piece.columns
    return pieces
