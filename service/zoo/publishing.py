"""Adding a revision, in the caller's transaction."""

import datetime
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace

from sqlalchemy.orm import Session

import blockport
from blockport.converters.options import ConvertOptions
from blockport.converters.report import CheckedReport, ConversionReport, Inspection
from blockport.service.database import now, upsert
from blockport.service.storage.blobs import Blob
from blockport.service.zoo import retention
from blockport.service.zoo.catalogue import Zoo, blobs_of, describe_revision, find_model
from blockport.service.zoo.names import MAIN, ModelName
from blockport.service.zoo.schemas import Revision
from blockport.service.zoo.tables import FileRow, InspectionRow, ModelRow, ReportRow, RevisionRow, TagRow


@dataclass(frozen=True)
class Derivation:
    """How a draft was made from another revision. Equal conversions have the same `recipe`."""

    source: str
    tokenizer: str | None
    options: ConvertOptions
    recipe: str
    report: ConversionReport


@dataclass(frozen=True)
class Draft:
    """A revision before it is published. `architecture` is a reason where the files cannot tell it."""

    model: ModelName
    files: Mapping[str, Blob]
    architecture: Inspection | str
    code_date: datetime.date | None = None
    message: str | None = None
    derivation: Derivation | None = None
    same_model_as: RevisionRow | None = None
    """A revision that differs at most in its card, so that its lineage and reports hold for this one too."""


def ensure_model(session: Session, name: ModelName) -> ModelRow:
    row = {"key": name.key, "owner_key": name.owner.lower(), "id": str(name), "created_at": now()}
    upsert(session, ModelRow, [row], key=["key"], update="owner_key")
    return find_model(session, name, lock=True)


def publish(zoo: Zoo, session: Session, draft: Draft) -> Revision:
    return describe_revision(_add(zoo, session, draft))


def publish_copy(zoo: Zoo, session: Session, original: RevisionRow, model: ModelName) -> Revision:
    """The same revision in another model. No byte is copied."""
    known = describe_revision(original)
    draft = Draft(model, blobs_of(original), known.architecture or known.architecture_error or "", known.code_date)
    row = _add(zoo, session, replace(draft, same_model_as=original))
    row.recipe = original.recipe
    for stored in row.reports:
        stored.report = stored.report | {"destination": row.reference} if stored.kind == "conversion" else stored.report
    return describe_revision(row)


def attach_report(row: RevisionRow, kind: str, report: CheckedReport) -> None:
    """The newest report that reached a verdict decides the revision's `parity`."""
    row.reports.append(ReportRow(kind=kind, report=report.model_dump(mode="json")))
    if report.failed or report.verified:
        row.parity = "failed" if report.failed else "passed"


def _add(zoo: Zoo, session: Session, draft: Draft) -> RevisionRow:
    """The blobs are durable before the rows that name them, so a crash can leave a spare blob but never a gap."""
    model = ensure_model(session, draft.model)
    retention.store(session, zoo.data, draft.files.values())
    row = RevisionRow(
        id=secrets.token_hex(20),
        model=model,
        message=draft.message,
        blockport_version=blockport.__version__,
        size=sum(blob.size for blob in draft.files.values()),
        mixers="",
        parity="unverified",
        code_date=draft.code_date,
        _files=[FileRow(path=path, sha256=blob.sha256) for path, blob in draft.files.items()],
    )
    _record_architecture(row, draft.architecture)
    if (made := draft.derivation) is not None:
        row.source, row.tokenizer = made.source, made.tokenizer
        row.options, row.recipe = made.options.model_dump(mode="json"), made.recipe
        attach_report(row, "conversion", made.report.model_copy(update={"destination": row.reference}))
    elif (twin := draft.same_model_as) is not None:
        row.source, row.options, row.parity = twin.source, twin.options, twin.parity
        row.tokenizer, row.blockport_version = twin.tokenizer, twin.blockport_version
        row.reports = [ReportRow(kind=old.kind, created_at=old.created_at, report=old.report) for old in twin.reports]
    session.add(row)
    session.flush()
    session.merge(TagRow(model_serial=model.serial, name=MAIN, revision_serial=row.serial))
    retention.release(session, draft.model, (blob.sha256 for blob in draft.files.values()))
    return row


def _record_architecture(row: RevisionRow, architecture: Inspection | str) -> None:
    if isinstance(architecture, str):
        row.inspection = InspectionRow(error=architecture)
        return
    row.inspection = InspectionRow(architecture=architecture.model_dump(mode="json") | {"path": row.reference})
    row.format, row.parameters = architecture.format, architecture.parameters
    row.mixers = f" {' '.join(sorted({block.mixer for block in architecture.blocks.values() if block.mixer}))} "
