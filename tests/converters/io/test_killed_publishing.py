"""A run that is killed at any step of replacing a folder leaves the old or the new output whole."""

import errno
import fcntl
import os
import shutil

import pytest

from blockport import OutputError
from blockport.converters.io.publish import STAGING_SUFFIX, staged

OLD, NEW = dict.fromkeys("abc", "old"), dict.fromkeys("abd", "new")
STAGING = f".out{STAGING_SUFFIX}"


def publish(destination, files, overwrite=True):
    with staged(destination, overwrite=overwrite) as folder:
        for name, text in files.items():
            (folder / name).write_text(text)


def read(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


@pytest.fixture
def killed_runs(monkeypatch, tmp_path):
    """Copy the disk before each change that an overwrite makes, which is what a kill at that moment would leave."""
    publish(tmp_path / "live" / "out", OLD)
    copies = []

    def copying_first(call):
        def run(*arguments, **options):
            copies.append(shutil.copytree(tmp_path / "live", tmp_path / str(len(copies))))
            return call(*arguments, **options)

        return run

    with monkeypatch.context() as patch:
        for name in ("rename", "unlink", "rmdir", "fsync"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        publish(tmp_path / "live" / "out", NEW)
    assert sum(not (each / "out").exists() for each in copies) == 1
    return copies


@pytest.mark.parametrize("has_locks", [True, False])
def test_the_next_run_finds_a_whole_output(killed_runs, has_locks, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", refuse)
    for folder in killed_runs:
        with pytest.raises(OutputError, match="already exists" if has_locks else "already exists|killed, delete"):
            publish(folder / "out", {}, overwrite=False)
        assert read(folder / "out") in (OLD, NEW)
        assert not has_locks or os.listdir(folder) == ["out"]


def test_a_half_deleted_old_output_never_comes_back(killed_runs):
    swapped = [each for each in killed_runs if (each / "out" / "d").exists()]
    assert any((each / STAGING / "old").exists() and read(each / STAGING / "old") != OLD for each in swapped)
    for folder in swapped:
        shutil.rmtree(folder / "out")
        publish(folder / "out", NEW, overwrite=False)
        assert read(folder / "out") == NEW


def test_the_old_output_is_kept_while_it_cannot_be_moved_back(monkeypatch, tmp_path):
    rename = os.rename

    def fail(source, target):
        if target == tmp_path / "out":
            raise OSError(errno.EIO, "Input/output error")
        rename(source, target)

    publish(tmp_path / "out", OLD)
    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", fail)
        with pytest.raises(OutputError, match=f"old output is in .*{STAGING}"):
            publish(tmp_path / "out", NEW)
    assert read(tmp_path / STAGING / "old") == OLD
