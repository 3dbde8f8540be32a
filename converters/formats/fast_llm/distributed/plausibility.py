"""This module judges from the stored values which of several shard layouts are plausible.

A layout is contradicted wherever the values change sharply in what it takes to be the middle of a tensor, and wherever
it finds a norm's weights to be negative in large part. Only a few values around each disputed border are read.
"""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from blockport.converters.core.checkpoint import Weights
from blockport.converters.io.files import Extent, SourceFile
from blockport.converters.tensors.casts import Floats
from blockport.converters.tensors.dtypes import DType
from blockport.converters.tensors.evaluate import Evaluator
from blockport.converters.tensors.lazy import LazyTensor

_SAMPLE = 256
_SHARP = 0.5
"""The two sides of a border differ if their distributions are this far apart. Rows of one matrix stay well below."""
_CHANCE = 1e-4
_NEGATIVE_SHARE = 0.2


@dataclass
class Objections:
    jumps: list[str] = field(default_factory=list)
    negative_norms: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.jumps) + len(self.negative_norms)

    def outweigh(self, other: "Objections") -> bool:
        """Trained tensors are not perfectly even, so a few objections against the true layout are normal."""
        return len(self) >= 3 * len(other) + 1

    def __str__(self) -> str:
        parts = []
        if self.jumps:
            parts.append(f"the values jump inside a tensor ({len(self.jumps)} in all, such as {self.jumps[0]})")
        if self.negative_norms:
            parts.append(
                f"a norm is largely negative ({len(self.negative_norms)} in all, such as {self.negative_norms[0]})"
            )
        return ", and ".join(parts) or "nothing in the values speaks against it"


def find_objections(candidates: Sequence[Weights], norm_weights: Sequence[Sequence[str]]) -> list[Objections]:
    """Each candidate is the same bytes cut into named tensors, with the names of those that scale a norm."""
    objections = [Objections() for _ in candidates]
    dtype = next(iter(candidates[0].values())).dtype
    with Evaluator() as evaluator:
        for inside in _sharp_borders(candidates, dtype, evaluator):
            for index, extent in inside.items():
                objections[index].jumps.append(extent.tensor.rpartition("/")[0])
        for tensors, names, found in zip(candidates, norm_weights, objections, strict=True):
            for name in names:
                disputed = any(other.get(name) != tensors[name] for other in candidates)
                if disputed and np.mean(evaluator.values(tensors[name]) < 0) > _NEGATIVE_SHARE:
                    found.negative_norms.append(name)
    return objections


def _sharp_borders(candidates: Sequence[Weights], dtype: DType, evaluator: Evaluator) -> Iterator[dict[int, Extent]]:
    """For each border of one candidate at which the values jump, yield the tensors that others run across it."""
    extents: dict[SourceFile, list[tuple[int, Extent]]] = defaultdict(list)
    for index, tensors in enumerate(candidates):
        for extent in (extent for tensor in tensors.values() for extent in tensor.extents()):
            extents[extent.file].append((index, extent))

    def read(file: SourceFile, start: int, end: int) -> Floats:
        return evaluator.values(
            LazyTensor.stored(((end - start) // dtype.size,), dtype, Extent(file, start, end - start, ""))
        )

    for file, found in extents.items():
        borders = sorted({end for _, extent in found for end in (extent.offset, extent.offset + extent.length)})
        crossing: dict[int, dict[int, Extent]] = defaultdict(dict)
        for index, extent in found:
            for number in range(
                bisect_right(borders, extent.offset), bisect_left(borders, extent.offset + extent.length)
            ):
                crossing[number][index] = extent
        reach = _SAMPLE * dtype.size
        for number, inside in crossing.items():
            before, border, after = borders[number - 1 : number + 2]
            if _differ(read(file, max(before, border - reach), border), read(file, border, min(after, border + reach))):
                yield inside


def _differ(left: Floats, right: Floats) -> bool:
    """Apply the two-sample Kolmogorov-Smirnov test."""
    left, right, both = np.sort(left), np.sort(right), np.concatenate([left, right])
    shares = [np.searchsorted(side, both, side="right") / len(side) for side in (left, right)]
    distance = float(np.abs(shares[0] - shares[1]).max())
    size = len(left) * len(right) / (len(left) + len(right))
    return distance >= _SHARP and 2 * math.exp(-2 * size * distance**2) < _CHANCE
