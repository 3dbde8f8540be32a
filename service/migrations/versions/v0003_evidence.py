"""Give each report a verdict and each revision its `evidence`, and work out `parity` again from the verdicts.

Up to schema 0002 any report set `parity`: a check of kernels, an unrelated comparison, or a half-skipped one.
The rules are spelled out here for the reports of that time, so that later code cannot change what this does.
"""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

# Those reports tell only in words which checkpoint other code disagreed with.
_ABOUT_THE_REVISION = (
    "Our model and the recording first differ",
    "For the source, our model",
    "loads the source with",
    "cannot run the source",
)


def upgrade() -> None:
    for table, name in (("revisions", "evidence"), ("reports", "verdict")):
        op.add_column(table, sa.Column(name, sa.String, nullable=False, server_default="unverified"))
        op.add_column(table, sa.Column("reported_by_uploader", sa.Boolean, nullable=False, server_default=sa.false()))
    revisions = sa.table("revisions", *map(sa.column, ("serial", "source", "parity", "evidence")))
    names = ("serial", "revision_serial", "kind", "verdict")
    reports = sa.table("reports", *map(sa.column, names), sa.column("report", sa.JSON))
    connection = op.get_bind()
    checked = revisions.c.serial.in_(sa.select(reports.c.revision_serial))
    for row in connection.execute(sa.select(revisions).where(checked)).all():
        parity, evidence, confirmed = "unverified", "unverified", False
        query = sa.select(reports).where(reports.c.revision_serial == row.serial).order_by(reports.c.serial)
        for stored in connection.execute(query).all():
            if (verdict := _verdict(stored.kind, stored.report, row.source)) is None:
                continue
            connection.execute(sa.update(reports).where(reports.c.serial == stored.serial).values(verdict=verdict))
            parity = verdict
            if verdict == "failed":
                evidence, confirmed = "failed", False
                continue
            confirmed = confirmed or stored.report["checks"]["independent"]["status"] == "passed"
            if evidence in ("consistent", "independent") or _is_enough(stored.kind, stored.report, row.source):
                evidence = "independent" if confirmed else "consistent"
        update = sa.update(revisions).where(revisions.c.serial == row.serial)
        connection.execute(update.values(parity=parity, evidence=evidence))


def _is_enough(kind: str, report: dict[str, Any], converted_from: str | None) -> bool:
    """A conversion's output has evidence only once it has met its source, or a recording that its source holds."""
    if kind == "conversion" or converted_from is None:
        return True
    against_source = report["other"] is not None and report["other"]["path"] == converted_from
    return against_source or (report["reference"] or "").startswith(f"{converted_from}:")


def _verdict(kind: str, report: dict[str, Any], converted_from: str | None) -> str | None:
    checks = report["checks"]
    tensors, logits, independent = (checks[name]["status"] for name in ("tensors", "logits", "independent"))
    if kind == "conversion":
        return "failed" if "failed" in (tensors, logits, independent) else "passed" if logits == "passed" else None
    other = report["other"]
    against_source = other is not None and other["path"] == converted_from
    against_code = report["reference"] is not None or (other is None and "kernels" not in checks)
    own = other is None or any(words in checks["independent"]["detail"] for words in _ABOUT_THE_REVISION)
    misread = checks["tensors"]["detail"].startswith(f"In reading {report['source']['path']}:")
    if (independent == "failed" and own) or misread or (against_source and "failed" in (tensors, logits)):
        return "failed"
    asked = [logits] * against_source + [independent] * against_code
    return "passed" if set(asked) == {"passed"} and independent != "failed" else None
