"""This module chooses and makes the checks that run a model."""

from contextlib import suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from typing import Literal

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.options import Progress
from blockport.converters.core.report import Check, CheckName, Witness
from blockport.converters.parity.against_judge import check_judge
from blockport.converters.parity.against_recording import check_recording, read_recording
from blockport.converters.parity.against_transformers import check_transformers
from blockport.converters.parity.bytes_first import NO_OTHER_CODE
from blockport.converters.parity.comparison.configs import check_configs
from blockport.converters.parity.comparison.findings import Findings
from blockport.converters.parity.comparison.identity import Identity
from blockport.converters.parity.execution import parts
from blockport.converters.parity.execution.session import Session
from blockport.converters.parity.kernels import check_kernels
from blockport.converters.parity.logits import check_logits
from blockport.converters.parity.outside.request import NO_OUTSIDE_CODE, OutsideCode
from blockport.converters.runtime.weights import find_device
from blockport.model.config.section import known


def run_checks(
    first: Checkpoint,
    second: Checkpoint | None,
    logits: Check | Identity,
    *,
    outside: OutsideCode = NO_OUTSIDE_CODE,
    kernels: bool = False,
    device: str = "cpu",
    roles: tuple[str, str] = ("the source", "the other checkpoint"),
    progress: Progress | None = None,
) -> dict[CheckName, Check]:
    """Run every check that applies to these inputs. Messages call the two checkpoints by their `roles`.

    `logits` is that check, if it is already settled, or else what the bytes have left to run.
    """
    sides = [first] if second is None else [first, second]
    session = Session(find_device(device), progress or (lambda *_: None))
    recording = None if outside.reference is None else read_recording(outside.reference, first)
    stock = [(side, role) for side, role in zip(sides, roles, strict=False) if side.stock]
    unsettled = isinstance(logits, Identity)
    passes = unsettled + (recording is not None) + (outside.judge is not None) + len(stock) + kernels
    session.total = 1 + passes * sum(map(len, [parts.encoder(first), *parts.branches(first)]))
    session.progress("verifying", 0, session.total)

    if isinstance(logits, Identity):
        logits = _run_what_differs(first, known(second), logits, roles, session)
    checks: dict[CheckName, Check] = {"logits": logits}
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
    checks["independent"] = _with_unrepeated_steps(_combine(independent), first)
    if kernels:
        checks["kernels"] = session.run(partial(check_kernels, first, session), first)
    session.progress("verifying", session.total, session.total)
    return checks


def _run_what_differs(
    first: Checkpoint, second: Checkpoint, identity: Identity, roles: tuple[str, str], session: Session
) -> Check:
    sublayers = [sublayer for each in identity.to_run for sublayer in each.sublayers]
    logits = session.run_sublayers(partial(check_logits, first, second, identity, roles, session), sublayers)
    if logits.status != "skipped":
        return logits
    findings = Findings("The two", {roles[0]: first.tensors, roles[1]: second.tensors})
    return check_configs(first, second, identity, findings, logits)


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


def _with_unrepeated_steps(check: Check, source: Checkpoint) -> Check:
    """Other code that ran only the output cannot vouch for values that our reader computed from the source's."""
    if any(witness.side == "source" and witness.status != "skipped" for witness in check.witnesses):
        return check
    steps = {"The merging of the adapter": source.adapter, "The widening from FP8": source.widened}
    gaps = [f"{step}, since no other code ran the source." for step, taken in steps.items() if taken]
    return check.model_copy(update={"not_exercised": [*check.not_exercised, *gaps]})


def _combine(checks: list[Check]) -> Check:
    """Any comparison can fail the whole. To pass it, the reference and the judge must, or else the first one."""
    if not checks:
        return Check(status="skipped", detail=NO_OTHER_CODE)
    witnesses = [witness for check in checks for witness in check.witnesses]
    failures = sorted((check for check in checks if check.status == "failed"), key=lambda check: check.side != "source")
    unheard = [check for check in checks if check.status == "skipped" and check.witnesses[0].kind != "transformers"]
    checks = failures + unheard + [check for check in checks if check not in failures + unheard]
    detail = " ".join(check.detail for check in checks)
    gaps = list(dict.fromkeys(gap for check in checks for gap in check.not_exercised))
    return checks[0].model_copy(update={"detail": detail, "not_exercised": gaps, "witnesses": witnesses})
