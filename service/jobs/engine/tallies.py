"""Tallies are running totals for the metrics. They are in the database, so they cover all workers and restarts."""

import json
from collections import Counter

from sqlalchemy import Double, event
from sqlalchemy.orm import Mapped, Session, mapped_column

from blockport.service.http.problems import Problem
from blockport.service.infra.database import Table, insert
from blockport.service.jobs.engine.schemas import Result, report_of
from blockport.service.jobs.engine.tables import JobRow

SECONDS_BOUNDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600, 4 * 3600, float("inf"))


class TallyRow(Table):
    __tablename__ = "tallies"

    name: Mapped[str] = mapped_column(primary_key=True)
    # The labels' values are stored as a JSON list.
    labels: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[float] = mapped_column(Double)


def tally(session: Session, name: str, *labels: str, amount: float = 1) -> None:
    """Add to a total when the session commits. The rows are written last and in one order, so they cannot deadlock."""
    if "tallies" not in session.info:
        session.info["tallies"] = Counter()
        event.listen(session, "before_commit", _add)
    session.info["tallies"][name, json.dumps(labels)] += amount


def _add(session: Session) -> None:
    session.flush()
    amounts = sorted(session.info["tallies"].items())
    new = insert(session, TallyRow)
    adding = new.on_conflict_do_update(
        index_elements=["name", "labels"], set_={"value": TallyRow.value + new.excluded.value}
    )
    session.execute(adding, [{"name": name, "labels": labels, "value": value} for (name, labels), value in amounts])


def tally_ending(session: Session, row: JobRow) -> None:
    tally(session, "jobs_ended", row.kind, row.status)
    if row.started_at and row.finished_at:
        seconds = max((row.finished_at - row.started_at).total_seconds(), 0)
        tally(session, "job_seconds", row.kind, str(next(bound for bound in SECONDS_BOUNDS if seconds <= bound)))
        tally(session, "job_seconds", row.kind, "sum", amount=seconds)


def tally_checks(session: Session, outcome: Result | Problem) -> None:
    if report := report_of(outcome):
        for name, check in report.checks.items():
            tally(session, "parity_checks", name, check.status)
