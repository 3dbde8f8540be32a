"""This module measures what each owner stores, and holds owners to their quotas.

An owner's size counts each distinct file of its revisions once. It does not depend on what other owners store, so it
reveals nothing about them.
"""

from collections.abc import Iterable, Mapping

from pydantic import BaseModel, Field
from sqlalchemy import ColumnElement, Select, distinct, func, select
from sqlalchemy.orm import Session

from blockport.service.access.caller import Caller
from blockport.service.infra.database import Database, batches
from blockport.service.storage.base import Storage
from blockport.service.storage.blobs import Blob
from blockport.service.storage.room import Room
from blockport.service.storage.tables import BlobRow
from blockport.service.zoo.schemas import Content
from blockport.service.zoo.tables import FileRow, ModelRow, RevisionRow

Quotas = Mapping[str, int]
"""Each owner, in lower case, may store this many bytes. `*` stands for every owner that is not named."""


class OwnerUse(BaseModel):
    owner: str = Field(description="In lower case.")
    models: int
    revisions: int
    size: int = Field(description="In bytes. A file that several of its revisions share counts once.")
    quota: int | None = Field(description="The most that `size` may grow to.")


class StorageUse(BaseModel):
    owners: list[OwnerUse]


def storage_use(database: Database, quotas: Quotas, caller: Caller) -> StorageUse:
    """Describe the owners that the caller may read, largest first."""
    readable = caller.reads(ModelRow.owner_key)
    counts = select(ModelRow.owner_key, func.count(distinct(ModelRow.serial)), func.count(RevisionRow.serial))
    counts = counts.select_from(ModelRow).outerjoin(RevisionRow).where(readable).group_by(ModelRow.owner_key)
    with database.read() as session:
        sizes = _sizes(session, readable)
        owners = [
            OwnerUse(
                owner=owner, models=models, revisions=revisions, size=sizes.get(owner, 0), quota=_quota(quotas, owner)
            )
            for owner, models, revisions in session.execute(counts)
        ]
    return StorageUse(owners=sorted(owners, key=lambda each: (-each.size, each.owner)))


def require_room(session: Session, quotas: Quotas, owner: str, files: Iterable[Blob | Content]) -> None:
    """Refuse files that would take the owner past its quota. Those that it already has need no room."""
    owner = owner.lower()
    if (quota := _quota(quotas, owner)) is None:
        return
    if session.get_bind().dialect.name == "postgresql":  # Two models of one owner must not both take the last room.
        session.execute(select(func.pg_advisory_xact_lock(func.hashtext(f"quota of {owner}"))))
    own, new = ModelRow.owner_key == owner, {file.sha256: file.size for file in files}
    for batch in batches(new):
        for _, sha256 in session.execute(_files(own).where(FileRow.sha256.in_(batch))):
            del new[sha256]
    Room(owner, _sizes(session, own).get(owner, 0), quota).require(sum(new.values()))


def room_for(data: Storage, quotas: Quotas, owner: str) -> Room:
    """Measure the room that is left for a job's output."""
    owner, used = owner.lower(), 0
    if (quota := _quota(quotas, owner)) is not None:
        with data.database.read() as session:
            used = _sizes(session, ModelRow.owner_key == owner).get(owner, 0)
    return Room(owner, used, quota, data.free_space())


def _quota(quotas: Quotas, owner: str) -> int | None:
    return quotas.get(owner, quotas.get("*"))


def _files(which: ColumnElement[bool]) -> Select[str, str]:
    query = select(ModelRow.owner_key, FileRow.sha256).select_from(ModelRow).join(RevisionRow).join(FileRow)
    return query.where(which).distinct()


def _sizes(session: Session, which: ColumnElement[bool]) -> dict[str, int]:
    files = _files(which).subquery()
    query = select(files.c.owner_key, func.sum(BlobRow.size)).join_from(
        files, BlobRow, BlobRow.sha256 == files.c.sha256
    )
    return {owner: int(size) for owner, size in session.execute(query.group_by(files.c.owner_key))}
