"""These functions add a revision to a model, within a transaction that the calling code has begun."""

import logging
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from sqlalchemy import select
from sqlalchemy.orm import Session

import blockport
from blockport.converters.core.options import ReadOptions, read_options
from blockport.converters.core.report import CheckedReport, ConversionReport
from blockport.converters.operations.options import ConvertOptions
from blockport.service.changes.actor import current_actor
from blockport.service.changes.trail import record
from blockport.service.infra.database import now, upsert
from blockport.service.storage.blobs import Blob
from blockport.service.storage.reports import Packed
from blockport.service.storage.tensor_lists import Survey
from blockport.service.zoo.catalogue import Zoo, blobs_of, describe_revision, find_model, find_newest
from blockport.service.zoo.evidence import standing, verdict
from blockport.service.zoo.inspections import is_current, record_architecture
from blockport.service.zoo.maintenance import retention
from blockport.service.zoo.maintenance.usage import require_room
from blockport.service.zoo.names import CARD, MAIN, ModelName
from blockport.service.zoo.schemas import Revision, StoredReport, size_warnings
from blockport.service.zoo.tables import FileRow, ModelRow, ReportRow, RevisionRow, TagRow

R = TypeVar("R", bound=CheckedReport)


@dataclass(frozen=True)
class Derivation:
    """This records how a draft was converted from another revision. Equal conversions have the same `recipe`."""

    source: str
    tokenizer: str | None
    options: ConvertOptions
    recipe: str | None
    report: Packed[ConversionReport]
    blockport_version: str = blockport.__version__
    reported_by_uploader: bool = False


@dataclass(frozen=True)
class Draft:
    """A draft is a revision before it is published. If its files cannot be read, `architecture` holds the reason."""

    model: ModelName
    files: Mapping[str, Blob]
    architecture: Survey | str
    options: ReadOptions = field(default_factory=ReadOptions)
    message: str | None = None
    derivation: Derivation | None = None
    same_model_as: RevisionRow | None = None
    """That revision differs from the draft at most in its card, so its lineage and reports hold for the draft too."""
    inspected: bool = True
    """This is true if the running code found `architecture` in exactly these files."""


def ensure_model(session: Session, name: ModelName) -> ModelRow:
    row = {"key": name.key, "owner_key": name.owner.lower(), "id": str(name), "created_at": now()}
    upsert(session, ModelRow, [row], key=["key"], update="owner_key")
    model = find_model(session, name, lock=True)
    if model.created_at == row["created_at"]:  # A model that was there already has kept its own time.
        record(session, "model.created", model.id, [name.owner])
    return model


def publish(zoo: Zoo, session: Session, draft: Draft) -> Revision:
    """Add a job's output to its model, which keeps its card."""
    converted = draft.derivation is not None and not draft.derivation.reported_by_uploader
    draft = _keep_card(session, draft, converted=converted)
    newest = find_newest(session, draft.model)
    if newest is not None and not converted:
        unchanged = not changed_paths(blobs_of(newest), draft.files)
        if unchanged and read_options(newest) == draft.options:
            return describe_revision(newest)
    return describe_revision(add_revision(zoo, session, draft))


def changed_paths(before: Mapping[str, Blob], after: Mapping[str, Blob]) -> set[str]:
    old, new = ({(path, blob.sha256) for path, blob in files.items()} for files in (before, after))
    return {path for path, _ in old ^ new}


def has_own_card(session: Session, row: RevisionRow) -> bool:
    """Tell whether the revision's card first came to its model from a person, and not with a conversion's output."""
    if (card := session.get(FileRow, (row.serial, CARD))) is None:
        return False
    same_card = (RevisionRow.model_serial == row.model_serial, FileRow.path == CARD, FileRow.sha256 == card.sha256)
    recipes = select(RevisionRow.recipe).join(FileRow).where(*same_card)
    return session.scalar(recipes.order_by(RevisionRow.serial).limit(1)) is None


def _keep_card(session: Session, draft: Draft, *, converted: bool) -> Draft:
    """A conversion copies its source's card, which must not replace one that was written for the destination."""
    ensure_model(session, draft.model)
    newest = find_newest(session, draft.model)
    if newest is None or (card := blobs_of(newest).get(CARD)) is None:
        return draft
    if CARD in draft.files and not (converted and has_own_card(session, newest)):
        return draft
    return replace(draft, files={**draft.files, CARD: card}, inspected=draft.inspected and CARD in draft.files)


def publish_copy(zoo: Zoo, session: Session, original: RevisionRow, model: ModelName, *, with_card: bool) -> Revision:
    """Add a conversion's output to another model. No byte is copied."""
    known = describe_revision(original)
    survey = Survey(**dict(known.architecture), tensor_list=original.inspection.tensors) if known.architecture else None
    files = {path: blob for path, blob in blobs_of(original).items() if with_card or path != CARD}
    draft = Draft(
        model,
        files,
        survey or known.architecture_error or "",
        read_options(known),
        same_model_as=original,
        inspected=is_current(original) and len(files) == len(known.files),
    )
    row = add_revision(zoo, session, _keep_card(session, draft, converted=True))
    row.recipe = original.recipe
    for stored in row.reports:
        stored.report = stored.report | {"destination": row.reference} if stored.kind == "conversion" else stored.report
    return describe_revision(row)


def attach_report(row: RevisionRow, kind: str, report: Packed[R], *, reported_by_uploader: bool = False) -> None:
    """Store a report, and weigh the revision's evidence again. The server's own newest verdict is its `parity`."""
    found, document = verdict(report.summary, row.converted_from), report.summary.model_dump(mode="json")
    row.reports.append(
        ReportRow(
            kind=kind,
            created_at=now(),
            report=document,
            lists=report.lists,
            verdict=found,
            reported_by_uploader=reported_by_uploader,
        )
    )
    if found != "unverified" and not reported_by_uploader:
        row.parity = found
    weighed = standing([StoredReport.model_validate(each) for each in row.reports], row.converted_from)
    row.evidence, row.reported_by_uploader = weighed.evidence, weighed.reported_by_uploader


def add_revision(zoo: Zoo, session: Session, draft: Draft) -> RevisionRow:
    """Store the blobs and then the rows that name them, so that a crash can leave a spare blob but no missing one."""
    model = ensure_model(session, draft.model)
    require_room(session, zoo.limits.quotas, draft.model.owner, draft.files.values())
    retention.store(session, zoo.data, draft.files.values())
    row = RevisionRow(
        id=secrets.token_hex(20),
        model=model,
        created_by=current_actor().name,
        message=draft.message,
        blockport_version=blockport.__version__,
        size=sum(blob.size for blob in draft.files.values()),
        mixers="",
        parity="unverified",
        **draft.options.stated(),
        _files=[FileRow(path=path, sha256=blob.sha256) for path, blob in draft.files.items()],
    )
    record_architecture(row, draft.architecture, current=draft.inspected)
    if (made := draft.derivation) is not None:
        row.source, row.tokenizer, row.blockport_version = made.source, made.tokenizer, made.blockport_version
        row.options, row.recipe = made.options.model_dump(mode="json"), made.recipe
        report = made.report.updated(destination=row.reference)
        attach_report(row, "conversion", report, reported_by_uploader=made.reported_by_uploader)
    elif (original := draft.same_model_as) is not None:
        row.source, row.options, row.parity = original.source, original.options, original.parity
        row.tokenizer, row.blockport_version = original.tokenizer, original.blockport_version
        row.evidence, row.reported_by_uploader = original.evidence, original.reported_by_uploader
        row.reports = [
            ReportRow(
                kind=old.kind,
                created_at=old.created_at,
                report=old.report,
                lists=old.lists,
                verdict=old.verdict,
                reported_by_uploader=old.reported_by_uploader,
            )
            for old in original.reports
        ]
    session.add(row)
    session.flush()
    session.merge(TagRow(model_serial=model.serial, name=MAIN, revision_serial=row.serial))
    retention.release(session, draft.model, (blob.sha256 for blob in draft.files.values()))
    for warning in size_warnings({path: blob.size for path, blob in draft.files.items()}):
        logging.getLogger(__name__).warning("%s: %s", row.reference, warning)
    record(session, "revision.published", row.reference, [model.owner_key], size=row.size, evidence=row.evidence)
    return row
