"""A data directory is built by its migrations, and one that cannot be used is refused unharmed."""

import fcntl
import importlib
import pkgutil
import sqlite3
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from blockport import service
from blockport.errors import UsageError
from blockport.service.infra.database import Table
from blockport.service.infra.settings import Settings
from blockport.service.storage.disk.embedded import open_data_dir
from blockport.service.storage.opening import open_storage


def refusal_of(path):
    with pytest.raises(UsageError) as caught, open_data_dir(path):
        pass
    return str(caught.value)


def test_the_migrations_build_exactly_the_tables(new_server):
    # A table is declared when its module is imported. Alembic's `env` runs only inside a migration.
    for module in pkgutil.walk_packages(service.__path__, f"{service.__name__}."):
        if ".migrations" not in module.name:
            importlib.import_module(module.name)
    with new_server().database() as database, database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Table.metadata) == []


def test_a_newer_release_is_refused_and_left_alone(tmp_path):
    with open_data_dir(tmp_path) as data:
        (data.scratch / "theirs").touch()
    with closing(sqlite3.connect(tmp_path / "blockport.db")) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")

    assert "newer release" in refusal_of(tmp_path)
    assert (tmp_path / "scratch" / "theirs").exists()


def test_a_folder_named_scratch_is_not_emptied_unless_it_is_ours(tmp_path):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "scratch" / "thesis.tex").touch()

    assert "`scratch`" in refusal_of(tmp_path)
    assert (tmp_path / "scratch" / "thesis.tex").exists()


def test_the_lock_and_the_flock_of_earlier_releases_exclude_each_other(tmp_path):
    with (tmp_path / "blockport.lock").open("a") as theirs:
        with open_data_dir(tmp_path), pytest.raises(BlockingIOError):
            fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert "in use by another" in refusal_of(tmp_path)


def test_unusable_places(tmp_path):
    (tmp_path / "blockport.db").write_text("not a database" * 100)

    assert "not a database" in refusal_of(tmp_path)
    assert "not a folder" in refusal_of(tmp_path / "blockport.db")
    assert "Not a directory" in refusal_of(tmp_path / "blockport.db" / "data")


def test_a_sqlite_that_cannot_run_jobs_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    settings = Settings(data_dir=tmp_path / "data")
    with pytest.raises(UsageError, match=r"SQLite 3\.34\.1.* needs 3\.35 or later"), open_storage(settings):
        pass
    assert not settings.data_dir.exists()
