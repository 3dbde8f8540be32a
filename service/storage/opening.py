"""This module opens the storage that the settings name.

The database's Alembic revision is the version of all of it: of the tables, of the JSON in them and of the blobs'
layout. A release that changes any of these adds a migration, which also makes older releases refuse it.
"""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from blockport.service.infra.database import Database, require_recent_sqlite
from blockport.service.infra.settings import Settings
from blockport.service.storage.base import Storage
from blockport.service.storage.blobs import BlobStore
from blockport.service.storage.bucket.client import ignored_variables
from blockport.service.storage.bucket.fleet import open_fleet, open_fleet_database
from blockport.service.storage.disk.blobs import FileBlobs
from blockport.service.storage.disk.embedded import BLOBS_FOLDER, open_data_dir, open_data_dir_database


def open_storage(settings: Settings) -> AbstractContextManager[Storage]:
    if not settings.is_fleet:
        require_recent_sqlite()
        return open_data_dir(settings.data_dir)
    if ignored := ignored_variables(own_endpoint=bool(settings.s3_endpoint), own_keys=bool(settings.s3_access_key_id)):
        logging.getLogger(__name__).warning(
            "The BLOCKPORT_S3_* settings take the place of %s. To use these variables, unset those settings.",
            ", ".join(ignored),
        )
    return open_fleet(settings)


def open_database(settings: Settings, *, create: bool) -> AbstractContextManager[Database]:
    """Open only the database, which a running server may be using too."""
    if settings.is_fleet:
        return open_fleet_database(settings)
    return open_data_dir_database(settings.data_dir, create=create)


@contextmanager
def open_for_reading(settings: Settings) -> Iterator[tuple[Database, BlobStore]]:
    """Open the database and the blobs without disturbing a server that is running on them."""
    if settings.is_fleet:
        with open_fleet(settings) as fleet:
            yield fleet.database, fleet.blobs
    else:
        with open_data_dir_database(settings.data_dir, create=False) as database:
            yield database, FileBlobs(settings.data_dir.expanduser().resolve() / BLOBS_FOLDER)
