"""This module lays out the plot of each block's error.

The scale is logarithmic, with a separate row for exact zeros.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from blockport.converters.core.report import BlockResult, CheckedReport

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
class Plot:
    marks: list[Mark]
    ticks: dict[str, float]
    step: float
    """This is the width of one block."""

    left = 56
    right = 790
    top = 14
    floor = 172
    zero = 200


def plots_of(report: CheckedReport | None) -> dict[str, Plot]:
    return {name: plot_errors(check.blocks) for name, check in report.checks.items() if check.blocks} if report else {}


def plot_errors(blocks: Sequence[BlockResult]) -> Plot:
    powers = [math.log10(abs(value)) for each in blocks for value in (each.relative_error, each.tolerance) if value]
    low, high = math.floor(min(powers, default=-6)) - 1, math.floor(max(powers, default=-6)) + 1

    def height(power: float) -> float:
        return round(Plot.floor - (power - low) / (high - low) * (Plot.floor - Plot.top), 1)

    def place(value: float | None) -> float:
        """Return a value's y coordinate. None stands for NaN or infinity, and goes at the top."""
        return Plot.top if value is None else height(math.log10(abs(value))) if value else Plot.zero

    step = (Plot.right - Plot.left) / len(blocks)
    every = math.ceil(len(blocks) / _MAX_LABELS)
    marks = [
        Mark(
            each,
            round(Plot.left + (n + 0.5) * step, 1),
            place(each.relative_error),
            None if each.tolerance is None else place(each.tolerance),
            n % every == 0,
        )
        for n, each in enumerate(blocks)
    ]
    ticks = {f"1e{power}": height(power) for power in range(high, low - 1, -math.ceil((high - low) / _MAX_TICKS))}
    return Plot(marks, ticks | {"0": Plot.zero}, step)
