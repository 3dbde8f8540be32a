"""This module puts the changes of a job into the audit trail."""

from sqlalchemy.orm import Session

from blockport.service.changes.trail import Action, record
from blockport.service.infra.names import NAME
from blockport.service.jobs.engine.schemas import Status
from blockport.service.jobs.engine.tables import JobRow

_ENDINGS: dict[Status, Action] = {"succeeded": "job.succeeded", "failed": "job.failed", "cancelled": "job.cancelled"}


def record_ending(session: Session, row: JobRow, status: Status) -> None:
    record_job(session, row, _ENDINGS[status])


def record_job(session: Session, row: JobRow, action: Action) -> None:
    """The change belongs to the owners that the job writes to. If it writes to none, it belongs to those it reads."""
    result, error = row.result or {}, row.error or {}
    writes = [each for each in row.owners if each.rights != "read"]
    record(
        session,
        action,
        row.id,
        [each.owner_key for each in writes or row.owners if NAME.fullmatch(each.owner_key)],
        kind=row.kind,
        created_by=row.created_by,
        destination=row.request.get("destination"),
        parent=row.parent_serial and session.get_one(JobRow, row.parent_serial).id,
        revision=f"{result['model']}@{result['revision']}" if {"model", "revision"} <= result.keys() else None,
        error=error.get("type"),
    )
