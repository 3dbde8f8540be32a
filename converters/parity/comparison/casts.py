"""This module tells a cast to a narrower dtype from a fault.

Where a narrow value is exactly the rounding of the other side's value, it is given its lost digits back. Nothing else
changes, so a wrong value stays wrong, and both sides can then be compared as tightly as if there had been no cast. A
setting may have been folded in before the rounding; the two configs say which factors are possible.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor

from blockport.converters.core.checkpoint import Weights
from blockport.converters.parity.comparison.error_metrics import EPSILON
from blockport.converters.parity.comparison.folds import factor_ratios
from blockport.converters.parity.execution.parts import C, Part
from blockport.converters.runtime.weights import read_rows, row_ranges
from blockport.converters.tensors.compare import is_zero
from blockport.converters.tensors.dtypes import FLOAT32, DType
from blockport.converters.tensors.lazy import LazyTensor
from blockport.converters.tensors.nodes import Held

_SAMPLE_VALUES = 1 << 14
_STRIP_VALUES = 1 << 18


@dataclass(frozen=True)
class _Relation:
    """A relation claims that `rounded` is `exact * scale + shift`, rounded to the dtype of `rounded`."""

    exact: LazyTensor
    rounded: LazyTensor
    scale: float = 1.0
    shift: float = 0.0

    @property
    def loses_digits(self) -> bool:
        changed = (self.scale, self.shift) != (1, 0) or self.exact.dtype != self.rounded.dtype
        return changed and self.rounded.dtype.size < FLOAT32.size

    def compare(self, exact: Tensor, rounded: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values before rounding, and the mask of those that round to the stored ones."""
        both_nan = exact.isnan() & rounded.isnan()
        if (self.scale, self.shift) == (1, 0):
            return exact.float(), (exact.to(rounded.dtype) == rounded) | both_nan
        scaled = exact.double() * self.scale
        values = scaled + self.shift
        # A fold is computed in float32, maybe in steps, and its last digit can tip the rounding.
        slack = 2 * EPSILON * (scaled.abs() + abs(self.shift))
        low, high = ((values + sign * slack).to(rounded.dtype) for sign in (-1, 1))
        return values.float(), ((low <= rounded) & (rounded <= high)) | (values == rounded) | both_nan

    def _rows(self, start: int, count: int) -> tuple[Tensor, Tensor]:
        return read_rows(self.exact, start, count), read_rows(self.rounded, start, count)

    def holds(self) -> bool:
        ranges = row_ranges(self.exact, _STRIP_VALUES)
        return all(bool(self.compare(*self._rows(start, count))[1].all()) for start, count in ranges)

    def restored(self) -> LazyTensor:
        """Return the rounded tensor in float32, with the exact value wherever the relation holds."""
        rows, columns = self.rounded.node.rows, self.rounded.node.columns
        height = max(_STRIP_VALUES // columns, 1)

        def fetch(start: int, count: int) -> memoryview:
            out = torch.empty(count, columns, dtype=torch.float32)
            for top in range(0, count, height):
                exact, rounded = self._rows(start + top, min(height, count - top))
                values, explained = self.compare(exact, rounded)
                out[top : top + height] = torch.where(explained, values, rounded.float())
            return out.view(-1).view(torch.uint8).numpy().data

        return LazyTensor(self.rounded.shape, Held(rows, columns, FLOAT32, fetch))


def _relate(first: LazyTensor, second: LazyTensor, ratios: Sequence[float]) -> _Relation | None:
    """Find the relation that explains the most values of a sample, or None if none explains half of them."""
    if first.shape != second.shape:
        return None
    count = min(max(_SAMPLE_VALUES // first.node.columns, 8), first.node.rows)
    samples = [read_rows(tensor, (first.node.rows - count) // 2, count) for tensor in (first, second)]
    best, best_share = None, 0.499
    for (exact, rounded), sample in (((first, second), samples), ((second, first), samples[::-1])):
        for scale, shift in _folds(ratios, vector=len(first.shape) == 1):
            relation = _Relation(exact, rounded, scale, shift)
            if (share := float(relation.compare(*sample)[1].double().mean())) == 1:
                return relation
            if share > best_share:
                best, best_share = relation, share
    return best


def _folds(ratios: Sequence[float], vector: bool) -> Iterator[tuple[float, float]]:
    """Yield each scale and shift that a conversion may have folded into a tensor."""
    for powers in product((0, 1, -1), repeat=len(ratios)):
        scale = math.prod(ratio**power for ratio, power in zip(ratios, powers, strict=True))
        # A norm's weight may be zero-centred on neither side, on one, or on both.
        yield from ((scale, shift) for shift in (dict.fromkeys((0, scale, -1, scale - 1)) if vector else (0,)))


def _ratios(first: Part[C], second: Part[C], others: Sequence[float]) -> list[float]:
    return [*factor_ratios(first, second), *(ratio for ratio in others if ratio != 1)]


def undo_cast(first: Part[C], second: Part[C], ratios: Sequence[float] = ()) -> tuple[Part[C], Part[C], set[DType]]:
    """Return both parts with any cast between them undone, and the dtypes that the cast rounded to.

    `ratios` are factors from outside these parts that their tensors may have absorbed.
    """
    sides = dict(first.tensors), dict(second.tensors)
    types: set[DType] = set()
    if all(tensor.dtype.size >= FLOAT32.size for side in sides for tensor in side.values()):
        return first, second, types
    ratios = _ratios(first, second, ratios)
    unrelated = dict(first.tensors), dict(second.tensors)
    for name in first.tensors.keys() & second.tensors.keys():
        if relation := _relate(first.tensors[name], second.tensors[name], ratios):
            del unrelated[0][name], unrelated[1][name]
            if relation.loses_digits:
                sides[relation.rounded is second.tensors[name]][name] = relation.restored()
                types.add(relation.rounded.dtype)
    # Values that moved to another name or place cannot be restored, but rounding them on both sides does as well.
    for wide, narrow in ((0, 1), (1, 0)):
        if dtype := _narrowest(unrelated[narrow]):
            for name, tensor in unrelated[wide].items():
                if tensor.dtype != dtype and (tensor.dtype.size > dtype.size or wide == 0):
                    sides[wide][name] = tensor.cast(dtype)
                    types.add(dtype)
    return replace(first, tensors=sides[0]), replace(second, tensors=sides[1]), types


def _narrowest(tensors: Weights) -> DType | None:
    return next((each.dtype for each in tensors.values() if each.dtype.size < FLOAT32.size and not is_zero(each)), None)


def differing_tensors(first: Part[C], second: Part[C], ratios: Sequence[float] = ()) -> list[str]:
    """Name the tensors that differ by more than a cast, a folded setting or an added tensor of zeros."""
    ratios = _ratios(first, second, ratios)

    def same(name: str) -> bool:
        found = [part.tensors[name] for part in (first, second) if name in part.tensors]
        if len(found) == 1:
            return is_zero(found[0])
        relation = _relate(found[0], found[1], ratios)
        return relation is not None and relation.holds()

    names = second.names | first.names
    return [names[name] for name in first.tensors | second.tensors if not same(name)]
