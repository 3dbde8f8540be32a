"""A lazy tensor's expression is a tree of these nodes, each a matrix. `algebra` builds it and `evaluate` runs it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from blockport.converters.io.files import Extent
from blockport.converters.tensors.dtypes import DType
from blockport.model.config.initialization import InitializationConfig

Axis = Literal[0, 1]


@dataclass(frozen=True, slots=True)
class Node:
    rows: int
    columns: int
    dtype: DType

    def size(self, axis: Axis) -> int:
        return self.columns if axis else self.rows

    @property
    def nbytes(self) -> int:
        return self.rows * self.columns * self.dtype.size

    @property
    def children(self) -> tuple["Node", ...]:
        return ()

    def with_children(self, children: Sequence["Node"]) -> "Node":
        return self

    def walk(self) -> Iterator["Node"]:
        """Yield all nodes of the expression, inputs first."""
        for child in self.children:
            yield from child.walk()
        yield self


@dataclass(frozen=True, slots=True)
class Stored(Node):
    """The values lie in files, in row-major order."""

    extents: tuple[Extent, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Held(Node):
    """The values lie in memory, and `fetch` returns them as row-major bytes when they are needed."""

    fetch: Callable[[int, int], memoryview]
    """Its arguments are the first row and the number of rows."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__


@dataclass(frozen=True, slots=True)
class Constant(Node):
    value: float


@dataclass(frozen=True, slots=True)
class Drawn(Node):
    """The values are random. The same seed gives the same values however the matrix is cut into tiles."""

    initialization: InitializationConfig
    seed: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Composed(Node):
    parts: tuple[Node, ...]

    @property
    def children(self) -> tuple[Node, ...]:
        return self.parts

    def with_children(self, children: Sequence[Node]) -> Node:
        return replace(self, parts=tuple(children))


@dataclass(frozen=True, slots=True)
class Joined(Composed):
    axis: Axis


@dataclass(frozen=True, slots=True)
class Flattened(Composed):
    """This node is one column that holds each part's values in row-major order."""


@dataclass(frozen=True, slots=True)
class Derived(Node):
    source: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.source,)

    def with_children(self, children: Sequence[Node]) -> Node:
        return replace(self, source=children[0])


@dataclass(frozen=True, slots=True)
class Window(Derived):
    """This node is a slice of the source along one axis."""

    axis: Axis
    start: int


@dataclass(frozen=True, slots=True)
class Transposed(Derived):
    pass


@dataclass(frozen=True, slots=True)
class Gathered(Derived):
    """Row i is row `order[i]` of the source. This reorders rows or, with repeats, broadcasts them."""

    order: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Cast(Derived):
    pass


@dataclass(frozen=True, slots=True)
class Affine(Derived):
    scale: float
    shift: float


@dataclass(frozen=True, slots=True)
class LowRankSum(Derived):
    """The values are source + scale * up @ down."""

    up: Node
    down: Node
    scale: float

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.source, self.up, self.down)

    def with_children(self, children: Sequence[Node]) -> Node:
        return replace(self, source=children[0], up=children[1], down=children[2])


@dataclass(frozen=True, slots=True)
class BlockScaled(Derived):
    """Each block of the source is multiplied by its entry of `scales`. The last blocks may be cut short."""

    scales: Node
    block: tuple[int, int]

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.source, self.scales)

    def with_children(self, children: Sequence[Node]) -> Node:
        return replace(self, source=children[0], scales=children[1])
