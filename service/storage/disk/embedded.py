"""A server that runs alone keeps everything in one data directory."""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from sqlalchemy import delete, select
from sqlalchemy.exc import DatabaseError
from sqlalchemy.orm import Session

from blockport.converters.io.disk import sync
from blockport.errors import UnavailableError, UsageError
from blockport.service.infra.database import Database, batches
from blockport.service.infra.presence import Presence, ProcessRow
from blockport.service.storage.base import Discard, Storage
from blockport.service.storage.blobs import Blob, StagedBlob
from blockport.service.storage.disk.blobs import FileBlobs
from blockport.service.storage.disk.journal import Journal
from blockport.service.storage.disk.parts import FileParts
from blockport.service.storage.disk.reserve import Reserve
from blockport.service.storage.tables import BlobRow

DATABASE_FILE = "blockport.db"
_FOLDERS = ("blobs", "uploads", "scratch", "blob-journal")
# A transaction that failed may be tried again, and then needs the files that it has moved already.
_RETRY_SECONDS = 3600
_ELSEWHERE = "Correct that, or use another --data-dir."


@dataclass(frozen=True)
class DataDir(Storage):
    blobs: FileBlobs
    journal: Journal
    reserve: Reserve

    def freeing_space(self) -> AbstractContextManager[None]:
        return self.reserve.lent()

    def free_space(self) -> int:
        return shutil.disk_usage(self.scratch).free

    def adopt(self, session: Session, blobs: Collection[StagedBlob], replaced: Collection[Blob]) -> None:
        hashes = {blob.sha256 for blob in blobs}
        self.journal.record([sha256 for sha256 in hashes if not self.blobs.has(sha256)], "in")
        # A file that is on its way out may have been damaged, and the row that said so is gone.
        self.blobs.add(blobs, {*(blob.sha256 for blob in replaced), *filter(self.journal.is_leaving, hashes)})

    @contextmanager
    def discarding(self) -> Iterator[Discard]:
        yield lambda _, blobs: self.journal.record([blob.sha256 for blob in blobs], "out")
        self.tidy()

    def tidy(self) -> None:
        self.settle(_RETRY_SECONDS)
        self.reserve.fill()

    def settle(self, grace_seconds: float | None = None) -> None:
        """Remove the journal's files that have no row."""
        for batch in batches(self.journal.hashes(grace_seconds)):
            # The write lock keeps out anyone who is storing the same content. The space is freed after it.
            with self.workspace() as trash, self.database.write() as session:
                kept = set(session.scalars(select(BlobRow.sha256).where(BlobRow.sha256.in_(batch))))
                for sha256 in batch:
                    if sha256 not in kept:
                        self.blobs.remove(sha256, trash.root)
                    self.journal.forget(sha256)

    def probe(self) -> None:
        if not all(os.access(folder, os.W_OK) for folder in (self.blobs.root, self.scratch)):
            raise UnavailableError("The data directory cannot be written. Check its permissions and its mount.")
        if self.reserve.disk_is_full():
            raise UnavailableError("The data directory's disk is full. Delete models, or free some space there.")


@contextmanager
def open_data_dir(path: Path) -> Iterator[DataDir]:
    """Create or upgrade the folder, hold its lock, and clear what a killed server left in it."""
    with ExitStack() as stack:
        try:
            data = _open(path.expanduser().resolve(), stack)
        except Timeout:
            raise UsageError(
                f"The data directory {path} is in use by another blockport server. Stop it, or use another --data-dir."
            ) from None
        except FileExistsError as error:
            raise UsageError(
                f"Cannot use {path} as the data directory: {error.filename} is not a folder. {_ELSEWHERE}"
            ) from None
        except OSError as error:
            raise UsageError(f"Cannot use {path} as the data directory: {error.strerror}. {_ELSEWHERE}") from None
        except DatabaseError as error:
            raise UsageError(
                f"Cannot use the database in {path}: {error.orig}. Restore it from a backup, or use another --data-dir."
            ) from None
        yield data


@contextmanager
def open_data_dir_database(path: Path, *, create: bool) -> Iterator[Database]:
    """Open only the folder's database, which a running server may be using too."""
    file = path.expanduser().resolve() / DATABASE_FILE
    if not create:
        require_data_dir(path)
    with closing(Database.in_file(file)) as database:
        try:
            ready = file.is_file() and database.is_current()
        except (OSError, DatabaseError):  # Opening the whole folder says what is wrong.
            ready = False
        if ready:
            yield database
            return
    with open_data_dir(path) as data:
        yield data.database


@contextmanager
def open_shared_data_dir(path: Path) -> Iterator[DataDir]:
    """Open the folder without its lock. The database's write lock orders changes to the blobs between processes too."""
    with open_data_dir_database(path, create=False) as database, ExitStack() as stack:
        yield _assemble(path.expanduser().resolve(), database, stack)


def _assemble(root: Path, database: Database, stack: ExitStack) -> DataDir:
    blobs, uploads, scratch, journal = (root / name for name in _FOLDERS)
    presence = Presence(database, alone=True)
    reserve = stack.enter_context(closing(Reserve(root)))
    return DataDir(database, FileBlobs(blobs), FileParts(uploads), scratch, presence, Journal(journal), reserve)


def require_data_dir(path: Path) -> None:
    if not os.path.isfile(path.expanduser() / DATABASE_FILE):  # noqa: PTH113 - Path.is_file raises if it may not look
        raise UsageError(
            f"{path} is not a data directory of blockport: it has no {DATABASE_FILE}. "
            "Name the folder that `blockport serve` uses."
        )


def _open(root: Path, stack: ExitStack) -> DataDir:
    database_file, blobs, uploads, scratch, journal = (root / name for name in (DATABASE_FILE, *_FOLDERS))
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    for folder in (blobs, uploads, scratch):
        # Files get deleted from these, so they must not be someone else's folders of the same name.
        if folder.exists() and not database_file.exists():
            raise UsageError(
                f"Cannot use {root} as the data directory: it has a folder `{folder.name}` but no "
                f"{database_file.name}. Restore the database, or use another --data-dir."
            )
    # Every release locks this file with flock. A soft lock would neither exclude them nor end with a killed server.
    stack.enter_context(FileLock(root / "blockport.lock", blocking=False, fallback_to_soft=False))

    database = Database.in_file(database_file)
    stack.callback(database.close)
    database.migrate()
    with database.write() as session:  # The lock shows that no other process is alive.
        session.execute(delete(ProcessRow))

    if scratch.exists():
        shutil.rmtree(scratch)
    scratch.mkdir()
    blobs.mkdir(exist_ok=True)
    uploads.mkdir(exist_ok=True)
    journal.mkdir(exist_ok=True)
    sync(root)
    data = _assemble(root, database, stack)
    data.settle()
    data.reserve.fill()
    return data
