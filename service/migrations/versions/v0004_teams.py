"""Prepare the service for a team that shares it. Each function below makes one part of the change."""

import io
import json
from collections import Counter
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    _store_report_lists_apart()
    op.add_column("inspections", sa.Column("tensors", sa.LargeBinary))
    _record_who_changes_what()
    _add_rounds()


def _add_rounds() -> None:
    """Let owners take turns in a queue. An unfinished job gets its lane and its round when a process next starts."""
    op.add_column("jobs", sa.Column("lane", sa.String, nullable=False, server_default=""))
    op.add_column("jobs", sa.Column("round", sa.Integer, nullable=False, server_default="0"))
    op.create_index("ix_jobs_rounds", "jobs", ["status", "queue", "round", "lane"])


def _record_who_changes_what() -> None:
    for table in ("revisions", "jobs"):
        op.add_column(table, sa.Column("created_by", sa.String))
    time = sa.DateTime(timezone=True)
    op.create_table(
        "changes",
        sa.Column("serial", sa.Integer, nullable=False),
        sa.Column("time", time, nullable=False),
        sa.Column("action", sa.String, nullable=False),
        sa.Column("owner", sa.String, index=True),
        sa.Column("subject", sa.String, nullable=False),
        sa.Column("details", sa.JSON, nullable=False),
        *(sa.Column(name, sa.String) for name in ("actor", "token_id", "job", "request_id")),
        sa.PrimaryKeyConstraint("serial", name="pk_changes"),
    )
    op.create_table(
        "webhooks",
        sa.Column("id", sa.String(12), nullable=False),
        sa.Column("url", sa.String, nullable=False),
        sa.Column("secret", sa.String, nullable=False),
        sa.Column("owners", sa.JSON),
        sa.Column("created_at", time, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_webhooks"),
    )
    op.create_table(
        "webhook_messages",
        sa.Column("id", sa.String, nullable=False),
        sa.Column("webhook_id", sa.String(12), nullable=False, index=True),
        sa.Column("body", sa.String, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("due_at", time, nullable=False, index=True),
        sa.Column("error", sa.String),
        sa.PrimaryKeyConstraint("id", name="pk_webhook_messages"),
        sa.ForeignKeyConstraint(
            ["webhook_id"], ["webhooks.id"], name="fk_webhook_messages_webhook_id", ondelete="CASCADE"
        ),
    )
    op.create_table(
        "ended_sessions",
        sa.Column("sha256", sa.String(64), nullable=False),
        sa.Column("expires_at", time, nullable=False),
        sa.PrimaryKeyConstraint("sha256", name="pk_ended_sessions"),
    )


def _store_report_lists_apart() -> None:
    """Move the long lists of each report into a zip beside it, as `storage/reports.py` did at this version."""
    op.add_column("reports", sa.Column("lists", sa.LargeBinary))
    op.add_column("jobs", sa.Column("report_lists", sa.LargeBinary))
    connection = op.get_bind()
    for name, field, lists in (
        ("reports", "report", "lists"),
        ("jobs", "result", "report_lists"),
        ("jobs", "error", "report_lists"),
    ):
        table = sa.table(name, sa.column("serial"), sa.column(field, sa.JSON), sa.column(lists, sa.LargeBinary))
        query = sa.select(table.c.serial).where(table.c[field].is_not(None))
        if field == "result":  # The report of a plugin's job may have any shape.
            query = query.where(sa.column("kind").in_(["conversion", "edit", "parity-check", "diff"]))
        for serial in connection.scalars(query).all():
            text = connection.scalars(sa.select(sa.cast(table.c[field], sa.Text)).filter_by(serial=serial)).one()
            document = json.loads(text, parse_constant=lambda _: None) or {}
            if report := document if name == "reports" else document.get("report"):
                packed = _take_lists(report)
                connection.execute(sa.update(table).filter_by(serial=serial).values({field: document, lists: packed}))


def _take_lists(report: dict[str, Any]) -> bytes:
    if "tensors" in report:
        report["tensor_counts"] = dict(Counter(each["kind"] for each in report["tensors"]))
    places = {key: (report, key) for key in ("config_changes", "tensor_moves", "dropped", "tensors")}
    places |= {f"edit.{key}": (report.get("edit") or {}, key) for key in ("blocks", "tensors")}
    for name, check in report.get("checks", {}).items():
        places[f"checks.{name}.blocks"] = check, "blocks"
        for block in check.get("blocks", ()):
            block.setdefault("identical", False)
    lists = io.BytesIO()
    with ZipFile(lists, "w", ZIP_DEFLATED) as archive:
        for place, (holder, key) in places.items():
            if items := holder.get(key):
                archive.writestr(place, "[" + ",\n".join(map(json.dumps, items)) + "]")
                holder[key] = []
    return lists.getvalue()
