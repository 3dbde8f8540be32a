"""A running job writes to its own row only through its claim."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from blockport.errors import BlockportError
from blockport.service.changes.actor import Actor, acting
from blockport.service.http.problems import Problem
from blockport.service.infra.database import Database
from blockport.service.infra.errors import LostBlobError, WorkerLostError
from blockport.service.jobs.engine import rows
from blockport.service.jobs.engine.schemas import JobState, Progress, Result
from blockport.service.jobs.engine.tables import JobRow
from blockport.service.jobs.engine.tallies import tally, tally_checks
from blockport.service.storage.reports import PackedVerificationError
from blockport.service.zoo.tables import ShardRow

MAX_CRASHES = 3
_LONGEST_DELAY = 300


class ClaimLostError(Exception):
    """The job was cancelled, or another run has taken it over."""


@dataclass(frozen=True)
class Claim:
    """A claim is one run's right to write to a job. Every method raises ClaimLostError once the right has ended."""

    database: Database
    job: JobState
    run: str
    request_id: str | None

    def check(self) -> None:
        with self.database.read() as session:
            if session.scalar(select(JobRow.run).filter_by(id=self.job.id)) != self.run:
                raise ClaimLostError

    def report(self, progress: Progress) -> None:
        change = (
            update(JobRow).filter_by(id=self.job.id, run=self.run).values(progress=progress.model_dump(mode="json"))
        )
        with self.database.write() as session:
            if session.scalar(change.returning(JobRow.serial)) is None:
                raise ClaimLostError

    def succeed(self, publish: Callable[[Session], Result]) -> Problem | None:
        """Whatever `publish` writes is committed together with the job's result, and so exactly once.

        If the result has a problem, the job fails and the problem is returned.
        """
        with self.edit() as (session, row):
            result = publish(session)
            problem = result.problem()
            row.result, row.report_lists = result.model_dump(mode="json"), result.report_lists
            row.error = None if problem is None else problem.model_dump(mode="json")
            row.progress = row.progress and row.progress | {"done": row.progress["total"]}
            tally_checks(session, result)
            rows.finish(session, row, "succeeded" if problem is None else "failed")
        return problem

    def fail(self, error: Exception) -> None:
        with self.edit() as (session, row):
            _record_failure(session, row, error)

    def release(self) -> None:
        """Put the job back in the queue as if it had not started."""
        with self.edit() as (session, row):
            rows.requeue(session, row)

    def crash(self, reason: str) -> None:
        with self.edit() as (session, row):
            record_crash(session, row, reason)

    def postpone(self, error: BlockportError, retries: int, first_delay: float) -> float:
        """Queue the job again after a transient fault, or fail it. Return the delay in seconds, or 0 if it failed."""
        with self.edit() as (session, row):
            tally(session, "job_setbacks", "fault")
            if row.faults >= retries:
                _record_failure(session, row, error)
                return 0
            # The lost blob may be one of the job's own shards, as after a restore from a backup. The shards are kept
            # for the first half of the retries, in case the store is only starting up.
            if isinstance(error, LostBlobError) and row.faults >= retries // 2:
                session.execute(delete(ShardRow).filter_by(job_id=row.id))
            # The jitter keeps the jobs of one outage from all returning at once.
            delay = min(first_delay * 2.0 ** min(row.faults, 32), _LONGEST_DELAY) * random.uniform(0.75, 1.25)
            row.faults += 1
            rows.requeue(session, row, str(error), delay)
            return delay

    @contextmanager
    def edit(self) -> Iterator[tuple[Session, JobRow]]:
        """Lock the job's row. What is changed within the block is recorded as the work of whoever started the job."""
        with acting(Actor(self.job.created_by, job=self.job.id)), self.database.write() as session:
            row = session.scalars(select(JobRow).filter_by(id=self.job.id).with_for_update(key_share=True)).one()
            if row.run != self.run:
                raise ClaimLostError
            yield session, row


def record_crash(session: Session, row: JobRow, reason: str) -> None:
    """Queue the job again after its process died, or fail it if that keeps happening."""
    tally(session, "job_setbacks", "crash")
    # A parent that only waits for its children cannot have been the cause.
    row.crashes += row.entries is None
    if row.crashes < MAX_CRASHES:
        rows.requeue(session, row, reason)
        return
    detail = f"A process died {row.crashes} times while it ran this job, so the job was not started again. {reason}"
    _record_failure(session, row, WorkerLostError(detail))


def _record_failure(session: Session, row: JobRow, error: Exception) -> None:
    problem = Problem.of(error)
    row.report_lists = error.lists if isinstance(error, PackedVerificationError) else None
    row.error = problem.model_dump(mode="json")
    tally_checks(session, problem)
    rows.finish(session, row, "failed")
