"""These functions change a job's row inside the caller's transaction."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
from sqlalchemy import Select, delete, select
from sqlalchemy.orm import Session

from blockport.service.infra.database import now
from blockport.service.infra.logs import current
from blockport.service.infra.presence import is_served
from blockport.service.jobs.engine.kind import JobKind
from blockport.service.jobs.engine.schemas import PARENT_QUEUE, UNFINISHED, JobState, Status
from blockport.service.jobs.engine.tables import JobOwnerRow, JobRow
from blockport.service.jobs.engine.tallies import tally_ending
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
    shortcut: Callable[[Session], tuple[BaseModel, list[str]] | None] | None = None
    """This function returns the result and more warnings if the work has been done before, and otherwise None."""
    administers: Sequence[str] = ()
    """The job takes `admin` rights to these owners."""


@dataclass(frozen=True)
class Ticket:
    """A ticket is a job's entry in the queue. It is void once the job has begun another turn or attempt."""

    job_id: str
    attempt: int
    turn: int
    queue: str
    in_batch: bool

    @classmethod
    def of(cls, row: JobRow) -> "Ticket":
        return cls(row.id, row.attempt, row.turn, row.queue, row.parent_serial is not None)


def new_row(kind: JobKind[Any], submission: Submission) -> JobRow:
    rights = {parse_reference(each)[0].owner.lower(): "read" for each in submission.inputs}
    rights |= {owner.lower(): "write" for owner in submission.writes}
    rights |= {owner.lower(): "admin" for owner in submission.administers}
    request = submission.request.model_dump(mode="json")
    return JobRow(
        id=secrets.token_hex(16),
        kind=kind.name,
        queue="gpu" if kind.queue == "cpu" and _needs_gpu(request) else kind.queue,
        key=submission.key,
        inputs=list(submission.inputs),
        owners=[JobOwnerRow(owner_key=owner, rights=right) for owner, right in rights.items()],
        request=request,
        warnings=list(submission.warnings),
        request_id=current("request_id"),
    )


def _needs_gpu(request: dict[str, object]) -> bool:
    return request.get("device", "cpu") != "cpu"


def take_shortcut(session: Session, row: JobRow, submission: Submission) -> bool:
    """Let the job succeed at once if its work has been done before, and return whether it did."""
    if not (known := submission.shortcut and submission.shortcut(session)):
        return False
    row.result, row.warnings = known[0].model_dump(mode="json"), row.warnings + known[1]
    row.status = "succeeded"
    row.created_at = row.started_at = row.finished_at = now()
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


def queue(session: Session, row: JobRow) -> None:
    """Queue the job for a new attempt."""
    pin(session, row.id, row.inputs)
    row.live_key, row.entries = row.key, None
    row.turn = row.crashes = row.faults = 0
    _reset(row, None)


def requeue(row: JobRow, setback: str | None = None) -> Ticket:
    """Queue the job again without counting a new attempt."""
    row.turn += 1
    _reset(row, setback)
    return Ticket.of(row)


def _reset(row: JobRow, setback: str | None) -> None:
    row.status, row.setback = "queued", setback
    row.run = row.worker = row.started_at = row.finished_at = row.progress = row.result = row.error = None


def finish(session: Session, row: JobRow, status: Status) -> None:
    """End a job, and cancel its unfinished child jobs."""
    row.status, row.run, row.live_key, row.finished_at = status, None, None, now()
    unpin(session, row.id)
    session.execute(delete(ShardRow).filter_by(job_id=row.id))
    tally_ending(session, row)
    if row.queue == PARENT_QUEUE:
        for child in session.scalars(unfinished_children(row.serial).order_by(JobRow.serial).with_for_update()).all():
            finish(session, child, "cancelled")


def unfinished_children(parent_serial: int) -> Select[JobRow]:
    return select(JobRow).where(JobRow.parent_serial == parent_serial, JobRow.status.in_(UNFINISHED))
