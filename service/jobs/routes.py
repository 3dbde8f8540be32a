"""The routes that start, follow and stop jobs."""

from collections.abc import AsyncIterable, Callable
from typing import Annotated

import anyio
from fastapi import APIRouter, Depends, Path, Query, Request, Response
from fastapi.sse import EventSourceResponse

from blockport.service.access.guard import TheCaller, TheGate
from blockport.service.http.paging import Page, Paging
from blockport.service.http.problems import declared
from blockport.service.infra.errors import UnauthorizedError
from blockport.service.jobs.engine.engine import Engine
from blockport.service.jobs.engine.rows import Submission
from blockport.service.jobs.kinds.batch.plan import plan_batch
from blockport.service.jobs.kinds.conversion.job import plan_conversion
from blockport.service.jobs.kinds.hub.job import plan_export, plan_import
from blockport.service.jobs.kinds.parity.job import plan_parity_check
from blockport.service.jobs.kinds.registry import Reach
from blockport.service.jobs.kinds.requests import (
    BatchRequest,
    ConversionRequest,
    ExportRequest,
    ImportRequest,
    ParityRequest,
)
from blockport.service.jobs.schemas import UNFINISHED, Job, Status
from blockport.service.zoo.dependencies import TheZoo

router = APIRouter(prefix="/v1", tags=["jobs"])

_EVENT_POLL_SECONDS = 0.2
_MISSING = declared({404: "No such job."})
_REFUSED = declared({404: "No such source.", 422: "The request cannot work.", 429: "The queue is full."})


async def _engine(request: Request) -> Engine:
    engine: Engine = request.app.state.engine
    return engine


TheEngine = Annotated[Engine, Depends(_engine)]


def _job(engine: TheEngine, caller: TheCaller, job_id: Annotated[str, Path(alias="id")]) -> Job:
    return engine.store.get(caller, job_id)


TheJob = Annotated[Job, Depends(_job)]


async def _reach(request: Request) -> Reach:
    reach: Reach = request.app.state.reach
    return reach


TheReach = Annotated[Reach, Depends(_reach)]


async def _submitter(engine: TheEngine, caller: TheCaller, response: Response) -> Callable[[Submission], Job]:
    def submit(submission: Submission) -> Job:
        job = engine.submit(caller, submission)
        response.headers["Location"] = f"/v1/jobs/{job.id}"
        return job

    return submit


Submit = Annotated[Callable[[Submission], Job], Depends(_submitter)]


@router.post(
    "/conversions",
    status_code=202,
    responses=declared(
        {
            404: "No such source.",
            422: "An option is invalid, or the target cannot express the model.",
            429: "The queue is full.",
        }
    ),
)
def start_conversion(zoo: TheZoo, caller: TheCaller, submit: Submit, request: ConversionRequest) -> Job:
    """Queue a conversion of the revision that `source` names now. Its output becomes a revision of `destination`.

    If the same conversion is under way, that job is returned. If it has been made, the job has already succeeded.
    """
    return submit(plan_conversion(zoo, caller, request))


@router.post("/batches", status_code=202, responses=_REFUSED)
def start_batch(zoo: TheZoo, reach: TheReach, caller: TheCaller, submit: Submit, request: BatchRequest) -> Job:
    """Convert many models of the zoo, or every checkpoint in a folder of the server, each in a child job.

    One that fails does not stop the rest. A repeat skips what is finished and unchanged.
    """
    return submit(plan_batch(zoo, reach.roots, caller, request))


@router.post("/parity-checks", status_code=202, responses=_REFUSED)
def start_parity_check(zoo: TheZoo, caller: TheCaller, submit: Submit, request: ParityRequest) -> Job:
    """Compare a revision with another, with recorded logits or with transformers. The report is stored beside it."""
    return submit(plan_parity_check(zoo, caller, request))


@router.post("/imports", status_code=202, responses=_REFUSED)
def start_import(reach: TheReach, caller: TheCaller, submit: Submit, request: ImportRequest) -> Job:
    """Fetch a model from the server's Hub, as a revision of `destination`."""
    return submit(plan_import(reach.hub, caller, request))


@router.post("/exports", status_code=202, responses=_REFUSED)
def start_export(zoo: TheZoo, reach: TheReach, caller: TheCaller, submit: Submit, request: ExportRequest) -> Job:
    """Commit a revision's files, as they are, to a model on the server's Hub."""
    return submit(plan_export(zoo, reach.hub, caller, request))


@router.get("/jobs")
def list_jobs(
    engine: TheEngine,
    caller: TheCaller,
    page: Paging,
    status: Status | None = None,
    parent: Annotated[str | None, Query(description="Only the children of this batch.")] = None,
) -> Page[Job]:
    """Those whose models the token can read, newest first."""
    return engine.store.page(caller, page, status, parent)


@router.get("/jobs/{id}", responses=_MISSING)
async def get_job(job: TheJob) -> Job:
    return job


@router.get("/jobs/{id}/events", response_class=EventSourceResponse, responses=_MISSING)
async def follow_job(engine: TheEngine, gate: TheGate, caller: TheCaller, job: TheJob) -> AsyncIterable[Job]:
    """Server-sent events, each holding the whole job: as it is now, and again when it changes, until it has ended."""
    yield job
    while job.status in UNFINISHED:
        await anyio.sleep(_EVENT_POLL_SECONDS)
        try:
            caller = await anyio.to_thread.run_sync(gate.readmit, caller.token_id)
        except UnauthorizedError:
            return
        previous, job = job, await anyio.to_thread.run_sync(engine.store.get, caller, job.id)
        if job != previous:
            yield job


@router.post("/jobs/{id}/cancel", responses=_MISSING | declared({409: "It has already succeeded or failed."}))
def cancel_job(engine: TheEngine, caller: TheCaller, job: TheJob) -> Job:
    """Stop the job and its children, and remove what they have not yet published."""
    return engine.cancel(caller, job.id)


@router.post(
    "/jobs/{id}/retry", status_code=202, responses=_MISSING | declared({409: "It has not failed or been cancelled."})
)
def retry_job(engine: TheEngine, caller: TheCaller, job: TheJob) -> Job:
    """Queue a failed or cancelled job again, under the same id."""
    return engine.retry(caller, job.id)
