"""Each process writes a heartbeat to the database, which tells the others that it is alive and what it serves."""

import datetime
import random
import re
import secrets
import socket
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from sqlalchemy import Select, delete, distinct, func, select
from sqlalchemy.orm import Mapped, Session, mapped_column

from blockport.errors import UnavailableError
from blockport.service.infra.database import Database, Table, clock, upsert
from blockport.service.infra.periodic import repeating

DEFAULT_TIMEOUT_SECONDS = 60
_BEATS_PER_TIMEOUT = 6
_HOUSEKEEPERS = 3
_FORGOTTEN_AFTER = datetime.timedelta(days=1)


class ProcessRow(Table):
    __tablename__ = "processes"

    id: Mapped[str] = mapped_column(primary_key=True)
    # This is the name of a queue, or `api`.
    role: Mapped[str] = mapped_column(primary_key=True)
    alive_until: Mapped[datetime.datetime]


def alive(session: Session) -> Select[ProcessRow]:
    return select(ProcessRow).where(ProcessRow.alive_until > clock(session))


def is_served(session: Session, role: str) -> bool:
    return session.scalar(alive(session).filter_by(role=role).limit(1)) is not None


class Presence:
    """This writes the heartbeat of the running process, and tells which other processes have died."""

    def __init__(self, database: Database, seconds: float = DEFAULT_TIMEOUT_SECONDS, *, alone: bool = False) -> None:
        self.id = f"{re.sub(r'[^A-Za-z0-9.-]', '', socket.gethostname())[:40]}-{secrets.token_hex(4)}"
        self.timeout = datetime.timedelta(seconds=seconds)
        self.beat_seconds = seconds / _BEATS_PER_TIMEOUT
        self._database = database
        self._alone = alone
        self._connected_since = self._last_beat = float("-inf")

    @contextmanager
    def announced(self, roles: Collection[str]) -> Iterator[None]:
        self._beat(roles)
        try:
            with repeating(lambda: self._beat(roles), self.beat_seconds, "record that this process is alive"):
                yield
        finally:
            with suppress(UnavailableError), self._database.write() as session:
                session.execute(delete(ProcessRow).filter_by(id=self.id))

    def dead_among(self, session: Session, processes: Collection[str | None]) -> set[str | None]:
        """Return those of the processes that are dead, or none soon after a database outage, which silences all."""
        span = self.timeout.total_seconds() / 2
        connected = time.monotonic() - self._last_beat < span <= self._last_beat - self._connected_since
        if not (self._alone or connected):
            return set()
        return set(processes) - {self.id, *session.scalars(alive(session).with_only_columns(ProcessRow.id))}

    def takes_a_turn(self) -> bool:
        """Decide by chance whether to do shared housekeeping now, so that about three processes of a fleet do it."""
        with self._database.read() as session:
            count = session.scalars(alive(session).with_only_columns(func.count(distinct(ProcessRow.id)))).one()
        return random.random() * count < _HOUSEKEEPERS

    def _beat(self, roles: Collection[str]) -> None:
        try:
            with self._database.write() as session:
                moment = clock(session)
                rows = [{"id": self.id, "role": role, "alive_until": moment + self.timeout} for role in roles]
                upsert(session, ProcessRow, rows, key=["id", "role"], update="alive_until")
                session.execute(delete(ProcessRow).where(ProcessRow.alive_until < moment - _FORGOTTEN_AFTER))
        except UnavailableError:
            self._last_beat = float("-inf")
            raise
        now = time.monotonic()
        if now - self._last_beat >= self.timeout.total_seconds() / 2:
            self._connected_since = now
        self._last_beat = now
