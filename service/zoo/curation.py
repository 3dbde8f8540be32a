"""This module creates models, sets their tags, and deletes models and revisions."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from sqlalchemy import ColumnElement, delete, select
from sqlalchemy.orm import Session

from blockport.errors import UsageError
from blockport.service.changes.trail import record
from blockport.service.infra.database import batches
from blockport.service.infra.errors import ConflictError, NoRevisionError
from blockport.service.infra.names import check_name
from blockport.service.zoo.catalogue import Zoo, describe_model, find_model, find_newest, find_revision
from blockport.service.zoo.maintenance import retention
from blockport.service.zoo.names import MAIN, REVISION_ID, ModelName, parse_reference
from blockport.service.zoo.publishing import ensure_model
from blockport.service.zoo.schemas import Model
from blockport.service.zoo.tables import FileRow, InspectionRow, ModelRow, PinRow, ReportRow, RevisionRow, TagRow


def create_model(zoo: Zoo, name: ModelName) -> bool:
    """Create an empty model unless it exists, and tell whether it is new."""
    with zoo.data.database.write() as session:
        known = session.scalar(select(ModelRow.serial).filter_by(key=name.key))
        ensure_model(session, name)
        return known is None


def set_tag(zoo: Zoo, name: ModelName, tag: str, revision: str, *, move: bool = True) -> Model:
    _check_tag(tag)
    with zoo.data.database.write() as session:
        row = find_revision(session, name, revision, lock=True)
        if not move and session.get(TagRow, (row.model_serial, tag)) is not None:
            raise ConflictError(f"{name} already has the tag {tag!r}. Delete it first, or choose another name.")
        session.merge(TagRow(model_serial=row.model_serial, name=tag, revision=row))
        session.flush()
        record(session, "tag.set", row.reference, [name.owner], tag=tag)
        return describe_model(row.model)


def delete_tag(zoo: Zoo, name: ModelName, tag: str) -> None:
    _check_tag(tag)
    with zoo.data.database.write() as session:
        row = session.get(TagRow, (find_model(session, name, lock=True).serial, tag))
        if row is None:
            raise NoRevisionError(f"{name} has no tag {tag!r}. Choose one from its history.")
        record(session, "tag.deleted", row.revision.reference, [name.owner], tag=tag)
        session.delete(row)


def delete_revision(zoo: Zoo, name: ModelName, revision: str) -> None:
    """Delete a revision with its tags, and point `main` at the newest revision that is left."""
    with _deleting(zoo) as session:
        row = find_revision(session, name, revision, lock=True)
        delete_revisions(session, row.model, row.reference, RevisionRow.serial == row.serial)
        if newest := find_newest(session, name):
            session.merge(TagRow(model_serial=newest.model_serial, name=MAIN, revision_serial=newest.serial))


def delete_model(zoo: Zoo, name: ModelName) -> None:
    with _deleting(zoo) as session:
        model = find_model(session, name, lock=True)
        delete_revisions(session, model, str(name), RevisionRow.model_serial == model.serial)
        record(session, "model.deleted", model.id, [name.owner])
        session.execute(delete(ModelRow).filter_by(serial=model.serial))


def pin(session: Session, job_id: str, references: Iterable[str]) -> None:
    """Keep revisions, each `owner/name@id`, from being deleted until `unpin`. A batch can name thousands."""
    wanted = {revision: model for model, revision in map(parse_reference, references)}
    for keys in batches(model.key for model in wanted.values()):
        session.execute(select(ModelRow.serial).where(ModelRow.key.in_(keys)).order_by(ModelRow.key).with_for_update())
    serials = dict[str, int]()
    for ids in batches(wanted):
        found = session.execute(select(RevisionRow.id, RevisionRow.serial).where(RevisionRow.id.in_(ids)))
        serials.update(found.all())
    for revision, model in wanted.items():
        serial = serials.get(revision) or find_revision(session, model, revision).serial  # This says what is gone.
        session.add(PinRow(job_id=job_id, revision_serial=serial))


def unpin(session: Session, job_ids: Collection[str]) -> None:
    session.execute(delete(PinRow).where(PinRow.job_id.in_(job_ids)))


def sweep(zoo: Zoo) -> None:
    """Free the files of abandoned uploads and ended jobs, and renew inspections that another release made."""
    if zoo.data.presence.takes_a_turn():
        zoo.data.parts.discard_idle(zoo.limits.upload_seconds)
        with zoo.data.freeing_space():
            retention.free_unused(zoo.data)
        zoo.inspector.refresh_tagged()


@contextmanager
def _deleting(zoo: Zoo) -> Iterator[Session]:
    """Yield a session that can write even on a full disk, and afterwards free the files that it has left unused."""
    with zoo.data.freeing_space():
        with zoo.data.database.write() as session:
            yield session
        retention.free_unused(zoo.data)


def _check_tag(tag: str) -> None:
    check_name(tag, "a tag")
    if tag == MAIN:
        raise UsageError("`main` is always the newest revision. Choose another name for the tag.")
    if REVISION_ID.fullmatch(tag):
        raise UsageError(f"The tag {tag!r} could be taken for a revision id. Choose another name.")


def delete_revisions(session: Session, model: ModelRow, label: str, which: ColumnElement[bool]) -> None:
    """Delete revisions of a model that the session has locked. A refusal calls them `label`."""
    serials = select(RevisionRow.serial).where(which)
    if session.scalar(select(PinRow).where(PinRow.revision_serial.in_(serials)).limit(1)):
        raise ConflictError(f"A queued or running job reads {label}. Wait for it to end, or cancel it.")
    for revision in session.scalars(select(RevisionRow.id).where(which).order_by(RevisionRow.serial)).all():
        record(session, "revision.deleted", f"{model.id}@{revision}", [model.owner_key])
    for table in (TagRow, FileRow, ReportRow, InspectionRow):
        session.execute(delete(table).where(table.revision_serial.in_(serials)))
    session.execute(delete(RevisionRow).where(which))
