"""A fleet is any number of processes that share Postgres and a bucket. Each has only scratch space of its own."""

import fcntl
import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from blockport.errors import UnavailableError, UsageError
from blockport.model.config.section import known
from blockport.service.infra.database import Database, upsert
from blockport.service.infra.keys import KeyRow
from blockport.service.infra.presence import Presence
from blockport.service.infra.settings import Settings
from blockport.service.storage.base import Discard, Storage
from blockport.service.storage.blobs import Blob, StagedBlob
from blockport.service.storage.bucket.areas import Areas
from blockport.service.storage.bucket.blobs import BucketBlobs, prefix_of
from blockport.service.storage.bucket.client import Bucket
from blockport.service.storage.bucket.parts import BucketParts
from blockport.service.storage.workspace import Workspace

SCRATCH_FOLDER = "fleet-scratch"
_MARKER = "blockport.json"
_PAIRED = "bucket"


@dataclass(frozen=True)
class Fleet(Storage):
    areas: Areas

    @contextmanager
    def staging(self) -> Iterator[Workspace]:
        with self.workspace() as workspace, self.areas.open(prefix_of(workspace.root)):
            yield workspace

    def adopt(self, session: Session, blobs: Collection[StagedBlob], replaced: Collection[Blob]) -> None:
        self.areas.require_open(session, {known(blob.key).rpartition("/")[0] for blob in blobs})
        self.areas.abandon(session, [known(blob.key) for blob in replaced])

    @contextmanager
    def discarding(self) -> Iterator[Discard]:
        keys: list[str] = []

        def discard(session: Session, blobs: Collection[Blob]) -> None:
            keys.extend(known(blob.key) for blob in blobs)
            self.areas.abandon(session, keys)

        yield discard
        with suppress(UnavailableError):  # `tidy` will free them later.
            for key in keys:
                self.areas.clear(key)

    def tidy(self) -> None:
        _clear_abandoned_scratch(self.scratch.parent)
        if self.presence.takes_a_turn():
            self.areas.sweep()

    def probe(self) -> None:
        if replace(self.areas.bucket, retries=False).get(_MARKER) is None:
            raise UnavailableError(f"The bucket has lost its {_MARKER}. Restore the bucket from a backup.")
        if not os.access(self.scratch, os.W_OK):
            raise UnavailableError("The data directory cannot be written. Check its permissions and its mount.")


@contextmanager
def open_fleet_database(settings: Settings) -> Iterator[Database]:
    with closing(Database.on_server(settings.postgres_url, settings.worker_timeout_seconds)) as database:
        try:
            database.migrate()
        except DBAPIError as error:
            cause = " ".join(str(error.orig).partition("\n")[0].split())
            raise UsageError(
                f"Cannot use the database of BLOCKPORT_DATABASE_URL, {database}: {cause}. "
                "Check that URL and the password, and that Postgres is running."
            ) from None
        yield database


@contextmanager
def open_fleet(settings: Settings) -> Iterator[Fleet]:
    credentials = (settings.s3_access_key_id, settings.s3_secret_access_key)
    key_id, secret = (each.get_secret_value() if each else None for each in credentials)
    endpoint = str(settings.s3_endpoint).rstrip("/") if settings.s3_endpoint else None
    bucket = Bucket(known(settings.bucket), endpoint, settings.s3_region, key_id, secret)
    with open_fleet_database(settings) as database:
        _pair(database, bucket)
        presence = Presence(database, settings.worker_timeout_seconds)
        with _own_scratch(settings.data_dir.expanduser().resolve() / SCRATCH_FOLDER, presence.id) as scratch:
            areas = Areas(database, bucket, presence)
            yield Fleet(database, BucketBlobs(bucket), BucketParts(bucket), scratch, presence, areas)


def _pair(database: Database, bucket: Bucket) -> None:
    """Tie the database to the bucket on first use, and refuse any other pairing, such as one with a mistyped name."""
    with database.read() as session:
        marker = json.dumps({"zoo": session.get_one(KeyRow, "zoo").secret}).encode()
        paired = session.get(KeyRow, _PAIRED) is not None
    wrong_bucket = UsageError(f"{bucket.url} lacks the files of the zoo in {database}. Check BLOCKPORT_BUCKET.")
    try:
        found = bucket.get(_MARKER)
        if found is None and paired:
            raise wrong_bucket
        if found not in (None, marker):
            raise UsageError(
                f"{bucket.url} belongs to another zoo than that in {database}. Restore its database, or name "
                "another bucket or folder in BLOCKPORT_BUCKET."
            )
        bucket.put(_MARKER, marker)  # Writing it at every start proves the right to write.
        if not paired:
            with database.write() as session:
                upsert(session, KeyRow, [{"name": _PAIRED, "secret": bucket.url}], key=["name"], update="name")
                first = session.get_one(KeyRow, _PAIRED).secret
            if first != bucket.url:  # A process with another name started at the same moment.
                bucket.delete([_MARKER])
                raise wrong_bucket
    except UnavailableError as error:
        raise UsageError(f"Cannot use {bucket.url}. {error} Check BLOCKPORT_BUCKET and BLOCKPORT_S3_*.") from None


@contextmanager
def _own_scratch(parent: Path, name: str) -> Iterator[Path]:
    """Make a scratch folder that is locked while the process lives, since several may share a data directory."""
    with ExitStack() as stack:
        try:
            parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            _clear_abandoned_scratch(parent)
            with _locked(parent, fcntl.LOCK_EX):
                (parent / name).mkdir()
                stack.enter_context(_locked(parent / name, fcntl.LOCK_EX))
        except OSError as error:
            raise UsageError(
                f"Cannot use {parent.parent} as the data directory: {error.strerror}. "
                "Correct that, or use another --data-dir."
            ) from None
        stack.callback(shutil.rmtree, parent / name, ignore_errors=True)
        yield parent / name


def _clear_abandoned_scratch(parent: Path) -> None:
    with _locked(parent, fcntl.LOCK_EX):  # No folder is between being made and being locked.
        folders = list(parent.iterdir())
    for folder in folders:
        with suppress(OSError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
            shutil.rmtree(folder)


@contextmanager
def _locked(folder: Path, mode: int) -> Iterator[None]:
    """Lock the folder itself, as released processes do. filelock can lock only files."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)
