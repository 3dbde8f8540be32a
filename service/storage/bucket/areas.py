"""An area is a folder of the bucket that may hold objects unknown to the catalogue. Only areas are ever cleared.

An area is recorded before anything is written to it. Once it is abandoned, no blob in it can enter the catalogue, so
whatever is not there by then can go. That holds even if its process was only thought dead, and is still writing.
"""

import datetime
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from blockport.errors import UnavailableError
from blockport.service.infra.database import Database, batches, clock, upsert
from blockport.service.infra.presence import Presence
from blockport.service.storage.bucket.client import Bucket
from blockport.service.storage.tables import AreaRow, BlobRow

_WATCH_AFTER_DEATH = datetime.timedelta(days=1)


@dataclass(frozen=True)
class Areas:
    database: Database
    bucket: Bucket
    presence: Presence
    _open: set[str] = field(default_factory=set)

    @contextmanager
    def open(self, prefix: str) -> Iterator[None]:
        self._open.add(prefix)
        try:
            with self.database.write() as session:
                session.add(AreaRow(prefix=prefix, process=self.presence.id))
            yield
        finally:
            self._open.discard(prefix)
            with suppress(UnavailableError):  # `sweep` will clear the area later.
                with self.database.write() as session:
                    self.abandon(session, [prefix])
                self.clear(prefix)

    def require_open(self, session: Session, prefixes: Collection[str]) -> None:
        """Check that the areas are open, and keep them from being abandoned until the session ends."""
        query = select(AreaRow.prefix).where(AreaRow.prefix.in_(prefixes), AreaRow.watch_until.is_(None))
        if len(session.scalars(query.with_for_update(read=True)).all()) < len(prefixes):
            raise UnavailableError("This process was taken for dead, and what it had written was removed. Try again.")

    def abandon(self, session: Session, prefixes: Collection[str], watch: datetime.timedelta | None = None) -> None:
        """Mark areas as abandoned. Each is cleared repeatedly for a while, since a late request can add an object."""
        until = clock(session) + (watch or self.presence.timeout)
        rows = [{"prefix": prefix, "process": self.presence.id, "watch_until": until} for prefix in sorted(prefixes)]
        upsert(session, AreaRow, rows, key=["prefix"], update="watch_until")

    def clear(self, prefix: str) -> None:
        """Delete the objects in an abandoned area that the catalogue does not name."""
        found = {path: path.rpartition("/")[0] for path, _ in self.bucket.objects(prefix)}
        if found:
            keys = sorted(set(found.values()))
            with self.database.read() as session:
                kept = {
                    key
                    for batch in batches(keys)
                    for key in session.scalars(select(BlobRow.key).where(BlobRow.key.in_(batch)))
                }
            self.bucket.delete(path for path, key in found.items() if key not in kept)

    def sweep(self) -> None:
        with self.database.write() as session:
            opened = session.execute(select(AreaRow.prefix, AreaRow.process).filter_by(watch_until=None)).all()
            dead = self.presence.dead_among(session, {process for _, process in opened})
            self.abandon(session, [prefix for prefix, process in opened if process in dead], _WATCH_AFTER_DEATH)
            own = [prefix for prefix, process in opened if process == self.presence.id]
            self.abandon(session, [prefix for prefix in own if prefix not in self._open])
        with self.database.read() as session:
            moment = clock(session)
            abandoned = session.scalars(select(AreaRow.prefix).where(AreaRow.watch_until.is_not(None))).all()
        for prefix in abandoned:
            self.clear(prefix)
        with self.database.write() as session:
            for batch in batches(abandoned):
                session.execute(delete(AreaRow).where(AreaRow.prefix.in_(batch), AreaRow.watch_until < moment))
