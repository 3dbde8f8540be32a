"""Prepare the service for a team that shares it. Each function below makes one part of the change."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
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
