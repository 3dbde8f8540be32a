"""This module cuts a file's content into pieces of work that each know their offset."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from blockport.converters.io.files import Extent
from blockport.converters.tensors.nodes import Flattened, Joined, Node, Stored, Transposed

Content = Sequence[bytes | Node]

TILE_BYTES = 4 << 20
LARGE_TILE_BYTES = 32 << 20
_WIDEST_BAND = 4
"""A transposition up to this many square tiles wide is cut into whole rows: short reads beat scattered writes."""


@dataclass(frozen=True, slots=True)
class Tile:
    node: Node
    row: int
    column: int
    height: int
    width: int

    @property
    def ends_its_rows(self) -> bool:
        return self.column + self.width == self.node.columns


Work = bytes | Extent | Tile


def content_size(content: Content) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in content)


def transposes(node: Node) -> bool:
    return any(isinstance(part, Transposed) for part in node.walk())


def cut(content: Content, copy_bytes: int, offset: int = 0) -> Iterator[tuple[int, Work]]:
    """Yield each piece of work with its offset, in order. Unchanged bytes come in ranges of at most `copy_bytes`."""
    for piece in content:
        match piece:
            case bytes():
                yield offset, piece
            case Joined(axis=0) | Flattened():
                yield from cut(piece.parts, copy_bytes, offset)
            case Stored():
                position = offset
                for extent in piece.extents:
                    for start in range(0, extent.length, copy_bytes):
                        length = min(copy_bytes, extent.length - start)
                        yield position + start, Extent(extent.file, extent.offset + start, length, "")
                    position += extent.length
            case _:
                for tile in _tiles(piece):
                    yield offset + (tile.row * piece.columns + tile.column) * piece.dtype.size, tile
        offset += content_size([piece])


def _tiles(node: Node) -> Iterator[Tile]:
    """Yield bands of whole rows, or squares for a wide transposition, so that neither reads nor writes are tiny."""
    if transposes(node):
        values = LARGE_TILE_BYTES // node.dtype.size
        side = math.isqrt(values)
        height = min(node.rows, values // node.columns if node.columns <= _WIDEST_BAND * side else side)
    else:
        values = TILE_BYTES // node.dtype.size
        height = min(node.rows, max(values // node.columns, 1))
    width = min(node.columns, values // height)
    for row in range(0, node.rows, height):
        for column in range(0, node.columns, width):
            yield Tile(node, row, column, min(height, node.rows - row), min(width, node.columns - column))
