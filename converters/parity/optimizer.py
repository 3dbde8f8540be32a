"""The `optimizer` check compares Adam's moments and the step count of two checkpoints, without torch."""

from collections.abc import Iterator

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.report import Check
from blockport.converters.formats import registry
from blockport.converters.parity.comparison.findings import Findings, Location, some
from blockport.converters.parity.comparison.identity import Pairing
from blockport.converters.tensors.compare import Pair, compare_bits, is_zero
from blockport.converters.tensors.dtypes import common_type
from blockport.converters.tensors.lazy import LazyTensor
from blockport.converters.tensors.nodes import Constant


def check_optimizer(first: Checkpoint, second: Checkpoint, pairings: list[Pairing]) -> tuple[Check, list[LazyTensor]]:
    """Compare two checkpoints that both have moments. Also return the second's moments that are the first's."""
    findings = Findings("The optimizer states of the two", {})
    if first.moments.keys() != second.moments.keys():
        findings.fail(Location("moments"), f"one has {some([*first.moments])} and the other {some([*second.moments])}")
        return findings.conclude(""), []

    pairs: dict[tuple[Location, str], Pair] = {}
    stateless: dict[str, None] = {}
    for pairing in pairings:
        for name, mine, theirs in _moments(first, second, pairing):
            if mine and theirs and _is_absent(mine) != _is_absent(theirs) and not (is_zero(mine) and is_zero(theirs)):
                stateless[name.partition("/")[0]] = None
            elif mine and theirs and mine.shape != theirs.shape:
                findings.fail(pairing.location, f"{name} has two shapes")
            elif present := mine or theirs:
                # A tensor that a conversion adds, such as a bias of zeros, starts with moments of zero.
                sides = [each or LazyTensor.constant(present.shape, present.dtype) for each in (mine, theirs)]
                dtype = common_type({each.dtype for each in sides})
                pairs[pairing.location, name] = sides[0].cast(dtype), sides[1].cast(dtype)
    changed = {key for key, found in zip(pairs, compare_bits([*pairs.values()]), strict=True) if found.changed}
    if changed:
        location = next(key[0] for key in pairs if key in changed)
        names = [name for place, name in pairs if place == location and (place, name) in changed]
        problem = f"the moments are not the same, in {len(changed)} of all {len(pairs)} tensors"
        findings.fail(location, problem, lambda: (names, []))

    stated = _step_counts(first), _step_counts(second)
    counts = {path: [each.get(path) for each in stated] for path in stated[0] | stated[1]}
    if settings := [f"{path}: {mine} and {theirs}" for path, (mine, theirs) in counts.items() if mine != theirs]:
        findings.fail(Location("step count"), "training would resume from another step", lambda: ([], settings))
    if stateless:
        findings.not_exercised.append(f"The moments of {some([*stateless])}, which one side does not store.")
    step = next((mine for mine, _ in counts.values() if mine is not None), None)
    detail = f"The {len(pairs)} tensors of Adam's moments are identical"
    detail += ". Neither side has a step count." if step is None else f", and so is the step count, {step}."
    check = findings.conclude(detail, identical=not (findings.failed or stateless))
    return check, [pairs[key][1] for key in pairs.keys() - changed]


def _moments(
    first: Checkpoint, second: Checkpoint, pairing: Pairing
) -> Iterator[tuple[str, LazyTensor | None, LazyTensor | None]]:
    mine, theirs = (part.names if part else {} for part in (pairing.first, pairing.second))
    for local, name in (theirs | mine).items():
        for moment in first.moments:
            sides = first.moments[moment].get(mine.get(local, "")), second.moments[moment].get(theirs.get(local, ""))
            yield f"{name}/{moment}", *sides


def _is_absent(moment: LazyTensor) -> bool:
    """A trainer stores no moments for a frozen parameter, and the reader stands in zeros that lie in no file."""
    return not moment.extents() and any(isinstance(node, Constant) for node in moment.node.walk())


def _step_counts(checkpoint: Checkpoint) -> dict[str, object]:
    """Ask every format, since a checkpoint carries a trainer's counts through the others."""
    return {path: count for each in registry.formats() for path, count in each.step_counts(checkpoint).items()}
