"""This module chooses and runs the checks of `convert --verify` and `verify`."""

from contextlib import suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from typing import Literal

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.options import Progress
from blockport.converters.core.report import Check, CheckName, Witness
from blockport.converters.formats.reading import read_checkpoint
from blockport.converters.io.source import Source
from blockport.converters.parity.against_judge import check_judge
from blockport.converters.parity.against_recording import check_recording, read_recording
from blockport.converters.parity.against_transformers import check_transformers
from blockport.converters.parity.comparison.configs import check_configs, check_sizes
from blockport.converters.parity.execution import parts
from blockport.converters.parity.execution.session import Session
from blockport.converters.parity.kernels import check_kernels
from blockport.converters.parity.logits import check_logits
from blockport.converters.parity.outside.request import NO_OUTSIDE_CODE, OutsideCode
from blockport.converters.runtime.weights import find_device
from blockport.errors import CheckpointError, ConfigError


def run_checks(
    first: Checkpoint,
    second: Checkpoint | None,
    *,
    outside: OutsideCode = NO_OUTSIDE_CODE,
    kernels: bool = False,
    device: str = "cpu",
    roles: tuple[str, str] = ("the source", "the other checkpoint"),
    progress: Progress | None = None,
) -> dict[CheckName, Check]:
    """Run every check that applies to these inputs. Messages call the two checkpoints by their `roles`."""
    sides = [first] if second is None else [first, second]
    session = Session(find_device(device), progress or (lambda *_: None))
    recording = None if outside.reference is None else read_recording(outside.reference, first)
    stock = [(side, role) for side, role in zip(sides, roles, strict=False) if side.stock]
    passes = (second is not None) + (recording is not None) + (outside.judge is not None) + len(stock) + kernels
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
        independent.append(_witnessed(recorded, "reference", recording.about, is_source=True))
    if outside.judge:
        judged, about = check_judge(sides[-1], roles[len(sides) - 1], outside.judge, session)
        independent.append(_witnessed(judged, "judge", about, is_source=second is None))
    # transformers holds a whole layer, and a second copy of the experts while it fuses them.
    for side, role in reversed(stock):
        check = session.run(
            partial(check_transformers, side, role, session, must_load=side is sides[-1]), side, copies=2
        )
        independent.append(_witnessed(check, "transformers", _about_transformers(session), is_source=side is first))
    checks["independent"] = _combine(independent)
    if kernels:
        checks["kernels"] = session.run(partial(check_kernels, first, session), first)
    session.progress("verifying", session.total, session.total)
    return checks


def _about_transformers(session: Session) -> dict[str, str]:
    about = {"code": "transformers", "device": str(session.device), "dtype": "float32"}
    with suppress(PackageNotFoundError):
        about["version"] = version("transformers")
    return about


def _witnessed(
    check: Check, kind: Literal["reference", "judge", "transformers"], about: dict[str, str], *, is_source: bool
) -> Check:
    """Add to one comparison which code it was made with, and which side that code ran."""
    side = "source" if is_source else "output"
    witness = Witness.model_validate({"code": None, **about, "kind": kind, "side": side, "status": check.status})
    return check.model_copy(update={"side": "source" if is_source else "other", "witnesses": [witness]})


def _combine(checks: list[Check]) -> Check:
    """Any comparison can fail the whole. To pass it, the reference and the judge must, or else the first one."""
    if not checks:
        detail = "No checkpoint here is of a stock transformers type, and no recorded logits were given."
        return Check(status="skipped", detail=detail)
    witnesses = [witness for check in checks for witness in check.witnesses]
    failures = sorted((check for check in checks if check.status == "failed"), key=lambda check: check.side != "source")
    unheard = [check for check in checks if check.status == "skipped" and check.witnesses[0].kind != "transformers"]
    checks = failures + unheard + [check for check in checks if check not in failures + unheard]
    detail = " ".join(check.detail for check in checks)
    gaps = list(dict.fromkeys(gap for check in checks for gap in check.not_exercised))
    return checks[0].model_copy(update={"detail": detail, "not_exercised": gaps, "witnesses": witnesses})


def check_conversion(
    source: Checkpoint, output: Source, device: str, progress: Progress, outside: OutsideCode
) -> dict[CheckName, Check]:
    """Read the output back from its files, and compare it with the source."""
    try:
        written = read_checkpoint(output)
    except (CheckpointError, ConfigError) as error:
        return {
            "logits": Check(status="failed", detail=f"The output cannot be read back: {error}"),
            "independent": Check(status="skipped", detail="The output cannot be read back."),
        }
    roles = ("the source", "the output")
    return run_checks(source, written, outside=outside, device=device, roles=roles, progress=progress)
