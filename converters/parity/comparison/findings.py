"""This module collects the comparisons of one check into that check's entry in the report."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from blockport.converters.core.checkpoint import Weights
from blockport.converters.core.report import BlockResult, Check, Stack
from blockport.converters.parity.comparison.not_finite import explain_not_finite
from blockport.converters.parity.execution.parts import Part

if TYPE_CHECKING:
    from blockport.converters.parity.comparison.error_metrics import Difference


@dataclass(frozen=True)
class Location:
    """A location is the part of a model where a comparison was made. The embeddings and heads have no block."""

    sublayer: str
    block: int | None = None
    block_name: str = ""
    stack: Stack = "decoder"

    @classmethod
    def of(cls, part: Part[Any]) -> "Location":
        return cls(part.kind, part.block, part.block_name, part.stack)

    @classmethod
    def of_head(cls, index: int) -> "Location":
        return cls(f"head {index}" if index else "head")

    @property
    def block_key(self) -> tuple[bool, int]:
        """All places in one block have this key. It sorts the vision encoder's blocks before the decoder's."""
        return self.stack == "decoder", -1 if self.block is None else self.block

    def __str__(self) -> str:
        owner = "" if self.stack == "decoder" else " of the vision encoder"
        if self.block is None:
            return f"the {'patch embeddings' if self.sublayer == 'patches' else self.sublayer}{owner}"
        return f"block {self.block} (`{self.block_name}`){owner}" + f", {self.sublayer}" * (self.sublayer != "block")


Causes = Callable[[], tuple[list[str], list[str]]]
"""This callback names the tensors and settings that differ. It reads the weights again, so it runs only on failure."""


class Findings:
    """Findings hold the first failure of a check, the worst result of each block, and what was left untested."""

    def __init__(self, sides: str, inputs: Mapping[str, Weights]) -> None:
        """`sides` names the two things compared, and is the subject of each failure's sentence.

        `inputs` maps a name such as "the source" to its tensors, which are searched if a result is not finite.
        """
        self._sides, self._inputs = sides, inputs
        self._blocks: dict[tuple[bool, int], tuple[float, BlockResult]] = {}
        self._failed_blocks: set[tuple[bool, int]] = set()
        self._failure: dict[str, Any] | None = None
        self.not_exercised: list[str] = []

    @property
    def failed(self) -> bool:
        return self._failure is not None

    def compare(
        self,
        location: Location,
        difference: "Difference",
        tolerance: float,
        when: str = "",
        causes: Causes | None = None,
    ) -> None:
        """Record a difference, and fail if it exceeds the relative tolerance. `when` describes the input."""
        error = difference.relative
        passed, finite = within(error, tolerance), math.isfinite(error + tolerance)
        severity = error / tolerance if finite else math.inf
        if location.block is not None and severity > self._blocks.get(location.block_key, (-1, None))[0]:
            result = BlockResult(
                block=location.block,
                name=location.block_name,
                stack=location.stack,
                sublayer=location.sublayer,
                passed=passed,
                max_error=difference.absolute,
                relative_error=error,
                tolerance=tolerance,
            )
            self._blocks[location.block_key] = severity, result
        if not finite:
            self.fail_not_finite(location, when, causes)
        elif not passed:
            problem = f"the relative error is {error:.2g}, and rounding explains up to {tolerance:.2g}"
            self.fail(location, f"{when}{', ' * bool(when)}{problem}", causes)

    def add_identical(self, location: Location, finite: bool) -> None:
        """Record a part that both sides have bit for bit. The figures of any part that was run take precedence."""
        if location.block is not None and (not finite or location.block_key not in self._blocks):
            error = 0.0 if finite else None
            self._blocks[location.block_key] = (
                -0.5 if finite else math.inf,
                BlockResult(
                    block=location.block,
                    name=location.block_name,
                    stack=location.stack,
                    sublayer=location.sublayer,
                    passed=True,
                    identical=True,
                    max_error=error,
                    relative_error=error,
                    tolerance=error,
                ),
            )
        if not finite:
            problem = f"{self._sides} are identical in {location}, but a weight there is NaN or infinite."
            self._record(location, lambda: explain_not_finite(self._inputs, problem), None)

    def fail(self, location: Location, problem: str, causes: Causes | None = None) -> None:
        self._record(location, lambda: f"{self._sides} first differ in {location}: {problem}.", causes)

    def fail_not_finite(self, location: Location, when: str = "", causes: Causes | None = None) -> None:
        """Fail without saying that the sides differ, since both may have given the same NaN or infinity."""
        problem = (
            f"{self._sides} cannot be compared in {location}: {when}{', ' * bool(when)}a result is NaN or infinite."
        )
        self._record(location, lambda: explain_not_finite(self._inputs, problem), causes)

    def _record(self, location: Location, describe: Callable[[], str], causes: Causes | None) -> None:
        self._failed_blocks.add(location.block_key)
        if self._failure is None:
            tensors, settings = causes() if causes else ([], [])
            detail = describe()
            detail += f" Tensors that differ there: {some(tensors)}." if tensors else ""
            detail += f" Settings that differ there: {some(settings, '; ')}." if settings else ""
            where = {"stack": location.stack, "first_block": location.block, "sublayer": location.sublayer}
            self._failure = {"detail": detail, "tensors": tensors, "settings": settings, **where}

    def compare_logits(self, error: float, tolerance: float) -> None:
        if not math.isfinite(error + tolerance):
            self.fail_not_finite(Location("logits"))
        elif not within(error, tolerance):
            self.fail(
                Location("logits"), f"the largest error is {error:.3g}, and rounding explains up to {tolerance:.2g}"
            )

    def conclude(self, success: str, **fields: Any) -> Check:
        """Build the report's entry. `success` is its detail if nothing has failed."""
        failed = {"passed": False, "identical": False}
        blocks = sorted(self._blocks.items())
        return Check(
            status="failed" if self._failure else "passed",
            blocks=[
                each.model_copy(update=failed) if block in self._failed_blocks else each for block, (_, each) in blocks
            ],
            not_exercised=list(dict.fromkeys(self.not_exercised)),
            **(self._failure or {"detail": success}),
            **fields,
        )


def within(error: float, tolerance: float) -> bool:
    return error <= tolerance < math.inf


def some(items: list[str], separator: str = ", ") -> str:
    return separator.join(items[:6]) + (f" and {len(items) - 6} more" if len(items) > 6 else "")
