"""These pages list, follow, cancel and retry jobs of any kind."""

from contextlib import suppress
from functools import partial

from fastapi import APIRouter, Request, Response
from markupsafe import Markup

from blockport.converters.core.display import some
from blockport.converters.operations.diff.report import DiffReport
from blockport.errors import BlockportError
from blockport.service.access.caller import Caller
from blockport.service.access.guard import TheCaller
from blockport.service.http.paging import PageRequest, Paging
from blockport.service.infra.errors import ConflictError, NotFoundError
from blockport.service.jobs.engine.engine import Engine
from blockport.service.jobs.engine.schemas import UNFINISHED, Status
from blockport.service.jobs.kinds.batch.schemas import BatchRequest
from blockport.service.jobs.kinds.diff.job import DiffResult
from blockport.service.jobs.kinds.planning import digest
from blockport.service.jobs.kinds.registry import KINDS
from blockport.service.jobs.routes import TheEngine, TheJob
from blockport.service.jobs.schemas import Job
from blockport.service.storage.reports import Packed
from blockport.service.web.differences import compare_files, render_diff
from blockport.service.web.filters import with_query
from blockport.service.web.job_views import JobView
from blockport.service.web.naming import taken_names
from blockport.service.web.pages.start.batch import batch_outputs
from blockport.service.web.pages.start.submission import destination_of
from blockport.service.web.rendering import Fields, redirect, refused, render
from blockport.service.web.reports import render_report
from blockport.service.zoo.catalogue import Zoo
from blockport.service.zoo.dependencies import TheZoo
from blockport.service.zoo.names import parse_reference
from blockport.service.zoo.schemas import Term

router = APIRouter(prefix="/jobs")


@router.get("")
def show_jobs(
    request: Request,
    engine: TheEngine,
    caller: TheCaller,
    page: Paging,
    status: Status | None = None,
    owner: Term = "",
    kind: Term = "",
) -> Response:
    found = engine.store.page(caller, page, status, owner=owner.strip(), kind=kind)
    views = [JobView.of(each, caller) for each in found.items]
    filters = {"status": status, "owner": owner, "kind": kind}
    return render(request, "job/jobs.html", page=found, views=views, filters=filters, kinds=list(KINDS))


@router.get("/{id}")
def show_job(
    request: Request, zoo: TheZoo, engine: TheEngine, caller: TheCaller, job: TheJob, page: Paging
) -> Response:
    return render(request, "job/job.html", **_context(zoo, engine, caller, job, page))


@router.get("/{id}/report")
def show_job_report(request: Request, zoo: TheZoo, engine: TheEngine, caller: TheCaller, job: TheJob) -> Response:
    state, lists = engine.store.with_report_lists([job.id])[job.id]
    if (summary := JobView.of(state, caller).report) is None:
        return redirect(f"/jobs/{job.id}")
    report = zoo.pool.call(partial(render_report, Packed(summary, lists), f"/v1/jobs/{job.id}"))
    return render(request, "job/job_report.html", job=job, report=report)


@router.post("/{id}/cancel")
def submit_cancellation(
    request: Request, zoo: TheZoo, engine: TheEngine, caller: TheCaller, job: TheJob, fields: Fields
) -> Response:
    try:
        engine.cancel(caller, job.id)
    except BlockportError as error:
        return refused(request, "job/job.html", error, **_context(zoo, engine, caller, job, PageRequest()))
    return _back(job, fields)


@router.post("/{id}/retry")
def submit_retry(
    request: Request, zoo: TheZoo, engine: TheEngine, caller: TheCaller, job: TheJob, fields: Fields
) -> Response:
    # A job that has ended holds no name, so another model may have taken its output's since.
    taken = _taken_outputs(zoo, engine, caller, job) if job.status in ("failed", "cancelled") else []
    if taken and fields.get("consent") != digest(taken):
        question = ConflictError(
            f"A retry would add a revision to {some(taken)}, which would become main. "
            "Confirm that, or start again with another name."
        )
        context = _context(zoo, engine, caller, job, PageRequest())
        return refused(request, "job/job.html", question, consent=digest(taken), **context)
    try:
        engine.retry(caller, job.id)
    except BlockportError as error:
        # A second click finds the job under way or done, which is what it asked for.
        status = engine.store.get(caller, job.id).status
        if not (isinstance(error, ConflictError) and status in (*UNFINISHED, "succeeded")):
            return refused(request, "job/job.html", error, **_context(zoo, engine, caller, job, PageRequest()))
    return _back(job, fields)


def _taken_outputs(zoo: Zoo, engine: Engine, caller: Caller, job: Job) -> list[str]:
    """List the existing models that a retry would add to. A batch skips the outputs that it has already made."""
    if isinstance(job.request, BatchRequest):
        outputs = batch_outputs(job.request)
        children = engine.store.page(caller, PageRequest(limit=len(outputs) * job.attempt or 1), "succeeded", job.id)
        made = {child.request["destination"].lower() for child in children.items}
        return taken_names(zoo, [name for name in outputs if name.key not in made])
    return taken_names(zoo, destination_of(job.request)) if job.kind in ("conversion", "edit", "import") else []


def _back(job: Job, fields: dict[str, str]) -> Response:
    """A button in a row leads back to its list, which is a batch's page or the list of jobs with its filters."""
    if "list" not in fields:
        return redirect(f"/jobs/{job.id}")
    path = f"/jobs/{job.parent}" if fields["list"] == "batch" and job.parent else "/jobs"
    return redirect(with_query(path, **{name: fields.get(name) for name in ("status", "owner", "kind", "cursor")}))


def _context(zoo: Zoo, engine: Engine, caller: Caller, job: Job, page: PageRequest) -> dict[str, object]:
    children = engine.store.page(caller, page, None, job.id)
    view = JobView.of(job, caller)
    return {
        "view": view,
        "output_exists": (output := view.summary.revision) is not None and _exists(zoo, output.reference),
        "source_is_gone": view.is_about_a_revision and not _exists(zoo, view.source),
        "children": children,
        "views": [JobView.of(each, caller) for each in children.items],
        "diff": _diff(zoo, engine, job.id, job.result.report) if isinstance(job.result, DiffResult) else None,
    }


def _exists(zoo: Zoo, reference: str) -> bool:
    with suppress(NotFoundError):
        return bool(zoo.summary(*parse_reference(reference)))
    return False


def _diff(zoo: Zoo, engine: Engine, job_id: str, report: DiffReport) -> Markup:
    _, lists = engine.store.with_report_lists([job_id])[job_id]
    files, depth = None, 0
    with suppress(NotFoundError):  # The report outlives its revisions.
        first, second = (zoo.revision(*parse_reference(each.path)) for each in (report.first, report.second))
        files = compare_files(first.files, second.files)
        depth = len(first.architecture.layout) if first.architecture else 0
    return zoo.pool.call(partial(render_diff, Packed(report, lists), files, depth))
