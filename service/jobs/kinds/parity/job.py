"""Parity checks of revisions that already exist."""

from functools import partial

from sqlalchemy.orm import Session

from blockport.converters.core.report import ParityReport
from blockport.converters.formats import registry
from blockport.errors import UsageError, require_torch
from blockport.service.access.caller import Caller
from blockport.service.jobs.engine.rows import Submission
from blockport.service.jobs.engine.run import Publish, Run
from blockport.service.jobs.kinds.conversion.job import digest, readable
from blockport.service.jobs.kinds.parity.work import compare
from blockport.service.jobs.kinds.requests import ParityRequest
from blockport.service.jobs.schemas import ParityResult
from blockport.service.zoo.catalogue import Zoo, find_revision
from blockport.service.zoo.names import parse_reference
from blockport.service.zoo.schemas import Parity
from blockport.service.zoo.tables import ReportRow


def plan_parity_check(zoo: Zoo, caller: Caller, request: ParityRequest) -> Submission:
    """It takes `write` rights to the source, since the verdict may become the revision's `parity`."""
    owner = parse_reference(request.source)[0].owner
    caller.require("write", owner)
    source = readable(zoo, caller, request.source)
    other = None if request.other is None else readable(zoo, caller, request.other)
    inputs, reference = [each.reference for each in (source, other) if each], None
    if request.reference is not None:
        holder, path = request.reference.split(":", 1) if ":" in request.reference else ("", request.reference)
        inputs.append(readable(zoo, caller, holder or source.reference).reference)
        zoo.file(*parse_reference(inputs[-1]), path)
        reference = f"{inputs[-1]}:{path}"
    if request.device == "cpu":
        require_torch("A parity check")

    dates = {each.code_date for each in (source, other) if each and each.code_date}
    if len(dates) > 1 and request.code_date is None:
        raise UsageError("The two revisions have different code dates, and a check takes one. Give it as `code_date`.")
    code_date = request.code_date or next(iter(dates), None)
    if other is None and reference is None and not request.kernels:
        with zoo.data.workspace() as workspace:
            if not registry.read(zoo.check_out(source.reference, workspace), code_date).stock:
                raise UsageError(
                    f"There is nothing to compare with, since {source.model} is not of a stock transformers type. "
                    "Add `other`, `reference` or `kernels`."
                )
    fixed = {"source": inputs[0], "other": other and other.reference, "reference": reference, "code_date": code_date}
    request = request.model_copy(update=fixed)
    key = digest(["parity-check", request.model_dump(mode="json")])
    return Submission("parity-check", request, inputs=inputs, writes=[owner], key=key)


def run_parity_job(run: Run) -> Publish:
    request, folder_of = run.request(ParityRequest), partial(run.zoo.check_out, workspace=run.workspace)
    other, recording = folder_of(request.other) if request.other else None, None
    if request.reference is not None:
        holder, path = request.reference.split(":", 1)
        recording = folder_of(holder) / path
    work = partial(compare, folder_of(request.source), other, recording, request.kernels, request.device)
    report = run.workspace.relabel(run.in_child(partial(work, request.code_date), torch=True))
    report = report.model_copy(update={"reference": request.reference})

    def publish(session: Session) -> ParityResult:
        row = find_revision(session, *parse_reference(request.source), lock=True)
        row.reports.append(ReportRow(kind="parity", report=report.model_dump(mode="json")))
        row.parity = _verdict(report, row.source) or row.parity
        return ParityResult(model=row.model.id, revision=row.id, report=report)

    return publish


def _verdict(report: ParityReport, converted_from: str | None) -> Parity | None:
    """Return what the report shows about a revision against its own source or against other code, if anything.

    transformers runs beside every other check of a stock type. It can then fail the revision, but not pass it.
    """
    tensors, logits, independent = report.checks["tensors"], report.checks["logits"], report.checks["independent"]
    against_source = report.other is not None and report.other.path == converted_from
    against_code = report.reference is not None or (report.other is None and "kernels" not in report.checks)
    if any(check.status == "failed" and check.side == "source" for check in (tensors, independent)):
        return "failed"
    asked = [logits] * against_source + [independent] * against_code
    if against_source and "failed" in (tensors.status, logits.status):
        return "failed"
    if asked and all(check.status == "passed" for check in asked) and independent.status != "failed":
        return "passed"
    return None
