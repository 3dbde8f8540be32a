"""These functions change a job's row inside the caller's transaction."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
from sqlalchemy import Select, delete, func, select
from sqlalchemy.orm import Session, selectinload

from blockport.service.access.caller import RIGHTS
from blockport.service.changes.actor import current_actor
from blockport.service.infra.database import batches, now
from blockport.service.infra.limits import Limits
from blockport.service.infra.logs import current
from blockport.service.infra.presence import is_served
from blockport.service.jobs.engine.kind import JobKind
from blockport.service.jobs.engine.queue import put
from blockport.service.jobs.engine.schemas import PARENT_QUEUE, UNFINISHED, JobState, Result, Status
from blockport.service.jobs.engine.tables import JobOwnerRow, JobRow
from blockport.service.jobs.engine.tallies import tally_ending
from blockport.service.jobs.engine.trail import record_ending, record_job
from blockport.service.zoo.curation import pin, unpin
from blockport.service.zoo.names import parse_reference
from blockport.service.zoo.tables import ShardRow

EVERY_OWNER = "*"
"""No owner can have this name, so only a token for all owners has rights to it."""

_NO_GPU = "A GPU worker: none is alive. The job starts when one is, and never runs on the CPU."
_NO_WORKER = "A worker: none is alive. `blockport worker` starts one."


@dataclass(frozen=True)
class Submission:
    """A submission is a checked request. What it reads and writes decides who may start, see and control its job."""

    request: BaseModel
    inputs: Sequence[str]
    """The job reads these revisions, each as `owner/name@id`. They cannot be deleted until it has ended."""
    writes: Sequence[str]
    """The job takes `write` rights to these owners."""
    warnings: Sequence[str] = ()
    key: str | None = None
    """Submissions with the same key share a job while it is unfinished."""
    shortcut: Callable[[Session], tuple[Result, list[str]] | None] | None = None
    """This function returns the result and more warnings if the work has been done before, and otherwise None."""
    administers: Sequence[str] = ()
    """The job takes `admin` rights to these owners."""


def new_row(kind: JobKind[Any], submission: Submission) -> JobRow:
    rights = {parse_reference(each)[0].owner.lower(): "read" for each in submission.inputs}
    rights |= {owner.lower(): "write" for owner in submission.writes}
    rights |= {owner.lower(): "admin" for owner in submission.administers}
    request = submission.request.model_dump(mode="json")
    return JobRow(
        id=secrets.token_hex(16),
        kind=kind.name,
        attempt=1,
        queue="gpu" if kind.queue == "cpu" and _needs_gpu(request) else kind.queue,
        key=submission.key,
        inputs=list(submission.inputs),
        owners=[JobOwnerRow(owner_key=owner, rights=right) for owner, right in rights.items()],
        request=request,
        warnings=list(submission.warnings),
        request_id=current("request_id"),
        created_by=current_actor().name,
    )


def _needs_gpu(request: dict[str, object]) -> bool:
    return request.get("device", "cpu") != "cpu"


def take_shortcut(session: Session, row: JobRow, submission: Submission) -> bool:
    """Let the job succeed at once if its work has been done before, and return whether it did."""
    if not (known := submission.shortcut and submission.shortcut(session)):
        return False
    row.result, row.warnings = known[0].model_dump(mode="json"), row.warnings + known[1]
    row.status, row.report_lists = "succeeded", known[0].report_lists
    row.created_at = row.started_at = row.finished_at = now()
    record_job(session, row, "job.created")
    record_ending(session, row, "succeeded")
    return True


def describe(session: Session, row: JobRow) -> JobState:
    job = JobState.model_validate(row)
    waits = row.status == "queued" or (row.status == "running" and row.queue == PARENT_QUEUE)
    if waits and _needs_gpu(row.request) and not is_served(session, "gpu"):
        job.waiting_for = _NO_GPU
    elif row.status == "queued" and not is_served(session, row.queue):
        job.waiting_for = _NO_WORKER
    elif row.status == "queued" and row.setback:
        job.waiting_for = f"Another try. {row.setback}"
    return job


def queue(session: Session, row: JobRow, limits: Limits) -> None:
    """Queue the job for a new attempt."""
    _take_place(session, row)
    if row.parent_serial is None:  # A batch was admitted as one job, so its children cannot be refused.
        waiting = select(func.count()).select_from(JobRow).filter_by(status="queued", queue=row.queue, lane=row.lane)
        limits.check("max_queued_jobs", session.scalars(waiting).one() + 1)
    pin(session, row.id, row.inputs)
    row.live_key, row.entries = row.key, None
    row.turn = row.crashes = row.faults = 0
    requeue(session, row)
    record_job(session, row, "job.created" if row.attempt == 1 else "job.retried")


def _take_place(session: Session, row: JobRow) -> None:
    """Put the job in the next round of its queue, or two rounds after the last unfinished job of its lane.

    An owner has one lane for single jobs, and one for the children of batches. Lanes with a backlog thus take turns,
    and the round that each leaves out lets the only job of another lane go first.
    """
    named = [each for each in row.owners if each.owner_key != EVERY_OWNER]
    owner = max(named, key=lambda each: RIGHTS.index(each.rights)).owner_key if named else EVERY_OWNER
    lane = owner if row.parent_serial is None else f"{owner}/batches"
    if session.get_bind().dialect.name == "postgresql":  # Or else a lane's simultaneous requests would share a round.
        session.execute(select(func.pg_advisory_xact_lock(func.hashtext(lane))))
    last = select(JobRow.round).filter_by(queue=row.queue).order_by(JobRow.round.desc()).limit(1)
    queries = [last.filter_by(status=status) for status in ("running", "succeeded", "failed")]
    queries.append(last.filter_by(lane=lane).where(JobRow.status.in_(UNFINISHED)))
    *begun, own = session.execute(select(*(func.coalesce(each.scalar_subquery(), 0) for each in queries))).one()
    row.lane, row.round = lane, max(max(begun) + 1, own and own + 2)


def requeue(session: Session, row: JobRow, setback: str | None = None, delay: float = 0) -> None:
    """Give the job a new ticket within the same attempt. It keeps its round, so it loses no place in the queue."""
    if not row.round:  # An older release queued it.
        _take_place(session, row)
    row.turn += 1
    row.status, row.setback = "queued", setback
    row.run = row.worker = row.started_at = row.finished_at = row.progress = row.result = row.error = None
    row.report_lists = None
    put(session, row, delay)


def finish(session: Session, row: JobRow, status: Status) -> None:
    """End a job, and cancel its unfinished child jobs."""
    endings: list[tuple[JobRow, Status]] = [(row, status)]
    if row.queue == PARENT_QUEUE:
        children = unfinished_children(row.serial).order_by(JobRow.serial).options(selectinload(JobRow.owners))
        endings += [(child, "cancelled") for child in session.scalars(children.with_for_update()).all()]
    # A batch can have thousands of children, so none of them gets a statement of its own.
    for ids in batches(each.id for each, _ in endings):
        unpin(session, ids)
        session.execute(delete(ShardRow).where(ShardRow.job_id.in_(ids)))
    for each, ending in endings:
        each.status, each.run, each.live_key, each.finished_at = ending, None, None, now()
        tally_ending(session, each)
        record_ending(session, each, ending)


def unfinished_children(parent_serial: int) -> Select[JobRow]:
    return select(JobRow).where(JobRow.parent_serial == parent_serial, JobRow.status.in_(UNFINISHED))
