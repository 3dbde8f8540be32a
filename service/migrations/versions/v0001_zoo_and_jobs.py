"""This version creates the catalogue, the jobs and the tokens."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_TIME = sa.DateTime(timezone=True)


def upgrade() -> None:
    _create_catalogue()
    _create_contents()
    _create_jobs()
    _create_access()


def _of_revision(table: str) -> sa.ForeignKeyConstraint:
    return sa.ForeignKeyConstraint(["revision_serial"], ["revisions.serial"], name=f"fk_{table}_revision_serial")


def _create_catalogue() -> None:
    op.create_table(
        "models",
        sa.Column("serial", sa.Integer, nullable=False),
        sa.Column("id", sa.String, nullable=False),
        sa.Column("key", sa.String, nullable=False),
        sa.Column("owner_key", sa.String, nullable=False, index=True),
        sa.Column("created_at", _TIME, nullable=False),
        sa.PrimaryKeyConstraint("serial", name="pk_models"),
        sa.UniqueConstraint("key", name="uq_models_key"),
    )
    op.create_table(
        "revisions",
        sa.Column("serial", sa.Integer, nullable=False),
        sa.Column("model_serial", sa.Integer, nullable=False, index=True),
        sa.Column("id", sa.String(40), nullable=False),
        sa.Column("created_at", _TIME, nullable=False),
        sa.Column("blockport_version", sa.String, nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("format", sa.String),
        sa.Column("parameters", sa.BigInteger),
        sa.Column("mixers", sa.String, nullable=False),
        sa.Column("parity", sa.String, nullable=False),
        sa.Column("code_date", sa.Date),
        sa.Column("message", sa.String),
        sa.Column("source", sa.String),
        sa.Column("tokenizer", sa.String),
        sa.Column("options", sa.JSON),
        sa.Column("recipe", sa.String(64), index=True),
        sa.PrimaryKeyConstraint("serial", name="pk_revisions"),
        sa.UniqueConstraint("id", name="uq_revisions_id"),
        sa.ForeignKeyConstraint(["model_serial"], ["models.serial"], name="fk_revisions_model_serial"),
    )
    op.create_table(
        "inspections",
        sa.Column("revision_serial", sa.Integer, nullable=False),
        sa.Column("architecture", sa.JSON),
        sa.Column("error", sa.String),
        sa.PrimaryKeyConstraint("revision_serial", name="pk_inspections"),
        _of_revision("inspections"),
    )
    op.create_table(
        "tags",
        sa.Column("model_serial", sa.Integer, nullable=False),
        sa.Column("name", sa.String, nullable=False),
        sa.Column("revision_serial", sa.Integer, nullable=False, index=True),
        sa.PrimaryKeyConstraint("model_serial", "name", name="pk_tags"),
        sa.ForeignKeyConstraint(["model_serial"], ["models.serial"], name="fk_tags_model_serial"),
        _of_revision("tags"),
    )
    op.create_table(
        "reports",
        sa.Column("serial", sa.Integer, nullable=False),
        sa.Column("revision_serial", sa.Integer, nullable=False, index=True),
        sa.Column("kind", sa.String, nullable=False),
        sa.Column("created_at", _TIME, nullable=False),
        sa.Column("report", sa.JSON, nullable=False),
        sa.PrimaryKeyConstraint("serial", name="pk_reports"),
        _of_revision("reports"),
    )


def _create_contents() -> None:
    op.create_table(
        "blobs",
        sa.Column("sha256", sa.String(64), nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("git_sha1", sa.String(40)),
        sa.PrimaryKeyConstraint("sha256", name="pk_blobs"),
    )
    op.create_table(
        "files",
        sa.Column("revision_serial", sa.Integer, nullable=False),
        sa.Column("path", sa.String, nullable=False),
        sa.Column("sha256", sa.String(64), nullable=False, index=True),
        sa.PrimaryKeyConstraint("revision_serial", "path", name="pk_files"),
        sa.ForeignKeyConstraint(["sha256"], ["blobs.sha256"], name="fk_files_sha256"),
        _of_revision("files"),
    )
    op.create_table(
        "holds",
        sa.Column("model_key", sa.String, nullable=False),
        sa.Column("sha256", sa.String(64), nullable=False, index=True),
        sa.Column("expires_at", _TIME, nullable=False),
        sa.PrimaryKeyConstraint("model_key", "sha256", name="pk_holds"),
        sa.ForeignKeyConstraint(["sha256"], ["blobs.sha256"], name="fk_holds_sha256"),
    )
    op.create_table(
        "pins",
        sa.Column("job_id", sa.String(32), nullable=False),
        sa.Column("revision_serial", sa.Integer, nullable=False, index=True),
        sa.PrimaryKeyConstraint("job_id", "revision_serial", name="pk_pins"),
        _of_revision("pins"),
    )


def _create_jobs() -> None:
    op.create_table(
        "jobs",
        sa.Column("serial", sa.Integer, nullable=False),
        sa.Column("id", sa.String(32), nullable=False),
        sa.Column("kind", sa.String, nullable=False),
        sa.Column("status", sa.String, nullable=False, index=True),
        sa.Column("queue", sa.String, nullable=False),
        sa.Column("parent_serial", sa.Integer, index=True),
        sa.Column("entries", sa.JSON),
        sa.Column("key", sa.String(64)),
        sa.Column("live_key", sa.String(64)),
        sa.Column("inputs", sa.JSON, nullable=False),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("run", sa.String(32)),
        sa.Column("crashes", sa.Integer, nullable=False),
        sa.Column("created_at", _TIME, nullable=False),
        sa.Column("started_at", _TIME),
        sa.Column("finished_at", _TIME),
        sa.Column("request", sa.JSON, nullable=False),
        sa.Column("warnings", sa.JSON, nullable=False),
        sa.Column("progress", sa.JSON),
        sa.Column("result", sa.JSON),
        sa.Column("error", sa.JSON),
        sa.PrimaryKeyConstraint("serial", name="pk_jobs"),
        sa.UniqueConstraint("id", name="uq_jobs_id"),
        sa.UniqueConstraint("live_key", name="uq_jobs_live_key"),
        sa.ForeignKeyConstraint(["parent_serial"], ["jobs.serial"], name="fk_jobs_parent_serial"),
    )
    op.create_table(
        "job_owners",
        sa.Column("job_serial", sa.Integer, nullable=False),
        sa.Column("owner_key", sa.String, nullable=False),
        sa.Column("rights", sa.String, nullable=False),
        sa.PrimaryKeyConstraint("job_serial", "owner_key", name="pk_job_owners"),
        sa.ForeignKeyConstraint(["job_serial"], ["jobs.serial"], name="fk_job_owners_job_serial"),
    )
    op.create_table(
        "workers",
        sa.Column("id", sa.String, nullable=False),
        sa.Column("queue", sa.String, nullable=False),
        sa.Column("seen_at", _TIME, nullable=False),
        sa.PrimaryKeyConstraint("id", "queue", name="pk_workers"),
    )


def _create_access() -> None:
    op.create_table(
        "tokens",
        sa.Column("id", sa.String(12), nullable=False),
        sa.Column("sha256", sa.String(64), nullable=False),
        sa.Column("name", sa.String, nullable=False),
        sa.Column("rights", sa.String, nullable=False),
        sa.Column("owners", sa.JSON),
        sa.Column("created_at", _TIME, nullable=False),
        sa.Column("revoked_at", _TIME),
        sa.PrimaryKeyConstraint("id", name="pk_tokens"),
        sa.UniqueConstraint("sha256", name="uq_tokens_sha256"),
    )
    keys = op.create_table(
        "keys",
        sa.Column("name", sa.String, nullable=False),
        sa.Column("secret", sa.String, nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_keys"),
    )
    op.bulk_insert(keys, [{"name": "signing", "secret": secrets.token_hex(32)}])
