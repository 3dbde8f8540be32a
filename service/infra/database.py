"""The database holds the catalogue and the jobs. It is a SQLite file, or Postgres for a fleet."""

import datetime
import logging
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import (
    JSON,
    URL,
    Connection,
    DateTime,
    Dialect,
    Engine,
    MetaData,
    TypeDecorator,
    create_engine,
    event,
    func,
    select,
    type_coerce,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import DataError, DBAPIError, InterfaceError, OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from sqlalchemy.orm import DeclarativeBase, Session

import blockport
from blockport.errors import DiskFullError, UnavailableError, UsageError

Document = dict[str, Any]

_logger = logging.getLogger(__name__)
_BATCH = 500
_WRITER_PATIENCE_SECONDS = 120
_OLDEST_SQLITE = (3, 35)
"""This is the first version with RETURNING, which the queue and the freeing of files use."""
_MIGRATION_LOCK = int.from_bytes(b"blockprt")
# Without the last four options, a connection to a server that has vanished would hang for hours.
_CONNECTING = {
    "application_name": "blockport",
    "connect_timeout": "10",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
}


def now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)


class _Timestamp(TypeDecorator[datetime.datetime]):
    """This type restores the time zone that SQLite drops, which is always UTC."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime.datetime | None, dialect: Dialect) -> datetime.datetime | None:
        return value.replace(tzinfo=datetime.UTC) if value is not None and value.tzinfo is None else value


class Table(DeclarativeBase):
    # SQLite's migrations can alter only those constraints that have a name.
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        }
    )
    type_annotation_map = {datetime.datetime: _Timestamp, Document: JSON(none_as_null=True)}  # noqa: RUF012


def require_recent_sqlite() -> None:
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        found, needed = (".".join(map(str, each)) for each in (sqlite3.sqlite_version_info, _OLDEST_SQLITE))
        raise UsageError(
            f"This Python has SQLite {found}, and the server needs {needed} or later to run jobs. Install blockport in "
            "a Python with a newer SQLite, such as one from uv or conda-forge, or use the Docker image."
        )


def insert(session: Session, table: type[Table]) -> postgresql.Insert | sqlite.Insert:
    """Return an INSERT in the session's dialect, which supports ON CONFLICT."""
    return postgresql.insert(table) if session.get_bind().dialect.name == "postgresql" else sqlite.insert(table)


def upsert(session: Session, table: type[Table], rows: list[Document], *, key: list[str], update: str) -> None:
    """Insert rows, or update one column of those that exist. Either way they are locked until the commit."""
    if rows:
        new = insert(session, table)
        session.execute(new.on_conflict_do_update(index_elements=key, set_={update: new.excluded[update]}), rows)


def batches(values: Iterable[str]) -> Iterator[list[str]]:
    """Sort the distinct values, and split them into lists that are short enough for one statement's parameters."""
    ordered = sorted(set(values))
    return (ordered[start : start + _BATCH] for start in range(0, len(ordered), _BATCH))


def clock(session: Session) -> datetime.datetime:
    """Return the database's time, which unlike a machine's clock is the same for every process."""
    moment: datetime.datetime = session.scalars(select(type_coerce(func.now(), _Timestamp))).one()
    return moment


class Database:
    """`with read()` gives a session on a snapshot, and `with write()` one that commits at the end of the block.

    SQLite runs one write at a time. Postgres runs many, so a write locks each row that it decides by.
    """

    def __init__(self, engine: Engine, reader: Engine, writer: Engine) -> None:
        self.engine = engine
        self._reader = reader
        self._writer = writer

    @classmethod
    def in_file(cls, path: Path) -> Self:
        url = URL.create("sqlite", database=str(path))
        reader = create_engine(url, max_overflow=-1)
        # Writers queue for one connection. SQLite has no queue: its writers sleep and try again, and some never get in.
        writer = create_engine(url, pool_size=1, max_overflow=0, pool_timeout=_WRITER_PATIENCE_SECONDS)
        for engine in (reader, writer):
            event.listen(engine, "connect", _configure_sqlite)
            event.listen(engine, "begin", _begin_sqlite)
        return cls(reader, reader, writer.execution_options(writes=True))

    @classmethod
    def on_server(cls, url: URL, timeout_seconds: float) -> Self:
        defaults = {name: value for name, value in _CONNECTING.items() if name not in url.query}
        engine = create_engine(url.update_query_dict(defaults), pool_size=5, max_overflow=10, pool_pre_ping=True)
        event.listen(engine, "connect", partial(_configure_postgres, timeout_seconds))
        return cls(engine, engine.execution_options(isolation_level="REPEATABLE READ"), engine)

    def __str__(self) -> str:
        url = self.engine.url
        host = url.host or url.query.get("host", "this machine")
        return str(url.database) if self._is_sqlite else f"`{url.database}` on {host}"

    @property
    def _is_sqlite(self) -> bool:
        return self.engine.dialect.name == "sqlite"

    @contextmanager
    def read(self) -> Iterator[Session]:
        with _translating_errors(), Session(self._reader) as session:
            yield session

    @contextmanager
    def write(self) -> Iterator[Session]:
        with _translating_errors(), Session(self._writer) as session, session.begin():
            yield session

    def is_current(self) -> bool:
        with self.engine.connect() as connection:
            found = MigrationContext.configure(connection).get_current_revision()
        return found == ScriptDirectory.from_config(_migrations()).get_current_head()

    def migrate(self) -> None:
        """Bring the schema up to date, in one transaction. If several processes start together, only one migrates."""
        config = _migrations()
        known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
        with self._writer.begin() as connection:
            if not self._is_sqlite:
                connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            found = MigrationContext.configure(connection).get_current_revision()
            if found is not None and found not in known:
                raise UsageError(
                    f"The database {self} was written by a newer release of blockport: it has schema {found}, and "
                    f"{blockport.__version__} reads up to {max(known)}. Upgrade blockport."
                )
            config.attributes["connection"] = connection
            command.upgrade(config, "head")

    def close(self) -> None:
        self.engine.dispose()
        self._writer.dispose()


@contextmanager
def _translating_errors() -> Iterator[None]:
    try:
        yield
    except DataError:
        raise UsageError(
            "The request has a null character or a vast number, which the database cannot hold. Remove it."
        ) from None
    except PoolTimeoutError:
        raise UnavailableError("The database is too busy. Try again in a moment.") from None
    except DBAPIError as error:
        if getattr(error.orig, "sqlite_errorname", None) == "SQLITE_FULL":
            raise DiskFullError from None
        # A deadlock is among these. Postgres has undone one side of it, which can simply be tried again.
        if error.connection_invalidated or isinstance(error, OperationalError | InterfaceError):
            _logger.warning("The database failed: %s", str(error.orig).partition("\n")[0])
            raise UnavailableError(
                "The database does not answer. Try again, and check on it if this goes on."
            ) from None
        raise


def _migrations() -> Config:
    config = Config()
    config.set_main_option("script_location", "blockport.service:migrations")
    return config


def _configure_postgres(timeout_seconds: float, connection: Any, _record: object) -> None:
    connection.execute("SET TIME ZONE 'UTC'")
    # A process that is paused in a transaction loses its locks by the time that it is taken for dead.
    connection.execute(f"SET idle_in_transaction_session_timeout = {round(timeout_seconds * 1000)}")
    connection.commit()


def _configure_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    # Left to itself the driver begins a transaction only at the first write, and never around DDL.
    connection.isolation_level = None
    for pragma in ("busy_timeout=30000", "journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")
    # This size is in KiB. The default is less than what a search of 10,000 models reads.
    connection.execute("PRAGMA cache_size=-16384")


def _begin_sqlite(connection: Connection) -> None:
    # A transaction that takes the write lock late fails at once if another has written meanwhile; this one waits.
    connection.exec_driver_sql("BEGIN IMMEDIATE" if connection.get_execution_options().get("writes") else "BEGIN")
