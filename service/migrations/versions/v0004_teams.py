"""Prepare the service for a team that shares it. Each function below makes one part of the change."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    _add_rounds()


def _add_rounds() -> None:
    """Let owners take turns in a queue. An unfinished job gets its lane and its round when a process next starts."""
    op.add_column("jobs", sa.Column("lane", sa.String, nullable=False, server_default=""))
    op.add_column("jobs", sa.Column("round", sa.Integer, nullable=False, server_default="0"))
    op.create_index("ix_jobs_rounds", "jobs", ["status", "queue", "round", "lane"])
