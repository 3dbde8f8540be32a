"""This module works out what a revision's stored reports show about it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from blockport.converters.core.evidence import Evidence, Side, explain_checkpoint, explain_conversion
from blockport.converters.core.report import CheckedReport, ParityReport, Witness
from blockport.service.zoo.schemas import Parity, StoredReport


@dataclass(frozen=True)
class Standing:
    """A revision's standing is its evidence, with the sentence that explains it."""

    evidence: Evidence
    detail: str
    reported_by_uploader: bool = False


def verdict(report: CheckedReport, converted_from: str | None) -> Parity:
    """Return what the report shows about a revision against its own source or against other code.

    transformers runs beside every other check of a stock type. It can then fail the revision, but not pass it.
    """
    if not isinstance(report, ParityReport):
        return "failed" if report.failed else "passed" if report.verified else "unverified"
    tensors, logits, independent = report.checks["tensors"], report.checks["logits"], report.checks["independent"]
    against_source = report.other is not None and report.other.path == converted_from
    against_code = report.reference is not None or (report.other is None and "kernels" not in report.checks)
    if any(check.status == "failed" and check.side == "source" for check in (tensors, independent)):
        return "failed"
    asked = [logits] * against_source + [independent] * against_code
    if against_source and "failed" in (tensors.status, logits.status, report.checks.get("optimizer", logits).status):
        return "failed"
    if asked and all(check.status == "passed" for check in asked) and independent.status != "failed":
        return "passed"
    return "unverified"


def standing(reports: Sequence[StoredReport], converted_from: str | None) -> Standing:
    """Weigh a revision's reports. An uploader's report counts only where the server's own have shown less."""
    own = _weigh([each for each in reports if not each.reported_by_uploader], converted_from)
    claimed = _weigh(reports, converted_from)
    return own if own.evidence == claimed.evidence else replace(claimed, reported_by_uploader=True)


def _weigh(reports: Sequence[StoredReport], converted_from: str | None) -> Standing:
    """A revision's files never change, so what passed adds up. A failure voids all that came before it."""
    start = max((number + 1 for number, each in enumerate(reports) if each.verdict == "failed"), default=0)
    passed = [each.report for each in reports[start:] if each.verdict == "passed"]

    agreed: dict[Side, list[str]] = {}
    for report in passed:
        for witness in report.agreeing:
            if side := _side_run(witness, report, converted_from):
                agreed.setdefault(side, []).append(witness.label)

    evidence: Evidence = "failed" if start else "unverified"
    # Other code that ran an output alone cannot tell whether it is still the model that was converted.
    if any(converted_from is None or _meets_source(report, converted_from) for report in passed):
        evidence = "independent" if any(map(_other_code_agrees, passed)) else "consistent"
    return Standing(evidence, (explain_conversion if converted_from else explain_checkpoint)(evidence, agreed))


def _other_code_agrees(report: CheckedReport) -> bool:
    return bool(report.agreeing) or ("independent" in report.checks and report.checks["independent"].status == "passed")


def _meets_source(report: CheckedReport, converted_from: str) -> bool:
    """Tell whether the report compared the revision with its source, or with a recording that its source holds."""
    if not isinstance(report, ParityReport):
        return True
    return (report.other is not None and report.other.path == converted_from) or _recorded_by(report, converted_from)


def _recorded_by(report: CheckedReport, revision: str) -> bool:
    return (report.reference or "").startswith(f"{revision}:")


def _side_run(witness: Witness, report: CheckedReport, converted_from: str | None) -> Side | None:
    """Return the side of the revision's conversion that a witness ran. A parity job names the output first."""
    if not isinstance(report, ParityReport):
        return witness.side
    if witness.kind == "reference" and converted_from:
        # A recording that the source does not hold may have been made from either side.
        return "source" if _recorded_by(report, converted_from) else None
    if witness.side == "source" or not report.compares_two:
        return "output"
    return "source" if report.other is not None and report.other.path == converted_from else None
