"""This module checks the request for a diff and runs the job. Its report is kept only with the job."""

from functools import partial

from blockport.converters.core.options import ReadOptions, read_options
from blockport.converters.io.source import Source as Folder
from blockport.converters.operations.diff.report import DiffReport
from blockport.service.access.caller import Caller
from blockport.service.infra.settings import Settings
from blockport.service.jobs.engine.kind import JobKind
from blockport.service.jobs.engine.rows import Submission
from blockport.service.jobs.engine.run import Publish, Run
from blockport.service.jobs.engine.schemas import Result, Summary
from blockport.service.jobs.kinds.diff.work import compare
from blockport.service.jobs.kinds.planning import digest, readable
from blockport.service.jobs.kinds.requests import Source, request_config
from blockport.service.zoo.catalogue import Zoo
from blockport.service.zoo.names import parse_reference


class DiffRequest(ReadOptions):
    model_config = request_config({"first": "team/legacy", "second": "team/current"})

    first: Source
    second: Source


class DiffResult(Result):
    report: DiffReport

    def summary(self) -> Summary:
        return Summary([self.report.verdict])


def _plan(zoo: Zoo, _: Settings, caller: Caller, request: DiffRequest) -> Submission:
    """A diff changes nothing, but it occupies a worker, so it takes `write` rights to the first revision."""
    owner = parse_reference(request.first)[0].owner
    caller.require("write", owner)
    first, second = (readable(zoo, caller, each).reference for each in (request.first, request.second))
    request = request.model_copy(update={"first": first, "second": second})
    key = digest(["diff", request.model_dump(mode="json")])
    return Submission(request, inputs=[first, second], writes=[owner], key=key)


def _run(run: Run, request: DiffRequest) -> Publish:
    def side(reference: str) -> tuple[Folder, ReadOptions]:
        revision = run.zoo.revision(*parse_reference(reference))
        return run.zoo.check_out(reference, run.workspace), read_options(request, revision)

    report = run.in_child(partial(compare, side(request.first), side(request.second)))
    return lambda _: DiffResult(report=report.summary, report_lists=report.lists)


DIFF = JobKind(
    name="diff",
    route="/diffs",
    description="List the settings and tensors that differ between two revisions. "
    "The job succeeds whether or not they do, and `differs` in its report says which.",
    request=DiffRequest,
    result=DiffResult,
    plan=_plan,
    run=_run,
)
