"""These routes start, follow and stop jobs."""

from collections.abc import AsyncIterable
from typing import Annotated, Any

import anyio
from fastapi import APIRouter, Depends, Path, Query, Request, Response
from fastapi.sse import EventSourceResponse, ServerSentEvent

from blockport.service.access.guard import TheCaller, TheGate
from blockport.service.http.paging import Page, Paging
from blockport.service.http.problems import declared
from blockport.service.infra.errors import UnauthorizedError
from blockport.service.jobs.answers import jobs_json, page_json
from blockport.service.jobs.engine.engine import Engine
from blockport.service.jobs.engine.kind import JobKind
from blockport.service.jobs.engine.schemas import UNFINISHED, Status
from blockport.service.jobs.kinds.registry import KINDS
from blockport.service.jobs.schemas import AnyKind, Job
from blockport.service.jobs.watch import Stamp, Watch
from blockport.service.zoo.answers import InSummary, streamed_json
from blockport.service.zoo.schemas import Term

router = APIRouter(prefix="/v1", tags=["jobs"])

_MISSING = declared({404: "No such job."})
_REFUSALS: dict[int | str, str] = {404: "No such source.", 422: "The request cannot work.", 429: "The queue is full."}


async def _engine(request: Request) -> Engine:
    engine: Engine = request.app.state.engine
    return engine


TheEngine = Annotated[Engine, Depends(_engine)]


def _job(engine: TheEngine, caller: TheCaller, job_id: Annotated[str, Path(alias="id")]) -> Job:
    return Job.model_validate(engine.store.get(caller, job_id))


TheJob = Annotated[Job, Depends(_job)]


def _add_start_route(kind: JobKind[Any]) -> None:
    def start(engine: TheEngine, caller: TheCaller, request: Any) -> Response:
        job = engine.submit(caller, kind, request)
        return streamed_json(jobs_json(engine.store, [job]), 202, f"/v1/jobs/{job.id}")

    start.__annotations__["request"] = kind.request  # FastAPI takes the body's schema from this annotation.
    router.post(
        kind.route,
        name=f"start_{kind.name.replace('-', '_')}",
        description=kind.description,
        status_code=202,
        response_model=Job,
        responses=declared({**_REFUSALS, **kind.refusals}),
    )(start)


for _kind in KINDS.values():
    _add_start_route(_kind)


@router.get("/jobs", response_model=Page[Job])
def list_jobs(
    engine: TheEngine,
    caller: TheCaller,
    page: Paging,
    status: Status | None = None,
    parent: Annotated[str | None, Query(description="Only the children of this batch.")] = None,
    owner: Annotated[Term | None, Query(description="Only jobs that read or write this owner's models.")] = None,
    kind: AnyKind | None = None,
    summary: InSummary = False,
) -> Response:
    """List the jobs whose models the token can read, newest first."""
    found = engine.store.page(caller, page, status, parent, owner=owner, kind=kind)
    return streamed_json(page_json(engine.store, found, summary=summary))


@router.get("/jobs/{id}", response_model=Job, responses=_MISSING)
def get_job(engine: TheEngine, job: TheJob, summary: InSummary = False) -> Response:
    return streamed_json(jobs_json(engine.store, [job], summary=summary))


@router.get("/jobs/{id}/events", response_class=EventSourceResponse, responses=_MISSING)
async def follow_job(
    request: Request, engine: TheEngine, gate: TheGate, caller: TheCaller, job: TheJob, summary: InSummary = False
) -> AsyncIterable[Job]:
    """Send the whole job as a server-sent event: now, and again whenever it changes, until it has ended."""

    def event(job: Job) -> Any:
        return ServerSentEvent(raw_data=b"".join(jobs_json(engine.store, [job], summary=summary)).decode())

    yield await anyio.to_thread.run_sync(event, job)
    watch: Watch = request.app.state.watch
    stamp: Stamp = ()
    while job.status in UNFINISHED:
        stamp = await watch.changed(job.id, stamp)
        try:
            caller = await anyio.to_thread.run_sync(gate.readmit, caller.token_id)
        except UnauthorizedError:
            return
        previous, job = job, await anyio.to_thread.run_sync(_job, engine, caller, job.id)
        if job != previous:
            yield await anyio.to_thread.run_sync(event, job)


@router.post("/jobs/{id}/cancel", responses=_MISSING | declared({409: "It has already succeeded or failed."}))
def cancel_job(engine: TheEngine, caller: TheCaller, job: TheJob) -> Job:
    """Stop the job and its children, and remove what they have not yet published."""
    return Job.model_validate(engine.cancel(caller, job.id))


@router.post(
    "/jobs/{id}/retry", status_code=202, responses=_MISSING | declared({409: "It has not failed or been cancelled."})
)
def retry_job(engine: TheEngine, caller: TheCaller, job: TheJob) -> Job:
    """Queue a failed or cancelled job again, under the same id."""
    return Job.model_validate(engine.retry(caller, job.id))
