"""These pages list, follow, cancel and retry jobs of any kind."""

from functools import partial

from fastapi import APIRouter, Request, Response

from blockport.converters.core.report import CheckedReport
from blockport.service.access.guard import TheCaller
from blockport.service.http.paging import Paging
from blockport.service.jobs.engine.schemas import Status, Summary, report_of
from blockport.service.jobs.routes import TheEngine, TheJob
from blockport.service.jobs.schemas import Job
from blockport.service.storage.reports import Packed
from blockport.service.web.rendering import redirect, render
from blockport.service.web.reports import render_report
from blockport.service.zoo.dependencies import TheZoo

router = APIRouter(prefix="/jobs")


@router.get("")
def show_jobs(
    request: Request, engine: TheEngine, caller: TheCaller, page: Paging, status: Status | None = None
) -> Response:
    return render(request, "jobs.html", page=engine.store.page(caller, page, status), status=status)


@router.get("/{id}")
def show_job(request: Request, engine: TheEngine, caller: TheCaller, job: TheJob, page: Paging) -> Response:
    children = engine.store.page(caller, page, None, job.id)
    summary = job.result.summary() if job.result else Summary()
    return render(request, "job.html", job=job, summary=summary, report=_report(job), children=children)


@router.get("/{id}/report")
def show_job_report(request: Request, zoo: TheZoo, engine: TheEngine, job: TheJob) -> Response:
    state, lists = engine.store.with_report_lists([job.id])[job.id]
    if (summary := _report(Job.model_validate(state))) is None:
        return redirect(f"/jobs/{job.id}")
    report = zoo.pool.call(partial(render_report, Packed(summary, lists), f"/v1/jobs/{job.id}"))
    return render(request, "job_report.html", job=job, report=report)


@router.post("/{id}/cancel")
def submit_cancellation(engine: TheEngine, caller: TheCaller, job: TheJob) -> Response:
    return redirect(f"/jobs/{engine.cancel(caller, job.id).id}")


@router.post("/{id}/retry")
def submit_retry(engine: TheEngine, caller: TheCaller, job: TheJob) -> Response:
    return redirect(f"/jobs/{engine.retry(caller, job.id).id}")


def _report(job: Job) -> CheckedReport | None:
    """A conversion that failed a check published nothing, so its report is only in its error."""
    return report_of(job.result) or report_of(job.error)
