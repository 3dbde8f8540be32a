"""This module opens the storage that the settings name.

The database's Alembic revision is the version of all of it: of the tables, of the JSON in them and of the blobs'
layout. A release that changes any of these adds a migration, which also makes older releases refuse it.
"""

import logging
from contextlib import AbstractContextManager

from blockport.service.infra.database import Database, require_recent_sqlite
from blockport.service.infra.settings import Settings
from blockport.service.storage.base import Storage
from blockport.service.storage.bucket.client import ignored_variables
from blockport.service.storage.bucket.fleet import open_fleet, open_fleet_database
from blockport.service.storage.disk.embedded import open_data_dir, open_data_dir_database, open_shared_data_dir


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


def open_beside_server(settings: Settings) -> AbstractContextManager[Storage]:
    """Open the storage without disturbing a server that is running on it."""
    return open_fleet(settings) if settings.is_fleet else open_shared_data_dir(settings.data_dir)
