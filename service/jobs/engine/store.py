"""The store creates, finds, cancels and claims jobs, each in one transaction."""

import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Select, or_, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session, load_only

from blockport.service.access.caller import Caller
from blockport.service.changes.actor import Actor, acting
from blockport.service.http.paging import Page, PageRequest
from blockport.service.infra.database import Database, now
from blockport.service.infra.errors import ConflictError, NotFoundError
from blockport.service.infra.limits import Limits
from blockport.service.jobs.engine import rows
from blockport.service.jobs.engine.claim import Claim, record_crash
from blockport.service.jobs.engine.kind import JobKind
from blockport.service.jobs.engine.rows import Submission, describe
from blockport.service.jobs.engine.schemas import UNFINISHED, JobState, Status
from blockport.service.jobs.engine.tables import JobOwnerRow, JobRow


@dataclass(frozen=True)
class JobStore:
    database: Database
    kinds: Mapping[str, JobKind[Any]]
    """Callers do not see the jobs of any other kind, such as one whose package has been uninstalled."""
    limits: Limits = field(default_factory=Limits)

    def create(self, caller: Caller, kind: JobKind[Any], submission: Submission) -> JobState:
        try:
            return self._create(caller, kind, submission)
        except IntegrityError:  # An equal request was committed in between, so now there is a job to share.
            return self._create(caller, kind, submission)

    def _create(self, caller: Caller, kind: JobKind[Any], submission: Submission) -> JobState:
        row = rows.new_row(kind, submission)
        _require_control(caller, row)
        with self.database.write() as session:
            if live := _find_live(session, row.key):
                return describe(session, live)
            if not rows.take_shortcut(session, row, submission):
                rows.queue(session, row, self.limits)
            session.add(row)
            session.flush()
            return describe(session, row)

    def get(self, caller: Caller, job_id: str) -> JobState:
        with self.database.read() as session:
            return describe(session, _find(session, job_id, self._visible(caller)))

    def with_report_lists(self, job_ids: Collection[str]) -> dict[str, tuple[JobState, bytes | None]]:
        """Return each job with the lists of its report. The job is read again, since a retry replaces both."""
        query = select(JobRow, JobRow.report_lists).where(JobRow.id.in_(job_ids))
        with self.database.read() as session:
            return {row.id: (describe(session, row), lists) for row, lists in session.execute(query).all()}

    def page(
        self,
        caller: Caller,
        page: PageRequest,
        status: Status | None,
        parent: str | None = None,
        *,
        owner: str | None = None,
        kind: str | None = None,
    ) -> Page[JobState]:
        query = self._visible(caller) if status is None else self._visible(caller).where(JobRow.status == status)
        if owner:
            query = query.where(JobRow.owners.any(owner_key=owner.lower()))
        if kind:
            query = query.filter_by(kind=kind)
        with self.database.read() as session:
            if parent is not None:
                query = query.where(JobRow.parent_serial == _find(session, parent, self._visible(caller)).serial)
            found, cursor = page.newest_first(session, query, JobRow.serial)
            return Page(items=[describe(session, row) for row in found], next_cursor=cursor)

    def tickets(self, status: Status, within: str | None = None) -> dict[str, str]:
        """Return the ticket of each job with this status, by the job's id. `within` names a job and its children."""
        query = select(JobRow).filter_by(status=status).options(load_only(JobRow.id, JobRow.attempt, JobRow.turn))
        with self.database.read() as session:
            if within is not None:
                serial = _find(session, within).serial
                query = query.where(or_(JobRow.serial == serial, JobRow.parent_serial == serial))
            return {row.id: row.ticket for row in session.scalars(query)}

    def cancel(self, caller: Caller, job_id: str) -> JobState:
        with self.database.write() as session:
            row = _find(session, job_id, self._visible(caller), lock=True)
            _require_control(caller, row)
            if row.status in UNFINISHED:
                rows.finish(session, row, "cancelled")
            elif row.status != "cancelled":
                raise ConflictError(
                    f"Job {job_id} cannot be cancelled: it has already {row.status}. Look at its outcome."
                )
            return describe(session, row)

    def retry(self, caller: Caller, job_id: str) -> JobState:
        with self.database.write() as session:
            row = _find(session, job_id, self._visible(caller), lock=True)
            _require_control(caller, row)
            if row.status not in ("failed", "cancelled"):
                raise ConflictError(
                    f"Only a failed or cancelled job can be retried; {job_id} is `{row.status}`. "
                    "Follow it, or submit a new one."
                )
            if live := _find_live(session, row.key):
                raise ConflictError(f"Job {live.id} is already doing the same. Follow that one.")
            row.attempt += 1
            try:
                rows.queue(session, row, self.limits)
                session.flush()
            except IntegrityError:
                raise ConflictError("Another job has just begun to do the same. Find it in the list of jobs.") from None
            return describe(session, row)

    def claim(self, job_id: str, ticket: str, worker: str) -> Claim | None:
        """Begin a run, unless the ticket is void. A worker that could not record a run's end may begin again."""
        with self.database.write() as session:
            row = _find(session, job_id, lock=True)
            if row.ticket != ticket or (row.status, row.worker) not in (("queued", None), ("running", worker)):
                return None
            row.status, row.run, row.worker, row.started_at = "running", secrets.token_hex(16), worker, now()
            return Claim(self.database, JobState.model_validate(row), row.run, row.request_id)

    def replace_tickets(self, tickets: Collection[str]) -> None:
        """Issue a new ticket for each queued job that has one of these."""
        with self.database.write() as session:
            queued = select(JobRow).filter_by(status="queued").order_by(JobRow.serial).with_for_update(key_share=True)
            for row in session.scalars(queued).all():
                if row.ticket in tickets:
                    rows.requeue(session, row, row.setback)

    def running(self) -> list[tuple[str, str | None]]:
        """Return the id and the worker of each running job."""
        with self.database.read() as session:
            return list(session.execute(select(JobRow.id, JobRow.worker).filter_by(status="running")).tuples())

    def take_back(self, job_id: str, worker: str | None, reason: str) -> bool:
        """Record the death of the job's worker, and return whether the job was still with that worker."""
        with self.database.write() as session:
            row = _find(session, job_id, lock=True)
            if held := (row.status, row.worker) == ("running", worker):
                with acting(Actor(row.created_by, job=row.id)):
                    record_crash(session, row, reason)
            return held

    def _visible(self, caller: Caller) -> Select[Any]:
        """Select the jobs all of whose owners the caller may read. To that caller, no other job exists."""
        hidden = JobRow.owners.any(~caller.reads(JobOwnerRow.owner_key))
        return select(JobRow).where(~hidden, JobRow.kind.in_(self.kinds))


def _require_control(caller: Caller, row: JobRow) -> None:
    for owner in row.owners:
        caller.require(owner.rights, owner.owner_key)


def _find_live(session: Session, key: str | None) -> JobRow | None:
    return None if key is None else session.scalar(select(JobRow).filter_by(live_key=key))


def _find(session: Session, job_id: str, among: Select[Any] | None = None, *, lock: bool = False) -> JobRow:
    query = (select(JobRow) if among is None else among).filter_by(id=job_id)
    row = session.scalar(query.with_for_update(key_share=True) if lock else query) if job_id.isalnum() else None
    if row is None:
        raise NotFoundError(f"There is no job {job_id!r}. Look for its id in the list of jobs.")
    return row
