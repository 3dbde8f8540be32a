"""Work out each revision's `parity` again from its reports. No table changes.

Up to schema 0002 any report set it: a check of kernels, a comparison with any revision, or one that was half skipped.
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
    revisions = sa.table("revisions", sa.column("serial"), sa.column("source"), sa.column("parity"))
    reports = sa.table("reports", *map(sa.column, ("serial", "revision_serial", "kind")), sa.column("report", sa.JSON))
    connection = op.get_bind()
    for row in connection.execute(sa.select(revisions).where(revisions.c.parity != "unverified")).all():
        parity = "unverified"
        query = sa.select(reports).where(reports.c.revision_serial == row.serial).order_by(reports.c.serial)
        for stored in connection.execute(query).all():
            parity = _verdict(stored.kind, stored.report, row.source) or parity
        if parity != row.parity:
            connection.execute(sa.update(revisions).where(revisions.c.serial == row.serial).values(parity=parity))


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
