"""This module copies the zoo of a data directory into a new fleet's database and bucket."""

import datetime

from sqlalchemy import Table as SqlTable
from sqlalchemy import delete, func, insert, select
from sqlalchemy.orm import Session

from blockport.converters.core.options import Progress
from blockport.converters.tensors.sequence import in_order
from blockport.errors import CheckpointError, UsageError
from blockport.service.access import tables as _  # noqa: F401 - only the tables that have been imported are copied
from blockport.service.changes.tables import ChangeRow
from blockport.service.changes.trail import record
from blockport.service.infra.database import Table
from blockport.service.infra.keys import KeyRow
from blockport.service.infra.presence import ProcessRow, alive
from blockport.service.jobs.engine.tables import JobRow
from blockport.service.jobs.engine.tallies import TallyRow
from blockport.service.storage.base import Storage
from blockport.service.storage.blobs import Blob
from blockport.service.storage.tables import AreaRow, BlobRow
from blockport.service.zoo.maintenance import retention
from blockport.service.zoo.maintenance.integrity import all_blobs, total_size
from blockport.service.zoo.names import ModelName
from blockport.service.zoo.tables import HoldRow, ModelRow

_HOLDER = ModelName("blockport", "being-moved")
_HOLD = datetime.timedelta(days=30)
_ROWS_AT_ONCE = 1000
_THREADS = 2
_NOT_COPIED = {table.__tablename__ for table in (BlobRow, KeyRow, ProcessRow, AreaRow)}


def move(source: Storage, fleet: Storage, progress: Progress) -> tuple[int, int]:
    """Copy the zoo, and return the number of models and of bytes.

    The source stays as it is, and an interrupted move resumes when it is run again.
    """
    with fleet.database.read() as session:
        _require_unused(session)
    done, total = 0, total_size(source.database)
    with fleet.presence.announced(["move"]):
        for size in in_order(lambda blob: _copy_blob(source, fleet, blob), all_blobs(source.database), _THREADS):
            progress("copying", done := done + size, total)
    # All rows arrive in one transaction, after the blobs that they name.
    with source.database.read() as old, fleet.database.write() as new:
        _require_unused(new)
        new.execute(delete(HoldRow))
        new.execute(delete(TallyRow))
        # The fleet's own changes, such as its first token, go after the zoo's, whose serial numbers they have.
        fields = [column for column in ChangeRow.__table__.c if column.name != "serial"]
        own_changes = new.execute(select(*fields).order_by(ChangeRow.serial)).mappings().all()
        new.execute(delete(ChangeRow))
        for table in Table.metadata.sorted_tables:
            if table.name not in _NOT_COPIED:
                _copy_rows(old, new, table)
        new.get_one(KeyRow, "signing").secret = old.get_one(KeyRow, "signing").secret
        new.add_all(ChangeRow(**change) for change in own_changes)
        record(new, "storage.moved", str(source.database), size=total)
        return new.scalars(select(func.count(ModelRow.serial))).one(), total


def _require_unused(session: Session) -> None:
    if any(session.scalar(select(table).limit(1)) for table in (ModelRow, JobRow)):
        raise UsageError("The fleet's database already has models or jobs. Move the zoo into a new, empty database.")
    if session.scalar(alive(session).where(ProcessRow.role != "move").limit(1)):
        raise UsageError("A server or a worker is using the fleet's database. Stop them until the move has ended.")


def _copy_blob(source: Storage, fleet: Storage, blob: Blob) -> int:
    with fleet.database.read() as session:
        if session.get(BlobRow, blob.sha256):
            return blob.size
    with fleet.staging() as workspace:
        copy = workspace.stage(source.blobs.read(blob, 0, blob.size))
        if copy.sha256 != blob.sha256:
            raise CheckpointError(f"The blob {blob.sha256} is damaged. Run `blockport storage check` to mend it.")
        with fleet.database.write() as session:
            retention.hold(session, _HOLDER, retention.store(session, fleet, [copy]), int(_HOLD.total_seconds()))
    return blob.size


def _copy_rows(old: Session, new: Session, table: SqlTable) -> None:
    for rows in old.execute(select(table).order_by(*table.primary_key)).mappings().partitions(_ROWS_AT_ONCE):
        new.execute(insert(table), [dict(row) for row in rows])
    if "serial" in table.c:
        after_last = select(func.coalesce(func.max(table.c.serial), 0) + 1).scalar_subquery()
        new.execute(select(func.setval(func.pg_get_serial_sequence(table.name, "serial"), after_last, False)))
