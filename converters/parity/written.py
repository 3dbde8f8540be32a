"""This module compares the values in an output's files with those that were planned, bit for bit and without torch.

A cast or a folded setting makes the two models differ by rounding, in which a flipped bit could hide. The plan says
exactly what each byte must be.
"""

from collections.abc import Iterable, Mapping

from blockport.converters.containers.registry import read_container
from blockport.converters.core.checkpoint import Checkpoint, Weights
from blockport.converters.core.report import Check
from blockport.converters.io.files import Extent
from blockport.converters.io.source import Source
from blockport.converters.parity.comparison.findings import Location
from blockport.converters.parity.comparison.identity import Pairing
from blockport.converters.tensors.compare import Pair, compare_bits, first_difference
from blockport.converters.tensors.coverage import Coverage
from blockport.converters.tensors.lazy import LazyTensor
from blockport.converters.tensors.nodes import LowRankSum


def find_miswritten(
    planned: Mapping[str, Weights],
    folder: Source,
    written: Checkpoint,
    pairings: list[Pairing],
    proven: Iterable[LazyTensor],
) -> Check | None:
    """Return a failed `tensors` check if a value in `folder` is not the one that `planned` gives for its file.

    `written` was read from that folder. Its `proven` tensors are known to be right, so they are not read again.
    """
    right = {id(tensor) for tensor in proven}
    everything = [tensor for group in (written.tensors, *written.moments.values()) for tensor in group.values()]
    covered = Coverage(extent for tensor in everything if id(tensor) in right for extent in tensor.extents())
    # A slice of columns lists its whole matrix, so a stored tensor is proven only if all that is read from it is.
    doubted = {
        (each.file, each.tensor) for tensor in everything if id(tensor) not in right for each in tensor.extents()
    }
    pairs: dict[tuple[str, str], Pair] = {}
    for file, tensors in planned.items():
        for name, found in read_container(folder / file).tensors.items():
            known = all(covered.holds(each) and (each.file, each.tensor) not in doubted for each in found.extents())
            # The last digit of a matrix product depends on how it is cut into tiles.
            if not known and not any(isinstance(node, LowRankSum) for node in tensors[name].node.walk()):
                pairs[file, name] = tensors[name], found
    for ((file, name), (expected, found)), result in zip(pairs.items(), compare_bits([*pairs.values()]), strict=True):
        if result.changed:
            detail = f"{name} in {file} differs from what was to be written in {result.changed:,} of its values."
            (extent,) = found.extents()
            offset = extent.offset + (first_difference(expected, found) or 0) * found.dtype.size
            location, names = _owner(Extent(extent.file, offset, 1, extent.tensor), written, pairings)
            detail += f" The first belongs to {location}." if location else ""
            return Check(
                status="failed",
                detail=f"{detail} Check the disk and the memory, and convert again.",
                side="other",
                stack=location and location.stack,
                first_block=location and location.block,
                sublayer=location and location.sublayer,
                tensors=names,
            )
    return None


def _owner(byte: Extent, written: Checkpoint, pairings: list[Pairing]) -> tuple[Location | None, list[str]]:
    """Find the first part, and its tensors, that are read from this byte. Padding belongs to none."""
    groups = {"": written.tensors} | {f"/{moment}": tensors for moment, tensors in written.moments.items()}
    for pairing in pairings:
        names = [
            name + suffix
            for name in (pairing.second.names.values() if pairing.second else ())
            for suffix, tensors in groups.items()
            if Coverage(tensors[name].extents()).holds(byte)
        ]
        if names:
            return pairing.location, names
    return None, []
