"""This version lets processes share a zoo. It adds who runs a job, its finished shards, and keys in a bucket."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_TIME = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.add_column("blobs", sa.Column("key", sa.String))
    op.add_column("blobs", sa.Column("damaged", sa.Boolean, nullable=False, server_default=sa.false()))
    op.create_index("ix_blobs_key", "blobs", ["key"])
    for name in ("worker", "setback", "request_id"):
        op.add_column("jobs", sa.Column(name, sa.String))
    for name in ("turn", "faults"):
        op.add_column("jobs", sa.Column(name, sa.Integer, nullable=False, server_default="0"))
    op.create_table(
        "job_shards",
        sa.Column("job_id", sa.String(32), nullable=False),
        sa.Column("path", sa.String, nullable=False),
        sa.Column("recipe", sa.String(64), nullable=False),
        sa.Column("sha256", sa.String(64), nullable=False, index=True),
        sa.PrimaryKeyConstraint("job_id", "path", name="pk_job_shards"),
        sa.ForeignKeyConstraint(["sha256"], ["blobs.sha256"], name="fk_job_shards_sha256"),
    )
    op.drop_table("workers")
    op.create_table(
        "processes",
        sa.Column("id", sa.String, nullable=False),
        sa.Column("role", sa.String, nullable=False),
        sa.Column("alive_until", _TIME, nullable=False),
        sa.PrimaryKeyConstraint("id", "role", name="pk_processes"),
    )
    op.create_table(
        "areas",
        sa.Column("prefix", sa.String, nullable=False),
        sa.Column("process", sa.String, nullable=False),
        sa.Column("watch_until", _TIME),
        sa.PrimaryKeyConstraint("prefix", name="pk_areas"),
    )
    op.create_table(
        "tallies",
        sa.Column("name", sa.String, nullable=False),
        sa.Column("labels", sa.String, nullable=False),
        sa.Column("value", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("name", "labels", name="pk_tallies"),
    )
    keys = sa.table("keys", sa.column("name"), sa.column("secret"))
    op.bulk_insert(keys, [{"name": "zoo", "secret": secrets.token_hex(16)}])
