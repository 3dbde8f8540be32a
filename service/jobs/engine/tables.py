"""These tables, and not the queue, are the authority on the state of a job."""

import datetime

from sqlalchemy import JSON, ForeignKey, Index, String
from sqlalchemy.orm import Mapped, mapped_column, relationship

from blockport.service.access.caller import Right
from blockport.service.infra.database import Document, Table, now


class JobRow(Table):
    __tablename__ = "jobs"
    __table_args__ = (Index("ix_jobs_rounds", "status", "queue", "round", "lane"),)

    serial: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(String(32), unique=True)
    kind: Mapped[str]
    status: Mapped[str] = mapped_column(index=True)
    queue: Mapped[str]
    # A queue starts its jobs round by round, and a lane has at most one job in a round. `rows.queue` sets both.
    lane: Mapped[str] = mapped_column(default="", server_default="")
    round: Mapped[int] = mapped_column(default=0, server_default="0")

    parent_serial: Mapped[int | None] = mapped_column(ForeignKey("jobs.serial"), index=True)
    parent_row: Mapped["JobRow | None"] = relationship(remote_side=serial)
    # A parent keeps its list of checkpoints and their jobs here. The list is written once all its children exist.
    # A child that had nothing to do keeps its own entry, which could not be worked out again after a crash.
    entries: Mapped[list[Document] | None] = mapped_column(JSON(none_as_null=True), deferred=True)

    # Equal requests have the same key. It is also in `live_key` until the job ends, so only one of them is ever live.
    key: Mapped[str | None] = mapped_column(String(64))
    live_key: Mapped[str | None] = mapped_column(String(64), unique=True)
    inputs: Mapped[list[str]] = mapped_column(JSON)
    owners: Mapped[list["JobOwnerRow"]] = relationship()

    # A user's retry begins a new attempt. Within one, each return to the queue is a new turn, and each start a new run.
    # Only the run named here may write to the row, so one that was cancelled or replaced cannot publish.
    attempt: Mapped[int] = mapped_column(default=1)
    turn: Mapped[int] = mapped_column(default=0, server_default="0")
    run: Mapped[str | None] = mapped_column(String(32))
    worker: Mapped[str | None]
    # These count the job's dead processes and its transient faults. `setback` describes the last of either.
    crashes: Mapped[int] = mapped_column(default=0)
    faults: Mapped[int] = mapped_column(default=0, server_default="0")
    setback: Mapped[str | None]
    request_id: Mapped[str | None]

    created_at: Mapped[datetime.datetime] = mapped_column(default=now)
    created_by: Mapped[str | None]
    started_at: Mapped[datetime.datetime | None]
    finished_at: Mapped[datetime.datetime | None]

    request: Mapped[Document]
    warnings: Mapped[list[str]] = mapped_column(JSON)
    progress: Mapped[Document | None]
    result: Mapped[Document | None]
    error: Mapped[Document | None]
    # A report in `result` or `error` is only a summary. These are its lists, as `storage/reports.py` packs them.
    report_lists: Mapped[bytes | None] = mapped_column(deferred=True)

    @property
    def ticket(self) -> str:
        """Return the id of the job's entry in the queue. Those of earlier attempts and turns are void."""
        return f"{self.id}.{self.attempt}.{self.turn}"

    @property
    def parent(self) -> str | None:
        return None if self.parent_row is None else self.parent_row.id


class JobOwnerRow(Table):
    """Each row names an owner whose models a job reads or writes."""

    __tablename__ = "job_owners"

    job_serial: Mapped[int] = mapped_column(ForeignKey("jobs.serial"), primary_key=True)
    owner_key: Mapped[str] = mapped_column(primary_key=True)
    rights: Mapped[Right] = mapped_column(String)
