"""This module checks the request for a parity check, runs the job, and stores its report with the revision."""

from functools import partial

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema
from sqlalchemy.orm import Session

from blockport.converters.core.options import ReadOptions, read_options
from blockport.converters.core.report import ParityReport
from blockport.errors import UsageError, require_torch
from blockport.service.access.caller import Caller
from blockport.service.changes.trail import record
from blockport.service.http.problems import Problem
from blockport.service.infra.settings import Settings
from blockport.service.jobs.engine.kind import JobKind
from blockport.service.jobs.engine.rows import Submission
from blockport.service.jobs.engine.run import Publish, Run
from blockport.service.jobs.engine.schemas import Result, Summary
from blockport.service.jobs.kinds.parity.work import compare, is_stock
from blockport.service.jobs.kinds.planning import check_out_recording, digest, fix_recording, readable
from blockport.service.jobs.kinds.requests import Device, Recording, Source, request_config
from blockport.service.zoo.catalogue import Zoo, find_revision
from blockport.service.zoo.names import parse_reference
from blockport.service.zoo.publishing import attach_report
from blockport.service.zoo.schemas import RevisionLink


class ParityRequest(ReadOptions):
    model_config = request_config({"source": "team/current", "other": "team/legacy"})

    source: Source
    other: str | None = Field(default=None, description="A revision to compare it with, named as `source` is.")
    reference: Recording = None
    kernels: bool = Field(default=False, description="Compare each fast back end with the reference, and time it.")
    full_run: bool = Field(default=False, description="Run every sublayer of the two, even the identical ones.")
    device: Device = "cpu"
    text_only: SkipJsonSchema[None] = Field(default=None, exclude=True)
    """The verdict stands for a whole revision, so a check cannot leave a part out."""


class ParityResult(RevisionLink, Result):
    report: ParityReport

    def problem(self) -> Problem | None:
        for name, check in self.report.checks.items():
            if check.status == "failed":
                return Problem.named(422, "verification-failed", f"The {name} check failed. {check.detail}")
        for name in self.report.unfinished:
            detail = f"The {name} check could not be made. {self.report.checks[name].detail}"
            return Problem.named(422, "verification-failed", detail)
        return None

    def summary(self) -> Summary:
        return Summary([self.reference], self)


def _plan(zoo: Zoo, _: Settings, caller: Caller, request: ParityRequest) -> Submission:
    """A parity check takes `write` rights to the source, since its verdict may become the revision's `parity`."""
    owner = parse_reference(request.source)[0].owner
    caller.require("write", owner)
    source = readable(zoo, caller, request.source)
    other = None if request.other is None else readable(zoo, caller, request.other)
    inputs, reference = [each.reference for each in (source, other) if each], None
    if request.reference is not None:
        holder, reference = fix_recording(zoo, caller, request.reference, source)
        inputs.append(holder)
    if request.device == "cpu" and (other is None or reference or request.kernels or request.full_run):
        require_torch("A parity check")

    options = read_options(request, source, other)
    for name, value in read_options(request, other, source):
        if value != getattr(options, name):
            what = name.replace("_", " ")
            raise UsageError(f"The two revisions have different {what}s, and a check takes one. Give it as `{name}`.")
    if other is None and reference is None and not request.kernels:
        with zoo.data.workspace() as workspace:
            if not zoo.pool.call(partial(is_stock, zoo.check_out(source.reference, workspace), options)):
                raise UsageError(
                    f"There is nothing to compare with, since {source.model} is not of a stock transformers type. "
                    "Add `other`, `reference` or `kernels`."
                )
    fixed = {"source": inputs[0], "other": other and other.reference, "reference": reference, **dict(options)}
    request = request.model_copy(update=fixed)
    key = digest(["parity-check", request.model_dump(mode="json")])
    return Submission(request, inputs=inputs, writes=[owner], key=key)


def _run(run: Run, request: ParityRequest) -> Publish:
    folder_of = partial(run.zoo.check_out, workspace=run.workspace)
    other = folder_of(request.other) if request.other else None
    recording = check_out_recording(run.zoo, run.workspace, request.reference)
    work = partial(compare, folder_of(request.source), other, recording, request.kernels, request.full_run)
    report = run.in_child(partial(work, request.device, read_options(request)), torch=True)
    report = report.updated(reference=request.reference)

    def publish(session: Session) -> ParityResult:
        row = find_revision(session, *parse_reference(request.source), lock=True)
        attach_report(row, "parity", report)
        record(session, "revision.checked", row.reference, [row.model.owner_key], evidence=row.evidence)
        return ParityResult(model=row.model.id, revision=row.id, report=report.summary, report_lists=report.lists)

    return publish


PARITY_CHECK = JobKind(
    name="parity-check",
    route="/parity-checks",
    description="Compare a revision with another, with recorded logits or with transformers. "
    "The report is stored beside it.",
    request=ParityRequest,
    result=ParityResult,
    plan=_plan,
    run=_run,
    preload_with_torch=[compare.__module__],
)
