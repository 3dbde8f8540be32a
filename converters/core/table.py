"""A table states how a format's tensors are cut from the native ones. It serves both reading and writing."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from blockport.converters.core.checkpoint import Weights
from blockport.converters.core.display import some
from blockport.converters.io.files import ONE_SAVE
from blockport.converters.tensors.dtypes import WEIGHT_TYPES
from blockport.converters.tensors.lazy import LazyTensor, concatenate, matrix_shape
from blockport.errors import CheckpointError
from blockport.model.config import ModelConfig
from blockport.model.config.base import nearest
from blockport.model.config.initialization import Shape

_Span = tuple[int, int]
"""A span is a first row and a number of rows."""
_FEW_SPANS = 32


@dataclass(frozen=True, slots=True)
class Piece:
    """A piece is a run of rows of a native tensor, seen as a matrix whose columns are its last axis."""

    name: str
    start: int
    rows: int
    columns: int
    transposed: bool = False

    @property
    def stored_shape(self) -> tuple[int, int]:
        return (self.columns, self.rows) if self.transposed else (self.rows, self.columns)

    def part(self, index: int, count: int) -> "Piece":
        """Return one of `count` equal parts."""
        rows = self.rows // count
        # This runs for every expert, and `replace` is several times slower.
        return Piece(self.name, self.start + index * rows, rows, self.columns, self.transposed)

    def flipped(self) -> "Piece":
        return replace(self, transposed=True)


@dataclass(frozen=True, slots=True)
class Link:
    """A link makes one stored tensor by stacking pieces, and then perhaps transposing the result."""

    stored: str
    shape: Shape
    pieces: tuple[Piece, ...]
    transposed: bool


class Table:
    def __init__(self, config: ModelConfig) -> None:
        self.shapes = {name: spec.shape for name, spec in config.tensors().items()}
        self.links: dict[str, Link] = {}

    def whole(self, name: str) -> Piece:
        return Piece(name, 0, *matrix_shape(self.shapes[name]))

    def add(self, stored: str, *parts: str | Piece, transposed: bool = False) -> bool:
        """Link a stored tensor to native ones. If the config has no such tensor, nothing is added."""
        if any(isinstance(part, str) and part not in self.shapes for part in parts):
            return False
        pieces = tuple(self.whole(part) if isinstance(part, str) else part for part in parts)
        rows, columns = sum(piece.stored_shape[0] for piece in pieces), pieces[0].stored_shape[1]
        native = self.shapes[pieces[0].name]
        shape: Shape
        if transposed:
            shape = (columns, rows)
        elif len(native) == 1:
            shape = (rows,)
        elif all(isinstance(part, str) for part in parts):
            shape = (rows // math.prod(native[1:-1]), *native[1:])
        else:
            shape = (rows, columns)
        self.links[stored] = Link(stored, shape, pieces, transposed)
        return True

    def add_below(self, stored: str, native: str) -> None:
        """Link the weight and the bias of a stored module to those of a native one."""
        for suffix in (".weight", ".bias"):
            self.add(stored + suffix, native + suffix)

    def unlinked(self) -> list[str]:
        linked = {piece.name for link in self.links.values() for piece in link.pieces}
        return [name for name in self.shapes if name not in linked]

    def export(self, tensors: Mapping[str, LazyTensor]) -> Weights:
        wanted: dict[str, set[_Span]] = defaultdict(set)
        for piece in (piece for link in self.links.values() for piece in link.pieces):
            wanted[piece.name].add((piece.start, piece.rows))
        cuts = {
            name: _cut_rows(tensors[name].reshape(matrix_shape(tensors[name].shape)), sorted(spans))
            for name, spans in wanted.items()
        }
        stored = {}
        for link in self.links.values():
            parts = []
            for piece in link.pieces:
                part = cuts[piece.name][piece.start, piece.rows]
                parts.append(part.transpose() if piece.transposed else part)
            joined = concatenate(parts)
            stored[link.stored] = (joined.transpose() if link.transposed else joined).reshape(link.shape)
        return stored

    def restore(self, stored: Mapping[str, LazyTensor], where: object) -> Weights:
        require_tensors(stored, {name: link.shape for name, link in self.links.items()}, where)
        found: dict[str, dict[int, LazyTensor]] = {name: {} for name in self.shapes}
        for link in self.links.values():
            sizes = [piece.stored_shape[0] for piece in link.pieces]
            joined = stored[link.stored].transpose() if link.transposed else stored[link.stored]
            parts = joined.reshape((sum(sizes), link.pieces[0].stored_shape[1])).split(sizes)
            for piece, part in zip(link.pieces, parts, strict=True):
                found[piece.name][piece.start] = part.transpose() if piece.transposed else part
        return {
            name: concatenate([parts[start] for start in sorted(parts)]).reshape(self.shapes[name])
            for name, parts in found.items()
        }


def _cut_rows(matrix: LazyTensor, spans: list[_Span], offset: int = 0) -> dict[_Span, LazyTensor]:
    """Cut sorted spans from a matrix whose first row is `offset`.

    Each cut walks all the parts of the matrix, which may be a stack of hundreds of experts, so it is halved first.
    """
    if len(spans) <= _FEW_SPANS:
        return {(start, rows): matrix.rows(start - offset, rows) for start, rows in spans}
    cuts: dict[_Span, LazyTensor] = {}
    for half in (spans[: len(spans) // 2], spans[len(spans) // 2 :]):
        start, end = half[0][0], max(map(sum, half))
        cuts |= _cut_rows(matrix.rows(start - offset, end - start), half, start)
    return cuts


def file_of(tensor: LazyTensor, otherwise: object) -> object:
    extents = tensor.extents()
    return extents[0].file if extents else otherwise


def require_tensors(stored: Mapping[str, LazyTensor], expected: Mapping[str, Shape], where: object) -> None:
    """Refuse unless the stored tensors are exactly the expected ones. `where` is the file that holds the config."""
    missing = [name for name in expected if name not in stored]
    if unknown := [name for name in stored if name not in expected]:
        hint = f" The config calls for {nearest(unknown[0], missing[:1000])}, which is missing." if missing else ""
        raise CheckpointError(
            f"{file_of(stored[unknown[0]], where)}: expected only tensors that the config describes, "
            f"found {some(unknown)}.{hint} {ONE_SAVE}"
        )
    if missing:
        raise CheckpointError(
            f"{where}: expected {some(f'{name} of shape {list(expected[name])}' for name in missing)}, "
            f"but found no such tensor in any weight file. {ONE_SAVE}"
        )
    for name, shape in expected.items():
        tensor = stored[name]
        if tensor.shape != shape:
            raise CheckpointError(
                f"{file_of(tensor, where)}: expected {name} of shape {list(shape)}, found {list(tensor.shape)}. "
                f"{ONE_SAVE}"
            )
        if tensor.dtype.name not in WEIGHT_TYPES:
            raise CheckpointError(
                f"{file_of(tensor, where)}: expected {name} in one of {', '.join(WEIGHT_TYPES)}, "
                f"found {tensor.dtype}. Quantised weights cannot be converted. "
                "Convert the model that they were made from."
            )
