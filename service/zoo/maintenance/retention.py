"""This module keeps the blobs that something refers to, and frees the others.

A blob's row is its lock. Whoever stores a blob writes the row before the file, and whoever frees one deletes the row
before the file. Foreign keys stop a row from going while a file or a hold names it.
"""

import datetime
from collections.abc import Collection, Iterable

from sqlalchemy import delete, exists, select
from sqlalchemy.orm import Session

from blockport.service.access.caller import Caller
from blockport.service.changes.trail import record
from blockport.service.infra.database import batches, now, upsert
from blockport.service.infra.errors import ConflictError
from blockport.service.storage.base import Storage
from blockport.service.storage.blobs import Blob, StagedBlob
from blockport.service.storage.tables import BlobRow
from blockport.service.zoo.names import ModelName
from blockport.service.zoo.tables import BLOB_IN_USE, FileRow, HoldRow, ModelRow, RevisionRow


def store(session: Session, data: Storage, wanted: Collection[Blob]) -> dict[str, Blob]:
    """Make sure that the blobs are stored, so that the same transaction can refer to them. Return them by hash."""
    staged = {blob.sha256: blob for blob in wanted if isinstance(blob, StagedBlob)}
    rows = [
        {"sha256": sha256, "size": blob.size, "git_sha1": blob.git_sha1, "key": blob.key}
        for sha256, blob in sorted(staged.items())
    ]
    upsert(session, BlobRow, rows, key=["sha256"], update="size")
    replaced = []
    for batch in batches(staged):
        for row in session.scalars(select(BlobRow).where(BlobRow.sha256.in_(batch), BlobRow.damaged)):
            replaced.append(row.content)
            row.key, row.damaged = staged[row.sha256].key, False
            record(session, "file.mended", row.sha256)
    data.adopt(session, staged.values(), replaced)
    hashes = {blob.sha256 for blob in wanted}
    stored = _locked(session, hashes)
    if len(stored) < len(hashes):
        raise ConflictError("A file that this revision needs has been deleted meanwhile. Upload it again.")
    return stored


def _locked(session: Session, hashes: Iterable[str]) -> dict[str, Blob]:
    """Return the blobs that exist, and keep them from being freed until the session ends."""
    query = select(BlobRow).with_for_update(read=True, key_share=True)
    return {
        row.sha256: row.content
        for batch in batches(hashes)
        for row in session.scalars(query.where(BlobRow.sha256.in_(batch)))
    }


def hold(session: Session, model: ModelName, hashes: Iterable[str], seconds: int) -> None:
    """Keep blobs for a revision of `model` that has yet to be made."""
    until = now() + datetime.timedelta(seconds=seconds)
    rows = [
        {"model_key": model.key, "sha256": sha256, "expires_at": until} for sha256 in sorted(_locked(session, hashes))
    ]
    upsert(session, HoldRow, rows, key=["model_key", "sha256"], update="expires_at")


def release(session: Session, model: ModelName, hashes: Iterable[str]) -> None:
    for batch in batches(hashes):
        session.execute(delete(HoldRow).where(HoldRow.model_key == model.key, HoldRow.sha256.in_(batch)))


def within_reach(session: Session, caller: Caller, model: ModelName, hashes: Iterable[str]) -> dict[str, Blob]:
    """Return the blobs that were uploaded for `model`, or that the caller could download. A hash alone grants none."""
    held = exists().where(HoldRow.sha256 == BlobRow.sha256, HoldRow.model_key == model.key)
    readable = exists().where(
        FileRow.sha256 == BlobRow.sha256,
        FileRow.revision_serial == RevisionRow.serial,
        RevisionRow.model_serial == ModelRow.serial,
        caller.reads(ModelRow.owner_key),
    )
    return {
        row.sha256: row.content
        for batch in batches(hashes)
        for row in session.scalars(select(BlobRow).where(BlobRow.sha256.in_(batch), ~BlobRow.damaged, held | readable))
    }


def free_unused(data: Storage) -> None:
    with data.database.write() as session:
        session.execute(delete(HoldRow).where(HoldRow.expires_at < now()))
    with data.database.read() as session:
        candidates = session.scalars(select(BlobRow.sha256).where(~BLOB_IN_USE)).all()
    for batch in batches(candidates):
        with data.discarding() as discard, data.database.write() as session:
            # Whether it is unused is asked again once it is locked, since a waiting statement would not see a new use.
            free = select(BlobRow.sha256).where(BlobRow.sha256.in_(batch)).with_for_update(skip_locked=True)
            gone = delete(BlobRow).where(BlobRow.sha256.in_(session.scalars(free).all()), ~BLOB_IN_USE)
            discard(
                session,
                [Blob(*row) for row in session.execute(gone.returning(BlobRow.size, BlobRow.sha256, BlobRow.key))],
            )
