"""This module measures how far apart the values of two tensors are, a strip at a time."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from blockport.converters.tensors.casts import Bits, CastOverflowError, decode, recode
from blockport.converters.tensors.compare import Pair, map_strips, same_bits
from blockport.converters.tensors.dtypes import BFLOAT16, FLOAT16, DType
from blockport.converters.tensors.nodes import Affine, Stored

Doubles = NDArray[np.float64]

_FOLD_ROUNDING = 2**-22
"""A fold rounds to float32, which may happen twice on each side."""
_HALF_STEP = {BFLOAT16: 2**-8, FLOAT16: 2**-11}
_FLOAT16_FLOOR = 2**-25
"""Near zero, float16 rounds by up to this much however small the value is."""


@dataclass(frozen=True, slots=True)
class Distance:
    values: int = 0
    changed: int = 0
    only_rounded: bool = True
    """Rounding to a narrower type explains every changed value."""
    largest: float = 0.0
    squares: tuple[float, float, float] = (0.0, 0.0, 0.0)
    """These are the sums of squares of the first tensor, the second, and their difference."""

    @classmethod
    def total(cls, distances: Iterable["Distance"]) -> "Distance":
        parts = [cls(), *distances]
        first, second, error = (sum(each.squares[index] for each in parts) for index in range(3))
        return cls(
            sum(each.values for each in parts),
            sum(each.changed for each in parts),
            all(each.only_rounded for each in parts),
            float(np.max([each.largest for each in parts])),  # Python's `max` would pass over a NaN.
            (first, second, error),
        )

    @property
    def relative(self) -> float:
        first, second, error = self.squares
        norm = max(first, second)
        return math.sqrt(error / norm) if norm else math.inf if error else 0.0


def measure(pairs: Sequence[Pair], advance: Callable[[int], None], *, folded: bool = False) -> list[Distance]:
    """Measure pairs of one shape. If settings were `folded` in to compare them, allow for how that rounds."""
    slacks = [_Slack.of(pair) if folded else None for pair in pairs]

    def of_strip(index: int, first: Bits, second: Bits) -> Distance:
        with np.errstate(all="ignore"):
            return _measure(first, second, (pairs[index][0].dtype, pairs[index][1].dtype), slacks[index])

    return [Distance.total(strips) for strips in map_strips(pairs, of_strip, advance)]


@dataclass(frozen=True, slots=True)
class _Slack:
    """This bounds the rounding errors of two tensors into which settings were folded."""

    shift: float
    """A value that was stored less a shift was rounded at that size."""
    step: float
    floor: float

    @classmethod
    def of(cls, pair: Pair) -> "_Slack":
        nodes = [node for tensor in pair for node in tensor.node.walk()]
        folds = [node for node in nodes if isinstance(node, Affine)]
        stored = {node.dtype for node in nodes if isinstance(node, Stored)}
        gain = math.prod(max(abs(node.scale), 1) for node in folds)
        return cls(
            gain * max((abs(node.shift) for node in folds), default=0),
            max((_HALF_STEP.get(dtype, 0) for dtype in stored), default=0),
            gain * _FLOAT16_FLOOR * (FLOAT16 in stored),
        )


def _measure(first: Bits, second: Bits, dtypes: tuple[DType, DType], slack: _Slack | None) -> Distance:
    mine = decode(first, dtypes[0]).astype(np.float64).reshape(-1)
    if dtypes[0] == dtypes[1] and same_bits(first, second):
        return Distance(mine.size, squares=(square := _square(mine), square, 0.0))
    theirs = decode(second, dtypes[1]).astype(np.float64).reshape(-1)
    errors = np.abs(mine - theirs)
    if math.isnan(errors.max()):
        errors[(mine == theirs) | (np.isnan(mine) & np.isnan(theirs))] = 0
    if slack:
        sizes = np.minimum(np.abs(mine), np.abs(theirs)) + slack.shift
        errors[errors <= _FOLD_ROUNDING * sizes] = 0
        changed = np.count_nonzero(errors)
        rounded = not changed or bool((errors <= (slack.step * 1.01 + _FOLD_ROUNDING) * sizes + slack.floor).all())
    elif dtypes[0] == dtypes[1]:
        changed, rounded = np.count_nonzero(first != second), False
    else:
        changed = np.count_nonzero(errors)
        rounded = not changed or _rounds_to(first, second, *dtypes) or _rounds_to(second, first, *dtypes[::-1])
    squares = _square(mine), _square(theirs), float(np.einsum("i,i", errors, errors))
    return Distance(mine.size, int(changed), rounded, float(errors.max()), squares)


def _square(values: Doubles) -> float:
    """Return the sum of the squares of the finite values."""
    total = float(np.einsum("i,i", values, values))  # `dot` would start threads of its own.
    return total if math.isfinite(total) else float(np.square(values[np.isfinite(values)]).sum())


def _rounds_to(exact: Bits, rounded: Bits, source: DType, target: DType) -> bool:
    with suppress(CastOverflowError):
        recode(exact, source, target, out := np.empty_like(rounded))
        return same_bits(out, rounded)
    return False
