"""This module finds each parameter in the ranks' flat shards, without reading any values."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from blockport.converters.core.checkpoint import Weights
from blockport.converters.formats.fast_llm.distributed.layout import Group, Layout, Member
from blockport.converters.formats.fast_llm.metadata import WEIGHTS
from blockport.converters.io.files import Extent
from blockport.converters.tensors.algebra import overlaps
from blockport.converters.tensors.lazy import LazyTensor
from blockport.converters.tensors.shards import Chunk, assemble


def _placed_groups(layout: Layout, shard: str) -> Iterator[tuple[int, int, Group]]:
    """Yield each group once, with the pipeline rank that owns it and its start in that rank's shard."""
    for pipeline in range(layout.parallelism.pipeline):
        start = 0
        for stage, group in layout.groups(pipeline, frozen=shard == WEIGHTS):
            if stage.owner == pipeline:
                yield pipeline, start, group
            start += group.slice_size


def named_tensors(layout: Layout, shard: str, ranks: list[LazyTensor]) -> Weights:
    """`ranks` holds this shard as each rank stores it. A frozen parameter has no Adam state, which reads as zeros."""
    parallelism, dtype = layout.parallelism, ranks[0].dtype
    whole = [tensor.extents()[0] for tensor in ranks]
    tensors: Weights = {}

    def local(member: Member, group: Group, start: int, tensor_rank: int, pipeline: int) -> LazyTensor:
        first = member.offset // group.slice_size
        touched = overlaps(
            [group.slice_size] * (parallelism.data - first), member.offset % group.slice_size, member.size
        )
        extents: list[Extent] = []
        for data, begin, _, size in touched:
            extent = whole[parallelism.rank(tensor_rank, first + data, pipeline)]
            offset, name = extent.offset + (start + begin) * dtype.size, f"{member.parameter.stored}/{shard}"
            extents.append(replace(extent, offset=offset, length=size * dtype.size, tensor=name))
        return LazyTensor.stored(member.shape, dtype, *extents)

    for pipeline, start, group in _placed_groups(layout, shard):
        for member in group.members:
            copies = parallelism.tensor if member.split else 1
            pieces = [local(member, group, start, rank, pipeline) for rank in range(copies)]
            tensors[member.parameter.stored] = _merge(member, pieces)
    for stage in layout.stages:
        for member in (member for group in stage.groups for member in group.members):
            tensors.setdefault(member.parameter.stored, LazyTensor.constant(member.parameter.shape, dtype))
    return tensors


def _merge(member: Member, pieces: list[LazyTensor]) -> LazyTensor:
    """Join the pieces of the tensor-parallel ranks, each of which holds an equal share of every section."""
    if member.split is None:
        return pieces[0]
    shape, chunks = member.parameter.shape, []
    if member.split.axis == 1:
        chunks = [Chunk((0, rank * piece.shape[1]), piece) for rank, piece in enumerate(pieces)]
    else:
        shares, row = [size // len(pieces) for size in member.split.sections], 0
        for part in chain(*zip(*(piece.split(shares) for piece in pieces), strict=True)):
            chunks.append(Chunk((row, *[0] * len(shape[1:])), part))
            row += part.shape[0]
    return assemble(member.parameter.stored, shape, chunks)
