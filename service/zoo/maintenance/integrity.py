"""This module checks the stored blobs against their hashes."""

import hashlib
from collections.abc import Iterator

from pydantic import BaseModel
from sqlalchemy import func, select

from blockport.converters.core.options import Progress
from blockport.converters.tensors.sequence import in_order
from blockport.service.changes.trail import record
from blockport.service.infra.database import Database
from blockport.service.infra.errors import LostBlobError
from blockport.service.storage.blobs import Blob, BlobStore
from blockport.service.storage.tables import AreaRow, BlobRow
from blockport.service.zoo.tables import BLOB_IN_USE, FileRow, ModelRow, RevisionRow

_PAGE = 1000


class Damage(BaseModel):
    sha256: str
    place: str
    problem: str
    files: list[str]
    """These files have the damaged content. Each is written as `owner/name@revision:path`."""


class Findings(BaseModel):
    blobs: int = 0
    bytes: int = 0
    damaged: list[Damage] = []
    strays: list[str] = []
    """These are the paths or keys of stored files that the database does not know."""


def all_blobs(database: Database) -> Iterator[Blob]:
    """Yield the blobs that are in use, a page at a time, since no transaction should last as long as reading them."""
    last = ""
    while True:
        with database.read() as session:
            query = select(BlobRow).where(BlobRow.sha256 > last, BLOB_IN_USE).order_by(BlobRow.sha256).limit(_PAGE)
            page = [row.content for row in session.scalars(query)]
        if not page:
            return
        yield from page
        last = page[-1].sha256


def total_size(database: Database) -> int:
    with database.read() as session:
        return int(session.scalar(select(func.sum(BlobRow.size))) or 0)


def check_blobs(database: Database, blobs: BlobStore, threads: int, progress: Progress) -> Findings:
    """Hash every blob that is in use. This can run beside a server, and changes only the marks on damaged blobs."""
    result, total, strays = Findings(), total_size(database), _find_strays(database, blobs)
    with database.read() as session:
        marked = set(session.scalars(select(BlobRow.sha256).where(BlobRow.damaged)))
    for blob, problem in in_order(lambda blob: (blob, _examine(blobs, blob)), all_blobs(database), threads):
        result.blobs, result.bytes = result.blobs + 1, result.bytes + blob.size
        progress("checking", min(result.bytes, total), total)
        files = _mark(database, blob, bool(problem)) if problem or blob.sha256 in marked else None
        if problem and files is not None:
            place = _place(blobs, blob)
            result.damaged.append(Damage(sha256=blob.sha256, place=place, problem=problem, files=files))
    if strays:  # Some may only have been on their way in or out.
        result.strays = sorted(strays & _find_strays(database, blobs))
    return result


def _place(blobs: BlobStore, blob: Blob) -> str:
    return blob.key or str(blobs.locate(blob))


def _find_strays(database: Database, blobs: BlobStore) -> set[str]:
    """Find stored files that have no row. A bucket's areas are left out, since they hold work that is under way."""
    found = set(blobs.places())
    with database.read() as session:
        rows = session.execute(select(BlobRow.size, BlobRow.sha256, BlobRow.key))
        found.difference_update(_place(blobs, Blob(*row)) for row in rows)
        areas = set(session.scalars(select(AreaRow.prefix)))
    return {place for place in found if not areas & {place, place.rpartition("/")[0]}}


def _examine(blobs: BlobStore, blob: Blob) -> str | None:
    digest = hashlib.sha256()
    try:
        for block in blobs.read(blob, 0, blob.size):
            digest.update(block)
    except LostBlobError:
        return "It is missing or cut short."
    except OSError as error:
        return f"It cannot be read: {error.strerror}."
    return None if digest.hexdigest() == blob.sha256 else f"Its content has the hash {digest.hexdigest()}."


def _mark(database: Database, blob: Blob, damaged: bool) -> list[str] | None:
    """Record whether a blob is damaged. Return the files that have it, or None if it has been deleted meanwhile."""
    with database.write() as session:
        row = session.scalar(select(BlobRow).where(BlobRow.sha256 == blob.sha256, BLOB_IN_USE).with_for_update())
        if row is None or row.content != blob:
            return None
        if row.damaged != damaged:
            row.damaged = damaged
            record(session, "file.damaged" if damaged else "file.mended", blob.sha256)
        query = select(ModelRow.id, RevisionRow.id, FileRow.path).select_from(FileRow).join(RevisionRow).join(ModelRow)
        found = session.execute(query.where(FileRow.sha256 == blob.sha256))
        return sorted(f"{model}@{revision}:{path}" for model, revision, path in found)
