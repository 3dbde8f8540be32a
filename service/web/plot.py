"""This module lays out the plots of each block's error, and of each block's difference from another model.

The scale is logarithmic, with a separate row for exact zeros.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from blockport.converters.core.report import BlockResult, CheckedReport
from blockport.converters.operations.diff.report import BlockDifference

_MAX_TICKS = 6
_MAX_LABELS = 16


@dataclass(frozen=True)
class Mark:
    result: BlockResult
    x: float
    error_y: float
    tolerance_y: float | None
    labelled: bool


@dataclass(frozen=True)
class Bar:
    difference: BlockDifference | None
    """This is None for a block that has the same weights in both models."""
    label: str
    x: float
    y: float
    labelled: bool


M = TypeVar("M", Mark, Bar)


@dataclass(frozen=True)
class Plot(Generic[M]):
    marks: list[M]
    ticks: dict[str, float]
    step: float
    """This is the width of one block."""

    left = 56
    right = 790
    top = 14
    floor = 172
    zero = 200


def plots_of(report: CheckedReport | None) -> dict[str, Plot[Mark]]:
    return {name: plot_errors(check.blocks) for name, check in report.checks.items() if check.blocks} if report else {}


class _Axes:
    """These axes have a column for each block, and a scale that holds all the values."""

    def __init__(self, columns: int, values: Iterable[float | None]) -> None:
        powers = [math.log10(abs(value)) for value in values if value]
        self._low, self._high = math.floor(min(powers, default=-6)) - 1, math.floor(max(powers, default=-6)) + 1
        self.step = (Plot.right - Plot.left) / columns
        self.label_every = math.ceil(columns / _MAX_LABELS)

    def x(self, column: int) -> float:
        return round(Plot.left + (column + 0.5) * self.step, 1)

    def y(self, value: float | None) -> float:
        """None stands for NaN or infinity, and goes at the top."""
        return Plot.top if value is None else self._height(math.log10(abs(value))) if value else Plot.zero

    def ticks(self) -> dict[str, float]:
        powers = range(self._high, self._low - 1, -math.ceil((self._high - self._low) / _MAX_TICKS))
        return {f"1e{power}": self._height(power) for power in powers} | {"0": Plot.zero}

    def _height(self, power: float) -> float:
        return round(Plot.floor - (power - self._low) / (self._high - self._low) * (Plot.floor - Plot.top), 1)


def plot_errors(blocks: Sequence[BlockResult]) -> Plot[Mark]:
    axes = _Axes(len(blocks), (value for each in blocks for value in (each.relative_error, each.tolerance)))
    marks = [
        Mark(
            each,
            axes.x(n),
            axes.y(each.relative_error),
            None if each.tolerance is None else axes.y(each.tolerance),
            n % axes.label_every == 0,
        )
        for n, each in enumerate(blocks)
    ]
    return Plot(marks, axes.ticks(), axes.step)


def plot_differences(blocks: Sequence[BlockDifference], depth: int) -> Plot[Bar]:
    """Give a column to the embeddings, to each of at least `depth` blocks, and to the head.

    Where several differences fall into one column, it shows the largest. A vision encoder counts as an embedding.
    """
    as_input = {"block": None, "name": "vision encoder"}
    blocks = [each if each.stack == "decoder" else each.model_copy(update=as_input) for each in blocks]
    depth = max([depth, *(each.block + 1 for each in blocks if each.block is not None)])
    columns: dict[str, BlockDifference | None] = dict.fromkeys(["In", *map(str, range(depth)), "Out"])
    for each in sorted(blocks, key=lambda each: math.inf if each.relative_error is None else each.relative_error):
        columns[str(each.block) if each.block is not None else "Out" if "head" in each.name else "In"] = each
    axes = _Axes(len(columns), (each.relative_error for each in blocks))
    last = len(columns) - 1
    labelled = {*range(0, last - axes.label_every + 1, axes.label_every), last}
    bars = [
        Bar(found, label, axes.x(n), axes.y(found.relative_error if found else 0), n in labelled)
        for n, (label, found) in enumerate(columns.items())
    ]
    return Plot(bars, axes.ticks(), axes.step)
