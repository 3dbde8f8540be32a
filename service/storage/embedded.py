"""The data directory, in which one server keeps everything."""

import fcntl
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import delete
from sqlalchemy.exc import DatabaseError
from sqlalchemy.orm import Session

from blockport.converters.disk import sync
from blockport.errors import UnavailableError, UsageError
from blockport.service.database import Database
from blockport.service.presence import Presence, ProcessRow
from blockport.service.storage.base import Discard, Storage
from blockport.service.storage.blobs import Blob, StagedBlob
from blockport.service.storage.file_blobs import FileBlobs
from blockport.service.storage.file_parts import FileParts

DATABASE_FILE = "blockport.db"
BLOBS_FOLDER = "blobs"


@dataclass(frozen=True)
class DataDir(Storage):
    blobs: FileBlobs

    def adopt(self, session: Session, blobs: Collection[StagedBlob], replaced: Collection[Blob]) -> None:
        self.blobs.add(blobs, {blob.sha256 for blob in replaced})

    @contextmanager
    def discarding(self) -> Iterator[Discard]:
        # A file must be gone before the commit, or it could be taken for the same content that is stored again.
        def discard(_: Session, blobs: Collection[Blob]) -> None:
            for blob in blobs:
                self.blobs.remove(blob, trash.root)

        with self.workspace() as trash:
            yield discard

    def tidy(self) -> None:
        """Opening the folder has done it."""

    def probe(self) -> None:
        if not all(os.access(folder, os.W_OK) for folder in (self.blobs.root, self.scratch)):
            raise UnavailableError("The data directory cannot be written.")


@contextmanager
def open_data_dir(path: Path) -> Iterator[DataDir]:
    """Create or upgrade the folder, hold its lock, and clear what a killed server left in it."""
    with ExitStack() as stack:
        try:
            data = _open(path.expanduser().resolve(), stack)
        except BlockingIOError:
            raise UsageError(
                f"The data directory {path} is in use by another blockport server. Stop it, or use another --data-dir."
            ) from None
        except FileExistsError as error:
            raise UsageError(f"Cannot use {path} as the data directory: {error.filename} is not a folder.") from None
        except OSError as error:
            raise UsageError(f"Cannot use {path} as the data directory: {error.strerror}.") from None
        except DatabaseError as error:
            raise UsageError(f"Cannot use the database in {path}: {error.orig}.") from None
        yield data


@contextmanager
def open_data_dir_database(path: Path, *, create: bool) -> Iterator[Database]:
    """The folder's database alone, which a running server may be using too."""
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


def require_data_dir(path: Path) -> None:
    if not os.path.isfile(path.expanduser() / DATABASE_FILE):  # noqa: PTH113 - Path.is_file raises if it may not look
        raise UsageError(f"{path} is not a data directory of blockport: it has no {DATABASE_FILE}.")


def _open(root: Path, stack: ExitStack) -> DataDir:
    database_file, blobs, uploads, scratch = (
        root / name for name in (DATABASE_FILE, BLOBS_FOLDER, "uploads", "scratch")
    )
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    for folder in (blobs, uploads, scratch):
        # Files get deleted from these, so they must not be someone else's folders of the same name.
        if folder.exists() and not database_file.exists():
            raise UsageError(
                f"Cannot use {root} as the data directory: it has a folder `{folder.name}` but no "
                f"{database_file.name}. Restore the database, or use another --data-dir."
            )
    fcntl.flock(stack.enter_context((root / "blockport.lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)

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
    sync(root)
    return DataDir(database, FileBlobs(blobs), FileParts(uploads), scratch, Presence(database, alone=True))
