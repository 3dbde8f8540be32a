"""This module puts a tensor together from the chunks in which a distributed trainer saved it. It reads no values."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from blockport.converters.tensors.lazy import LazyTensor, concatenate, side_by_side
from blockport.errors import CheckpointError
from blockport.model.config.initialization import Shape


@dataclass(frozen=True, slots=True)
class Chunk:
    """A chunk is a box of a tensor's values, whose first value lies at `offset` in the whole tensor."""

    offset: tuple[int, ...]
    tensor: LazyTensor


class _BadCoverError(Exception):
    pass


def assemble(name: str, shape: Shape, chunks: Sequence[Chunk]) -> LazyTensor:
    """Join chunks, given in any order, which must hold each value of the tensor exactly once."""
    try:
        if not all(_is_inside(chunk, shape) for chunk in chunks):
            raise _BadCoverError
        return _join(shape, [chunk for chunk in chunks if chunk.tensor.size] or chunks[:1])
    except _BadCoverError:
        found = ", ".join(f"{list(chunk.tensor.shape)} at {list(chunk.offset)}" for chunk in chunks)
        raise CheckpointError(
            f"{name}: expected chunks that cover its shape {list(shape)} exactly once, found {found or 'none':.300}. "
            "Gather all the files of one save in this folder, and no others."
        ) from None


def _is_inside(chunk: Chunk, shape: Shape) -> bool:
    axes = zip(chunk.offset, chunk.tensor.shape, shape, strict=False)
    same_rank = len(chunk.offset) == len(chunk.tensor.shape) == len(shape)
    return same_rank and all(0 <= start <= whole - size for start, size, whole in axes)


def _join(shape: Shape, chunks: Sequence[Chunk]) -> LazyTensor:
    if len(chunks) == 1 and chunks[0].tensor.shape == shape:
        return chunks[0].tensor
    if len(chunks) < 2 or not shape:
        raise _BadCoverError
    if len(shape) > 1 and all(chunk.tensor.shape[:-1] == shape[:-1] for chunk in chunks):
        chunks = sorted(chunks, key=lambda chunk: chunk.offset)
        borders = list(accumulate((chunk.tensor.shape[-1] for chunk in chunks), initial=0))
        if borders != [*(chunk.offset[-1] for chunk in chunks), shape[-1]]:
            raise _BadCoverError
        return side_by_side([chunk.tensor for chunk in chunks]).reshape(shape)
    if any(chunk.tensor.shape[0] < shape[0] for chunk in chunks):
        return concatenate([_join((rows, *shape[1:]), slab) for rows, slab in _slabs(shape[0], chunks)])
    if len(shape) == 1:
        raise _BadCoverError
    # The chunks divide a middle axis. A lazy tensor joins only along its first and last, so each index goes by itself.
    layers = [_join(shape[1:], [_at(chunk, index) for chunk in chunks]) for index in range(shape[0])]
    return concatenate([layer.reshape((1, *shape[1:])) for layer in layers])


def _slabs(rows: int, chunks: Sequence[Chunk]) -> list[tuple[int, list[Chunk]]]:
    """Cut the first axis wherever a chunk starts or ends, and return the height and the chunks of each part."""
    spans = [(chunk.offset[0], chunk.offset[0] + chunk.tensor.shape[0]) for chunk in chunks]
    borders = sorted({0, rows}.union(*spans))
    slabs: list[tuple[int, list[Chunk]]] = [(end - start, []) for start, end in pairwise(borders)]
    for chunk, (start, end) in zip(chunks, spans, strict=True):
        for index in range(bisect_left(borders, start), bisect_left(borders, end)):
            height, slab = slabs[index]
            slab.append(Chunk((0, *chunk.offset[1:]), chunk.tensor.rows(borders[index] - start, height)))
    return slabs


def _at(chunk: Chunk, index: int) -> Chunk:
    return Chunk(chunk.offset[1:], chunk.tensor.rows(index, 1).reshape(chunk.tensor.shape[1:]))
