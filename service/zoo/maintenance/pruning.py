"""Pruning deletes old revisions that no tag names. A model's newest revision has the tag `main`, so it always stays."""

import datetime
from collections.abc import Collection

from pydantic import BaseModel
from sqlalchemy import ColumnElement, exists, select
from sqlalchemy.orm import Session

from blockport.service.infra.database import now
from blockport.service.infra.errors import NotFoundError
from blockport.service.storage.base import Storage
from blockport.service.storage.tables import BlobRow
from blockport.service.zoo.curation import delete_revisions
from blockport.service.zoo.maintenance import retention
from blockport.service.zoo.names import CARD, MAIN
from blockport.service.zoo.tables import FileRow, HoldRow, ModelRow, PinRow, RevisionRow, ShardRow, TagRow

_UNUSED = ~exists().where(TagRow.revision_serial == RevisionRow.serial) & ~exists().where(
    PinRow.revision_serial == RevisionRow.serial
)


class Pruning(BaseModel):
    dry_run: bool
    revisions: list[str]
    """These revisions were deleted, or would be."""
    freed: int
    """This many bytes were in files that only those revisions have."""
    too_recent: int
    """This many more revisions would go if they were older."""


def prune(data: Storage, older_than: datetime.timedelta, owners: Collection[str], *, dry_run: bool) -> Pruning:
    """Prune the models of these owners, or of all if none is named. A revision that a job reads stays."""
    old, keys = RevisionRow.created_at <= now() - older_than, {owner.lower() for owner in owners}
    with data.database.read() as session:
        if unknown := sorted(keys - set(session.scalars(select(ModelRow.owner_key).distinct()))):
            raise NotFoundError(f"No model has the owner {unknown[0]!r}. `blockport storage usage` lists the owners.")
        query = select(ModelRow.serial).join(RevisionRow).where(_UNUSED).distinct().order_by(ModelRow.serial)
        models = session.scalars(query.where(ModelRow.owner_key.in_(keys)) if keys else query).all()
        doomed = {model: _prunable(session, model, old) for model in models}
        too_recent = sum(len(_prunable(session, model, ~old)) for model in models)
        freed = _size_alone(session, {serial for rows in doomed.values() for serial in rows})
    if not dry_run:
        doomed = {model: _delete(data, model, rows) for model, rows in doomed.items() if rows}
        retention.free_unused(data)
    revisions = [reference for rows in doomed.values() for reference in rows.values()]
    return Pruning(dry_run=dry_run, revisions=revisions, freed=freed, too_recent=too_recent)


def _delete(data: Storage, model_serial: int, planned: dict[int, str]) -> dict[int, str]:
    """The server may be running, so each revision is looked at again once its model is locked."""
    with data.database.write() as session:
        if (model := session.get(ModelRow, model_serial, with_for_update=True)) is None:
            return {}
        still = _prunable(session, model_serial, RevisionRow.serial <= max(planned))
        deleted = dict(sorted(planned.items() & still.items()))
        for serial, reference in deleted.items():
            delete_revisions(session, model, reference, RevisionRow.serial == serial)
        return deleted


def _prunable(session: Session, model_serial: int, which: ColumnElement[bool]) -> dict[int, str]:
    """Return the references of a model's revisions that may go, by their serial numbers."""
    query = select(RevisionRow).filter_by(model_serial=model_serial).where(_UNUSED, which).order_by(RevisionRow.serial)
    spared = _author_of_card(session, model_serial)
    return {row.serial: row.reference for row in session.scalars(query) if row.serial != spared}


def _author_of_card(session: Session, model_serial: int) -> int | None:
    """Find the revision that shows a person to have written the card that conversions have since kept.

    Without it, the card would pass for a conversion's, and the next conversion would replace it.
    """
    newest = session.get(TagRow, (model_serial, MAIN))
    if newest is None or (card := session.get(FileRow, (newest.revision_serial, CARD))) is None:
        return None
    query = select(RevisionRow).filter_by(model_serial=model_serial).join(FileRow).filter_by(path=CARD)
    first, *later = session.scalars(query.filter_by(sha256=card.sha256).order_by(RevisionRow.serial))
    return first.serial if first.recipe is None and any(row.recipe for row in later) else None


def _size_alone(session: Session, revisions: Collection[int]) -> int:
    """Add up the files that nothing but these revisions refers to."""
    alone: dict[str, int] = {}
    kept: set[str] = {sha256 for table in (HoldRow, ShardRow) for sha256 in session.scalars(select(table.sha256))}
    for revision, sha256, size in session.execute(
        select(FileRow.revision_serial, BlobRow.sha256, BlobRow.size).join(BlobRow)
    ):
        if revision in revisions:
            alone[sha256] = size
        else:
            kept.add(sha256)
    return sum(size for sha256, size in alone.items() if sha256 not in kept)
