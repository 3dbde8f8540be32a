"""This module compares epsilons and step-size limits as numbers, since no input is sure to show their effect.

For example, an inner norm behind a biased projection never sees the small inputs on which its epsilon matters.
"""

import math
from collections.abc import Iterator
from typing import Any

from blockport.converters.parity.execution.parts import Sublayer, is_filler

_FLOAT32_EPSILON = 2**-23
_NAMES = ("epsilon", "min_step_size", "max_step_size")


def _thresholds(sublayer: Sublayer) -> dict[str, float]:
    def walk(section: dict[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
        for key, value in section.items():
            if isinstance(value, dict):
                yield from walk(value, f"{prefix}{key}.")
            elif key in _NAMES:
                yield prefix + key, math.inf if value is None else value

    block = sublayer.config
    sections = {"mixer": block.mixer, "mlp": block.mlp, "input_block": block.input_block, **block.norms}
    return dict(walk({name: section.model_dump() for name, section in sections.items() if section}, ""))


def differing_thresholds(first: Sublayer, second: Sublayer) -> list[str]:
    mine, theirs = _thresholds(first), _thresholds(second)
    pairs = ((path, value, theirs.get(path, value)) for path, value in mine.items())
    found = [path for path, a, b in pairs if not math.isclose(a, b, rel_tol=_FLOAT32_EPSILON)]
    return [] if found and is_filler(first) and is_filler(second) else found
