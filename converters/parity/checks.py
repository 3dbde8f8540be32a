"""This module chooses and runs the checks of `convert --verify` and `verify`."""

from functools import partial

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.options import Progress
from blockport.converters.core.report import Check, CheckName
from blockport.converters.formats.reading import read_checkpoint
from blockport.converters.io.source import Source
from blockport.converters.parity.against_recording import check_recording, read_recording
from blockport.converters.parity.against_transformers import check_transformers
from blockport.converters.parity.comparison.configs import check_configs, check_sizes
from blockport.converters.parity.execution import parts
from blockport.converters.parity.execution.session import Session
from blockport.converters.parity.kernels import check_kernels
from blockport.converters.parity.logits import check_logits
from blockport.converters.runtime.weights import find_device
from blockport.errors import CheckpointError, ConfigError


def run_checks(
    first: Checkpoint,
    second: Checkpoint | None,
    *,
    reference: Source | None = None,
    kernels: bool = False,
    device: str = "cpu",
    roles: tuple[str, str] = ("the source", "the other checkpoint"),
    progress: Progress | None = None,
) -> dict[CheckName, Check]:
    """Run every check that applies to these inputs. Messages call the two checkpoints by their `roles`."""
    sides = [first] if second is None else [first, second]
    session = Session(find_device(device), progress or (lambda *_: None))
    recording = None if reference is None else read_recording(reference, first)
    stock = [(side, role) for side, role in zip(sides, roles, strict=False) if side.stock]
    passes = (second is not None) + (recording is not None) + len(stock) + kernels
    session.total = 1 + passes * sum(map(len, parts.branches(first)))
    session.progress("verifying", 0, session.total)

    checks: dict[CheckName, Check] = {"logits": Check(status="skipped", detail="No second checkpoint was given.")}
    if second is not None:
        compare = partial(check_logits, first, second, roles, session)
        logits = check_sizes(first, second) or session.run(compare, *sides)
        checks["logits"] = check_configs(first, second, logits) if logits.status == "skipped" else logits
    independent = []
    if recording:
        recorded = session.run(partial(check_recording, first, recording, session), first)
        independent.append(recorded.model_copy(update={"side": "source"}))
    # transformers holds a whole layer, and a second copy of the experts while it fuses them.
    for side, role in reversed(stock):
        check = session.run(
            partial(check_transformers, side, role, session, must_load=side is sides[-1]), side, copies=2
        )
        independent.append(check.model_copy(update={"side": "source" if side is first else "other"}))
    checks["independent"] = _combine(independent)
    if kernels:
        checks["kernels"] = session.run(partial(check_kernels, first, session), first)
    session.progress("verifying", session.total, session.total)
    return checks


def _combine(checks: list[Check]) -> Check:
    """The first check is the one that matters most. The others can fail the whole, but cannot pass in its place."""
    if not checks:
        detail = "No checkpoint here is of a stock transformers type, and no recorded logits were given."
        return Check(status="skipped", detail=detail)
    failures = sorted((check for check in checks if check.status == "failed"), key=lambda check: check.side != "source")
    checks = failures + [check for check in checks if check.status != "failed"]
    detail = " ".join(check.detail for check in checks)
    gaps = list(dict.fromkeys(gap for check in checks for gap in check.not_exercised))
    return checks[0].model_copy(update={"detail": detail, "not_exercised": gaps})


def check_conversion(source: Checkpoint, output: Source, device: str, progress: Progress) -> dict[CheckName, Check]:
    """Read the output back from its files, and compare it with the source."""
    try:
        written = read_checkpoint(output)
    except (CheckpointError, ConfigError) as error:
        return {
            "logits": Check(status="failed", detail=f"The output cannot be read back: {error}"),
            "independent": Check(status="skipped", detail="The output cannot be read back."),
        }
    return run_checks(source, written, device=device, roles=("the source", "the output"), progress=progress)
