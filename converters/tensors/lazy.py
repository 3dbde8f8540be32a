"""A lazy tensor is a shape and an expression over byte ranges. Nothing is read until it is written or evaluated."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from blockport.converters.io.files import Extent
from blockport.converters.tensors import algebra
from blockport.converters.tensors.dtypes import BFLOAT16, FLOAT32, DType, common_type
from blockport.converters.tensors.nodes import (
    Affine,
    BlockScaled,
    Cast,
    Constant,
    Drawn,
    Flattened,
    Gathered,
    Joined,
    LowRankSum,
    Node,
    Stored,
    Transposed,
    Window,
)
from blockport.model.config.initialization import InitializationConfig, Shape


def matrix_shape(shape: Shape) -> tuple[int, int]:
    """Return the shape as that of a matrix whose columns are the last axis. A vector becomes one column."""
    return (math.prod(shape), 1) if len(shape) < 2 else (math.prod(shape[:-1]), shape[-1])


@dataclass(frozen=True, slots=True)
class LazyTensor:
    shape: Shape
    node: Node

    @classmethod
    def stored(cls, shape: Shape, dtype: DType, *extents: Extent) -> "LazyTensor":
        return cls(shape, Stored(*matrix_shape(shape), dtype, extents))

    @classmethod
    def constant(cls, shape: Shape, dtype: DType, value: float = 0.0) -> "LazyTensor":
        return cls(shape, Constant(*matrix_shape(shape), dtype, value))

    @classmethod
    def drawn(cls, shape: Shape, initialization: InitializationConfig, seed: tuple[int, ...]) -> "LazyTensor":
        return cls(shape, Drawn(*matrix_shape(shape), FLOAT32, initialization, seed))

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.node.nbytes

    def reshape(self, shape: Shape) -> "LazyTensor":
        """Regroup the leading axes. Only values that lie in files can also change their last axis."""
        rows, columns = matrix_shape(shape)
        if (rows, columns) == (self.node.rows, self.node.columns):
            return LazyTensor(shape, self.node)
        if rows * columns != self.size or not isinstance(self.node, Stored | Constant):
            raise ValueError(f"Cannot reshape {self.shape} to {shape}.")
        return LazyTensor(shape, replace(self.node, rows=rows, columns=columns))

    def rows(self, start: int, count: int) -> "LazyTensor":
        """Return a slice of the first axis."""
        unit = self.node.rows // self.shape[0]
        return LazyTensor((count, *self.shape[1:]), algebra.cut(self.node, 0, start * unit, count * unit))

    def split(self, sizes: Sequence[int]) -> list["LazyTensor"]:
        return [self.rows(start, size) for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False)]

    def transpose(self) -> "LazyTensor":
        rows, columns = self.shape
        return LazyTensor((columns, rows), algebra.transpose(self.node))

    def take(self, order: Sequence[int]) -> "LazyTensor":
        """Select rows of a matrix, or entries of a vector, in this order."""
        return LazyTensor((len(order), *self.shape[1:]), algebra.gather(self.node, order))

    def cast(self, dtype: DType) -> "LazyTensor":
        return LazyTensor(self.shape, algebra.cast(self.node, dtype))

    def affine(self, scale: float = 1.0, shift: float = 0.0) -> "LazyTensor":
        """Return scale * self + shift, in float32 wherever the tensor's own type would round."""
        if (scale, shift) == (1, 0):
            return self
        exact = self.dtype == BFLOAT16 and not shift and math.frexp(scale)[0] == 0.5
        dtype = self.dtype if exact else common_type({self.dtype, FLOAT32})
        return LazyTensor(self.shape, Affine(self.node.rows, self.node.columns, dtype, self.node, scale, shift))

    def plus_low_rank(self, up: "LazyTensor", down: "LazyTensor", scale: float) -> "LazyTensor":
        header = self.node.rows, self.node.columns, common_type({self.dtype, FLOAT32})
        return LazyTensor(self.shape, LowRankSum(*header, self.node, up.node, down.node, scale))

    def times_blocks(self, scales: "LazyTensor", block: tuple[int, int]) -> "LazyTensor":
        """Multiply each block of so many rows and columns by its scale, in float32."""
        header = self.node.rows, self.node.columns, FLOAT32
        return LazyTensor(self.shape, BlockScaled(*header, self.node, scales.node, block))

    def extents(self) -> list[Extent]:
        return [extent for node in self.node.walk() if isinstance(node, Stored) for extent in node.extents]

    def sources(self) -> list[str]:
        """Return the names of the source tensors that this one reads."""
        return list(dict.fromkeys(extent.tensor for extent in self.extents()))

    @property
    def absorbs_a_setting(self) -> bool:
        """This is true if a scale, a shift or a low-rank adapter has been folded into the values."""
        return any(isinstance(node, Affine | LowRankSum) for node in self.node.walk())

    def operations(self) -> list[str]:
        return list(dict.fromkeys(text for node in self.node.walk() if (text := _describe(node))))


def concatenate(parts: Sequence[LazyTensor]) -> LazyTensor:
    """Join along the first axis."""
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return LazyTensor(shape, algebra.join([part.node for part in parts], 0))


def side_by_side(parts: Sequence[LazyTensor]) -> LazyTensor:
    """Join matrices along the second axis."""
    node = algebra.join([part.node for part in parts], 1)
    return LazyTensor((node.rows, node.columns), node)


def flatten(parts: Sequence[LazyTensor], start: int, size: int) -> LazyTensor:
    """Flatten and concatenate the parts, and return `size` values of the result from `start` on."""
    dtype = common_type({part.dtype for part in parts})
    pieces = [
        algebra.cast(piece, dtype)
        for index, begin, _, count in algebra.overlaps((part.size for part in parts), start, size)
        for piece in algebra.flat_range(parts[index].node, begin, count)
    ]
    return LazyTensor((size,), Flattened(size, 1, dtype, tuple(pieces)))


def _describe(node: Node) -> str | None:
    match node:
        case Joined() | Flattened():
            return "concatenate"
        case Window():
            return "slice"
        case Transposed():
            return "transpose"
        case Gathered():
            return "reorder rows" if node.rows <= node.source.rows else "broadcast"
        case Cast():
            return f"cast to {node.dtype}"
        case Constant():
            return f"fill with {node.value:g}"
        case Drawn():
            return "initialise"
        case Affine():
            return f"multiply by {node.scale:g}" + (f" and add {node.shift:g}" if node.shift else "")
        case BlockScaled():
            return f"widen from {node.source.dtype} by its scales"
        case LowRankSum():
            return "add a low-rank product"
    return None
