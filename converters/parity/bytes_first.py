"""Every verification starts here. Bytes are compared first, and torch is imported only if something must be run."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec

from blockport.converters.core.checkpoint import Checkpoint, Weights
from blockport.converters.core.options import Progress
from blockport.converters.core.report import Check, CheckName
from blockport.converters.formats.reading import read_checkpoint
from blockport.converters.io.source import Source
from blockport.converters.parity.comparison.configs import check_configs, check_sizes
from blockport.converters.parity.comparison.findings import Findings
from blockport.converters.parity.comparison.identity import Identity, Pairing, all_blocks, find_identical
from blockport.converters.parity.optimizer import check_optimizer
from blockport.converters.parity.outside.request import NO_OUTSIDE_CODE, OutsideCode
from blockport.converters.parity.written import find_miswritten
from blockport.converters.tensors.lazy import LazyTensor
from blockport.errors import CheckpointError, ConfigError, MissingDependencyError, require_torch

NO_OTHER_CODE = "No checkpoint here is of a stock transformers type, and no recorded logits were given."


@dataclass(frozen=True)
class Request:
    """A request says which checks are wanted, and where they run."""

    outside: OutsideCode = NO_OUTSIDE_CODE
    kernels: bool = False
    full_run: bool = False
    device: str = "cpu"
    progress: Progress | None = None


@dataclass(frozen=True)
class Outcome:
    checks: dict[CheckName, Check]
    ran_model: bool = False
    pairings: tuple[Pairing, ...] = ()
    proven: tuple[LazyTensor, ...] = ()
    """These tensors and moments of the second checkpoint hold exactly the first's values, or their roundings."""


def compare_checkpoints(
    first: Checkpoint,
    second: Checkpoint | None,
    request: Request,
    roles: tuple[str, str] = ("the source", "the other checkpoint"),
) -> Outcome:
    """Make every check that applies. Messages call the two checkpoints by their `roles`."""
    if second is None:
        logits = Check(status="skipped", detail="No second checkpoint was given.")
        return Outcome(_run(first, None, logits, request, roles), ran_model=True)
    if mismatch := check_sizes(first, second):
        return _finish(first, second, mismatch, request, roles)

    progress = request.progress or (lambda *_: None)
    identity = find_identical(first, second, _percent(progress, 0, 50), full_run=request.full_run)
    request = replace(request, progress=_percent(progress, 50, 100))
    findings = Findings("The two", {roles[0]: first.tensors, roles[1]: second.tensors})
    if identity.to_run:
        missing = torch_is_missing("Running the parts that differ")
        skipped = missing and check_configs(first, second, identity, findings, Check(status="skipped", detail=missing))
        outcome = _finish(first, second, skipped or identity, request, roles)
    else:
        outcome = _finish(first, second, identity.conclude(findings, all_blocks(first.config)), request, roles)
    proven = [second.tensors[name] for name in identity.matched()]
    if first.moments and second.moments:
        outcome.checks["optimizer"], moments = check_optimizer(first, second, identity.pairings)
        proven += moments
    progress("verifying", 100, 100)
    return replace(outcome, pairings=tuple(identity.pairings), proven=tuple(proven))


def _percent(progress: Progress, start: int, end: int) -> Progress:
    """Report one step of the verification as this range of the whole."""
    return lambda stage, done, total: progress(stage, start + (end - start) * done // max(total, 1), 100)


def _finish(
    first: Checkpoint, second: Checkpoint, logits: Check | Identity, request: Request, roles: tuple[str, str]
) -> Outcome:
    """Run whatever the bytes have left open. Unasked, transformers has its say only where it is installed."""
    stock = first.stock or second.stock
    if isinstance(logits, Identity) or request.outside or request.kernels or (stock and has_transformers()):
        return Outcome(_run(first, second, logits, request, roles), ran_model=True)
    why = "transformers could check this too, with torch. Install both to hear from it." if stock else NO_OTHER_CODE
    return Outcome({"logits": logits, "independent": Check(status="skipped", detail=why)})


def _run(
    first: Checkpoint, second: Checkpoint | None, logits: Check | Identity, request: Request, roles: tuple[str, str]
) -> dict[CheckName, Check]:
    require_torch("Running a model")
    from blockport.converters.parity.checks import run_checks

    outside, kernels, device, progress = request.outside, request.kernels, request.device, request.progress
    return run_checks(
        first, second, logits, outside=outside, kernels=kernels, device=device, roles=roles, progress=progress
    )


def has_transformers() -> bool:
    return all(map(find_spec, ("torch", "transformers")))


def torch_is_missing(purpose: str) -> str | None:
    """Return the sentences that say so and what to do, or None if torch is installed."""
    try:
        require_torch(purpose)
    except MissingDependencyError as error:
        return str(error)
    return None


def check_conversion(source: Checkpoint, output: Source, planned: Mapping[str, Weights], request: Request) -> Outcome:
    """Read the output back from its files, and compare it with the source and with the tensors `planned` for each."""
    try:
        written = read_checkpoint(output)
    except (CheckpointError, ConfigError) as error:
        logits = Check(status="failed", detail=f"The output cannot be read back: {error}")
        skipped = Check(status="skipped", detail="The output cannot be read back.")
        return Outcome({"logits": logits, "independent": skipped})
    outcome = compare_checkpoints(source, written, request, ("the source", "the output"))
    if miswritten := find_miswritten(planned, output, written, [*outcome.pairings], outcome.proven):
        outcome.checks["tensors"] = miswritten
    return outcome
